"""Processes that form a gloo group on loopback, as `torchrun` would start them, and run jobs."""

import multiprocessing
import os
import traceback
import warnings
from pathlib import Path
from unittest import mock

import torch

from xpu_llm import SlowPathWarning

# A rank that hangs fails its test after this long.
_PATIENCE_SECONDS = 180


def _serve(connection, environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    ends = False
    while not ends:
        function, arguments, options, ends = connection.recv()
        warnings.simplefilter("error", SlowPathWarning)
        try:
            result = function(*arguments, **options)
        except Exception as error:
            result = error
            error.remote_traceback = traceback.format_exc()
        connection.send(result)


class LocalRanks:
    def __init__(self, count):
        # As torchrun's agent does. A port that was only probed may be taken before a rank binds it.
        self._store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
        port = self._store.port
        common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
        common |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}
        common |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(count))
        # The server imports PyTorch and Transformers once for all ranks.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["support.local_ranks", "support.rank_jobs"])
        tests = Path(__file__).parents[1]
        path = os.pathsep.join(filter(None, [str(tests), os.getenv("PYTHONPATH")]))
        self._connections, self.processes = [], []
        with mock.patch.dict(os.environ, PYTHONPATH=path):
            for rank in range(count):
                ours, theirs = context.Pipe()
                environment = common | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
                process = context.Process(target=_serve, args=(theirs, environment), daemon=True)
                process.start()
                theirs.close()
                self._connections.append(ours)
                self.processes.append(process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()

    def outcomes(self, function, *arguments, then_end=False, **options):
        """What each rank returns or raises. An `EOFError` stands for one that has died."""
        for connection in self._connections:
            connection.send((function, arguments, options, then_end))
        return list(map(self._outcome, self._connections))

    def _outcome(self, connection):
        if not connection.poll(_PATIENCE_SECONDS):
            self.__exit__()
            raise TimeoutError("a rank hangs")
        try:
            return connection.recv()
        except EOFError as error:
            return error

    def run(self, function, *arguments, **options):
        results = self.outcomes(function, *arguments, **options)
        for result in results:
            assert not isinstance(result, Exception), getattr(result, "remote_traceback", result)
        return results

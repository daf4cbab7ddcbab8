"""Makes this process the first rank, and starts the others on this machine, as torchrun would."""

import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from . import ranks


def _join(rank: int, count: int, device: str, store: str) -> None:
    os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(count)))
    if sys.platform == "linux":
        # Or gloo would listen for other machines.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(max(torch.get_num_threads() // count, 1))
    ranks.start(
        torch.device(device), store=dist.FileStore(store, count), rank=rank, world_size=count
    )


def _follow(job: Callable[[], None], alive: Any, rank: int, *place: Any) -> None:
    # The first rank gets Ctrl-C too, and tells the others when to end.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    alive.send(None)
    _join(rank, *place)
    try:
        job()
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"Rank {rank}: {error}")


@contextmanager
def as_first_rank(count: int, device: str, job: Callable[[], None]) -> Iterator[None]:
    """Each of the others runs `job`, which must pickle, and is ended with the block."""
    if device != "cpu" and (device != "xpu" or torch.xpu.device_count() < count):
        raise ValueError(
            f"{count} ranks need a card each, or --device cpu. PyTorch sees "
            f"{torch.xpu.device_count()}, and ZE_AFFINITY_MASK chooses among them."
        )
    context, others = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        place = count, device, str(Path(folder, "store"))
        try:
            for rank in range(1, count):
                ours, theirs = context.Pipe()
                with theirs:
                    process = context.Process(target=_follow, args=(job, theirs, rank, *place))
                    process.start()
                others[process] = ours
            for alive in others.values():
                try:
                    # Forming the group would wait half an hour for one that has died.
                    alive.recv()
                except EOFError:
                    raise RuntimeError("A rank has ended at its start. It has said why.") from None
            _join(0, *place)
            yield
        finally:
            # They hold nothing that needs an orderly end.
            for process in others:
                process.kill()
                process.join()

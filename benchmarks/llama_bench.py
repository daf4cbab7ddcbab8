"""The `llama-bench` programs of llama.cpp and of ik_llama.cpp."""

import json
import subprocess


class LlamaBench:
    name = "llama.cpp"
    choices = ("-fa", "on"), ("-fa", "off")

    def __init__(self, program, threads):
        self._command = [program, "-t", threads, "-r", 1, "-o", "json"]
        self._best = {}

    def arguments(self, work):
        if work.new == 1:
            # It would warm up on the whole prompt.
            return "-p", work.prompt, "-n", 0, "--no-warmup"
        return "-p", 0, "-n", work.new, "-d", work.context

    def _run(self, file, work, flags):
        command = list(map(str, [*self._command, "-m", file, *self.arguments(work), *flags]))
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{done.stderr[-2000:]}\nThis failed: {' '.join(command)}")
        (result,) = json.loads(done.stdout)
        return result["avg_ts"]

    def rate(self, model, file, work):
        """Flash attention helps some work and hurts other, so the first of a kind tries both."""
        kind = model, work.new == 1, work.context > 0
        choices = [self._best[kind]] if kind in self._best else self.choices
        rate, self._best[kind] = max((self._run(file, work, each), each) for each in choices)
        return rate


class IkLlamaBench(LlamaBench):
    name = "ik_llama.cpp"
    choices = ("-fa", 1, "-rtr", 1), ("-fa", 0, "-rtr", 1)

    def arguments(self, work):
        if work.context:
            return "-p", 0, "-n", 0, "-gp", f"{work.context},{work.new}"
        return ("-p", work.prompt, "-n", 0) if work.new == 1 else ("-p", 0, "-n", work.new)

"""How decode suffers when one core is slow, or busy with another process. Linux only.

python benchmarks/sharing.py
"""

import argparse
import multiprocessing
import os
import time
from contextlib import contextmanager
from statistics import median
from unittest import mock

import psutil

from compare import LARGE
from engines import Ours, Work, in_own_process

WORK = Work(new=40)
# Shorter than an op of the default model, so that the core just seems slow.
_BURST = 60e-6


def occupy(core, in_bursts):
    os.sched_setaffinity(0, [core])
    if in_bursts:
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    while True:
        end = time.perf_counter() + _BURST
        while time.perf_counter() < end:
            pass
        if in_bursts:
            time.sleep(_BURST)


@contextmanager
def neighbour(in_bursts):
    core = max(os.sched_getaffinity(0))
    process = multiprocessing.Process(target=occupy, args=(core, in_bursts), daemon=True)
    process.start()
    time.sleep(0.2)
    if not process.is_alive():
        raise SystemExit("Slowing a core needs real-time priority. Run this as root.")
    try:
        yield psutil.Process(process.pid)
    finally:
        process.kill()
        process.join()


def one_run(engine, in_bursts, threads):
    """The share of the speed that is left, and that of the cores' time."""
    alone = engine("rate", WORK)
    with neighbour(in_bursts) as other:
        other.cpu_percent()
        return engine("rate", WORK) / alone, 1 - other.cpu_percent() / 100 / threads


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=LARGE, help="a hub name or a folder")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()

    threads = len(os.sched_getaffinity(0))
    print("| One core | Threads | Decode speed left | Cores' time left |\n|---|---|--:|--:|")
    for is_pinned in (False, True):
        with (
            mock.patch.dict(os.environ, {"OMP_PROC_BIND": str(is_pinned)}),
            in_own_process(Ours, options.model, threads, "cpu") as engine,
        ):
            engine("load")
            engine("rate", WORK)
            for title, in_bursts in {"is slow": True, "runs another process": False}.items():
                runs = [one_run(engine, in_bursts, threads) for _ in range(options.runs)]
                shares = " | ".join(f"{median(each):.0%}" for each in zip(*runs, strict=True))
                print(f"| {title} | {'pinned' if is_pinned else 'free'} | {shares} |", flush=True)


if __name__ == "__main__":
    main()

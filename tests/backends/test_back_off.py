"""The CPU kernels' choice of threads for a decode step, on simulated machines."""

import pytest

from xpu_llm.backends import cpu

WORK = 0.08
"""A step's seconds on one core."""


def run(back_off, cores, step, seconds=60):
    """Steps a second. `step(threads)` gives one's seconds, and how many of them were waiting."""
    steps = elapsed = 0
    while elapsed < seconds:
        took, waited = step(back_off.threads(cores))
        back_off.record(cores, took, waited)
        steps, elapsed = steps + 1, elapsed + took
    return steps / elapsed


def with_free(cores):
    """Each thread that has to share a core stops the others for half of the time."""

    def step(threads):
        busy = WORK / threads
        took = busy * 2 ** max(0, threads - cores)
        return took, took - 0.95 * busy

    return step


@pytest.fixture
def back_off():
    return cpu._extension().BackOff()


@pytest.mark.parametrize(("cores", "busy"), [(8, 0), (8, 1), (8, 3), (4, 1), (16, 1)])
def test_speed_follows_the_cores_that_are_free(back_off, cores, busy):
    assert run(back_off, cores, with_free(cores - busy)) > 0.93 * (cores - busy) / WORK


def test_all_threads_return_after_the_other_processes_end(back_off):
    run(back_off, 8, with_free(4), seconds=1.5)
    assert back_off.threads(8) == 4
    run(back_off, 8, with_free(8), seconds=3)
    assert back_off.threads(8) == 8


@pytest.mark.parametrize("cores", [2, 8])
def test_waiting_that_fewer_threads_do_not_cure_costs_little(back_off, cores):
    def on_a_slow_disk(threads):
        return 2 * WORK / threads, WORK / threads

    assert run(back_off, cores, on_a_slow_disk) > 0.98 * cores / (2 * WORK)

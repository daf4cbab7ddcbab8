"""The host's CPU time to submit a decode step of an 8B Llama to Intel's simulated driver.

    python scripts/xe_host_time.py [--card bmg]

It covers our Python, the SYCL runtime and the driver's encoding, and not the kernel-mode driver.
"""

import argparse
import multiprocessing
import time
from statistics import median

import xe_driver

if __name__ == "__main__":
    xe_driver.restart_for_the_driver()

import torch

import xe_card
from xpu_llm import optimize_model
from xpu_llm.doctor.random_model import unfilled_llama

_CONTEXT, _STEPS = 1024, 100


def milliseconds(function):
    start = time.thread_time()
    function()
    return (time.thread_time() - start) * 1e3


def time_steps(card, generation):
    """The launches of a step, the median step, and what the first two steps take beyond that."""
    step, _ = generation.decoder()
    times = []
    for _ in range(_STEPS):
        before = card.kernels.launches
        times.append(milliseconds(step))
        card.wait()
    return card.kernels.launches - before, median(times), sum(times[:2]) - 2 * median(times)


def print_row(name, model):
    card = xe_card.Card(name)
    generation = xe_card.Generation(optimize_model(model, backend="sycl"))
    runner, cache = generation.runner, generation.cache
    cache.reserve(runner.states, 1, _CONTEXT + 4 * _STEPS, runner.likes)
    cache.advance(len(runner.states), _CONTEXT)
    # This one builds the kernels.
    time_steps(card, generation)
    launches, replayed, setup = time_steps(card, generation)
    cells = f"{replayed:.3f} | {setup:.1f}" if card.kernels.replays else "no graphs |"
    card.kernels.replays = False
    _, plain, _ = time_steps(card, generation)
    print(f"| {name} | {launches} | {plain:.2f} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--card", choices=xe_driver.CARDS, action="append", help="by default, all")
    cards = parser.parse_args().card or xe_driver.CARDS
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    xe_card.library()
    model = unfilled_llama("8B", xe_card.CPU, "sycl")
    print("| Card | Launches | One by one, ms | Replayed, ms | Binding and recording, ms |")
    print("|---|--:|--:|--:|--:|", flush=True)
    for name in cards:
        process = multiprocessing.get_context("fork").Process(target=print_row, args=(name, model))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"The process for {name} ended with status {process.exitcode}.")


if __name__ == "__main__":
    main()

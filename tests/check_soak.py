"""Generates from four threads at once: the outputs must be the serial ones, and memory stay flat.

python tests/check_soak.py [--tokens 20000]
"""

import argparse
import random
import resource
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import torch
import transformers

from support import CACHE
from xpu_llm import AutoModelForCausalLM, SlowPathWarning
from xpu_llm.kv import CACHES

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
THREADS, ROUNDS = 4, 10
MOST_GROWTH = 1.03


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def job_of(seed, text):
    """Prompts of 1 to 600 tokens, alone or in padded batches, with several caches and methods."""
    draw = random.Random(seed)
    method = draw.choice([{}, {}, {"repetition_penalty": 1.2}, {"num_beams": 2}, {"lookahead": 3}])
    rows = 1 if "lookahead" in method else draw.choice([1, 1, 2, 3])
    lengths = torch.tensor([round(600 ** draw.random()) for _ in range(rows)])
    width = int(lengths.max())
    ids = torch.tensor([text[draw.randrange(len(text) - width) :][:width] for _ in range(rows)])
    mask = (torch.arange(width) >= width - lengths[:, None]).long()
    options = method | {"attention_mask": mask, "max_new_tokens": draw.randint(4, 60)}
    return ids, draw.choice(["normal", "normal", "fp8", "int8"]), options


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=20_000, help="that the threads generate")
    wanted = parser.parse_args().tokens
    warnings.simplefilter("error", SlowPathWarning)
    model = AutoModelForCausalLM.from_pretrained(NAME, load_in_4bit=True)
    model.generation_config.eos_token_id = None
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    text = transformers.AutoTokenizer.from_pretrained(NAME).encode(readme)

    def generate(job):
        ids, cache, options = job
        return model.generate(ids, **options, **{CACHE: CACHES[cache]()})[
            :, ids.shape[1] :
        ].tolist()

    jobs, planned = [], 0
    while planned < wanted:
        jobs.append(job := job_of(len(jobs), text))
        planned += len(job[0]) * job[2]["max_new_tokens"]
    outputs, memory, size = [], [], -(-len(jobs) // ROUNDS)
    with ThreadPoolExecutor(THREADS) as pool:
        for first in range(0, len(jobs), size):
            outputs += pool.map(generate, jobs[first : first + size])
            memory.append(resident_megabytes())
    tokens = sum(len(row) for output in outputs for row in output)
    print(f"{tokens} tokens for {len(jobs)} prompts. MB after each round:", *map(round, memory))
    if wrong := [seed for seed, job in enumerate(jobs) if generate(job) != outputs[seed]]:
        sys.exit(f"These differ from their serial runs: {wrong}")
    # The first rounds fill the allocator's pools.
    if median(memory[-3:]) > MOST_GROWTH * max(memory[: len(memory) // 2]):
        sys.exit("Memory keeps growing.")
    print("All are the same as their serial runs.")


if __name__ == "__main__":
    main()

"""Build and launch the shipped SPIR-V, and whole models' steps, in Intel's simulated driver.

    python scripts/xe_check.py [--card bmg] ["gemv_q4_k_*" dense ...]

It fails on any register spill, and on a matrix kernel without `dpas` in an inner loop.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from fnmatch import fnmatchcase
from multiprocessing.connection import wait

import xe_driver

if __name__ == "__main__":
    xe_driver.restart_for_the_driver()

import torch
from transformers.utils import logging

import xe_card
from census_models import tiny_model
from xe_assembly import innermost_loops
from xpu_llm import optimize_model
from xpu_llm.backends.host import is_on_host
from xpu_llm.backends.sycl import self_test
from xpu_llm.backends.sycl.kernels import KernelPlan, kernel_names
from xpu_llm.backends.sycl.replay import GRAPHS_KERNEL, ReplayingPlan
from xpu_llm.backends.sycl.trials import Trials
from xpu_llm.mixins import extend
from xpu_llm.quant.formats import FORMATS, PLAIN_FORMATS
from xpu_llm.quant.host_experts import HostExperts

# Real heads, since those decide which kernels run.
_SIZES = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
_SIZES |= {"num_hidden_layers": 2, "max_position_embeddings": 2048}
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
_LATENT |= {"num_key_value_heads": 8, "head_dim": 64}
MODELS = {
    "dense": ("llama", {"intermediate_size": 1024}),
    "hybrid": ("qwen3_5_text", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
    "mixture": ("qwen3_moe", {"moe_intermediate_size": 256}),
    "latent": ("deepseek_v3", _LATENT),
    "mamba": ("falcon_h1", {}),
    # The last layer's experts are on the host, and the shared one is not.
    "offloaded": ("qwen2_moe", {"moe_intermediate_size": 256}),
}
# Over a chunk, and the sizes that drafts and short replies have. After the last, decode is on XMX.
_PROMPTS = (600, 40, 12, 3), (400,)
_DECODE_STEPS = 4
_MOST_LAUNCHES_A_LLAMA_LAYER = 6
# The lengths, the embedding, the rope table, the last norm and the head.
_LAUNCHES_BESIDE_LAYERS = 5


def kernel_faults(card, name, trials, dumps):
    kernels = card.kernels
    if name == GRAPHS_KERNEL:
        self_test.bound_results(xe_card.CPU, lambda op_list: ReplayingPlan(op_list, kernels))
    real_size = kernels.sub_groups
    # The second is so large that attention is always split.
    for kernels.sub_groups in (real_size, 1 << 14):
        for trial in trials:
            plan = KernelPlan(trial.op_list, kernels)
            plan.run(trial.step(plan))
    kernels.sub_groups = real_size
    card.wait()
    if name not in kernels.loaded:
        yield "is not launched by its trials"
        return
    if spilled := card.spilled_bytes(name):
        yield f"spills {spilled} bytes"
    if needs_dpas(name):
        loops = innermost_loops(dumps()[name])
        if not any(each.is_dpas for loop in loops for each in loop):
            yield "has no dpas in an inner loop"


def needs_dpas(name):
    # Those two only prepare a GEMM's input.
    return name.startswith("xmx") and not name.endswith(("_stage", "_sort"))


def model_faults(card, kind, model):
    if kind == "offloaded":
        extend(model.model.layers[-1].mlp.experts, HostExperts)
    generation = xe_card.Generation(optimize_model(model, backend="sycl"))
    if (kind == "offloaded") != any(map(is_on_host, generation.runner.plan.ops)):
        yield "has its experts in the wrong place"
    for prompts in _PROMPTS:
        for tokens in prompts:
            generation.prefill(tokens)
        step, draw = generation.decoder()
        for _ in range(_DECODE_STEPS):
            before = card.kernels.launches
            logits = step()
            launches = card.kernels.launches - before
            draw(logits)
        card.wait()
        a_layer = (launches - _LAUNCHES_BESIDE_LAYERS) / model.config.num_hidden_layers
        if kind == "dense" and a_layer > _MOST_LAUNCHES_A_LLAMA_LAYER:
            yield f"takes {a_layer} launches a layer"
    if card.facts["has_graphs"] and not card.kernels.replays:
        yield "fails as a graph"


def run_job(card_name, trials, models, doing):
    """In a process of its own, since a driver simulates one card, and may end the process."""
    with tempfile.TemporaryDirectory() as folder:
        if any(map(needs_dpas, trials)):
            os.environ |= xe_driver.dumping_to(folder)
        card, code, faults = xe_card.Card(card_name), {}, []

        def dumps():
            code.update(xe_driver.take_dumps(folder))
            return code

        checks = {name: kernel_faults(card, name, each, dumps) for name, each in trials.items()}
        checks |= {f"the {k} model": model_faults(card, k, each) for k, each in models.items()}
        for what, found in checks.items():
            doing.value = what.encode()
            faults += [f"FAILED on {card_name}: {what} {fault}." for fault in found]
    doing.value = b""
    summary = f"{card_name}: {len(trials)} kernels, {len(models)} models"
    print(f"{summary}, {card.kernels.launches:,} launches", *faults, sep="\n", flush=True)
    sys.exit(bool(faults))


def run_jobs(jobs):
    """Whether all passed. Forking saves each of them the imports, and the making of trials."""
    context, running, statuses = multiprocessing.get_context("fork"), {}, []
    while jobs or running:
        while jobs and len(running) < os.cpu_count():
            job, doing = jobs.pop(0), context.Array("c", b"opening the card".ljust(200, b"\0"))
            (process := context.Process(target=run_job, args=(*job, doing))).start()
            running[process.sentinel] = process, job[0], doing
        for sentinel in wait(running):
            process, card, doing = running.pop(sentinel)
            process.join()
            statuses.append(process.exitcode)
            if doing.value:
                print(f"FAILED on {card}: status {process.exitcode} in {doing.value.decode()}.")
    return not any(statuses)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--card", choices=xe_driver.CARDS, action="append", help="by default, all")
    parser.add_argument("patterns", nargs="*", default=["*"], help="of kernels and models")
    options = parser.parse_args()

    def chosen(names):
        return [name for name in names if any(fnmatchcase(name, p) for p in options.patterns)]

    if not chosen([*kernel_names(), *MODELS]):
        parser.error(f"no kernel matches, nor any of {', '.join(MODELS)}")

    print(xe_driver.install(), flush=True)
    # A forked process cannot use its parent's threads.
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    logging.disable_progress_bar()
    xe_card.library()
    formats = {each.name: each for each in (*FORMATS.values(), *PLAIN_FORMATS.values())}
    trials = {
        name: [] if name == GRAPHS_KERNEL else list(Trials(formats).for_kernel(name))
        for name in chosen(kernel_names())
    }
    models = {
        kind: tiny_model(MODELS[kind][0], **_SIZES | MODELS[kind][1]).half()
        for kind in chosen(MODELS)
    }
    jobs = []
    for card in options.card or xe_driver.CARDS:
        own = {name: each for name, each in trials.items() if xe_driver.is_for(card, name)}
        # Apart, because the driver has no cache while it writes assembly.
        matrix = {name: own.pop(name) for name in list(own) if needs_dpas(name)}
        jobs += [job for job in ((card, own, models), (card, matrix, {})) if job[1] or job[2]]
    if not jobs:
        parser.error("those kernels are for other cards")
    sys.exit(not run_jobs(jobs))


if __name__ == "__main__":
    main()

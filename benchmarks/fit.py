"""What `xpu-llm fit` foretells, against the memory that the model then takes on a CPU.

python benchmarks/fit.py --format sym_int8 --contexts 2048
"""

import argparse
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import psutil
import torch
import transformers

from xpu_llm import AutoModelForCausalLM, explain
from xpu_llm.cli.fit import forecast
from xpu_llm.cli.model import ModelOptions
from xpu_llm.patches.arguments import cache_of

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]


def own_memory():
    """Resident, without the pages of files, such as libraries, which the system can drop."""
    info = psutil.Process().memory_info()
    return info.rss - info.shared


def with_peak(work):
    """What `work` returns, and the most memory seen meanwhile. The system's peak counts files."""
    ended = threading.Event()

    def watch():
        peak = own_memory()
        while not ended.wait(0.01):
            peak = max(peak, own_memory())
        return peak

    # The work stays on this thread, since another would get a heap of its own.
    with ThreadPoolExecutor(1) as thread:
        watching = thread.submit(watch)
        try:
            result = work()
        finally:
            ended.set()
    return result, watching.result()


def measured(name, low_bit, tokens):
    """The bytes of weights and cache, and how far the process grows to read a prompt."""
    transformers.logging.disable_progress_bar()
    # This imports the model's code.
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.from_pretrained(name))]
    before = own_memory()
    model = AutoModelForCausalLM.from_pretrained(name, load_in_low_bit=low_bit)
    ids = torch.randint(model.config.vocab_size, (1, tokens))
    options = {"attention_mask": torch.ones_like(ids), "return_dict_in_generate": True}
    output, peak = with_peak(lambda: model.generate(ids, max_new_tokens=1, **options))
    return explain(model).weight_bytes + cache_of(output).nbytes, peak - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--format", default="sym_int4")
    parser.add_argument("--contexts", nargs="+", type=int, default=[2048, 8192])
    options = parser.parse_args()

    print("| Model | Tokens | `fit`, MB | Weights and cache | Process | `fit` is off by |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in options.models:
        report = forecast(ModelOptions(name, device="cpu"), options.contexts)
        for tokens, cache in report["cache_bytes"].items():
            told = report["weight_bytes"][options.format] + cache + report["scratch_bytes"][tokens]
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                tensors, grown = process.submit(measured, name, options.format, tokens).result()
            sizes = " | ".join(f"{each / 1e6:,.0f}" for each in (told, tensors, grown))
            print(f"| {name} | {tokens:,} | {sizes} | {told / grown - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main()

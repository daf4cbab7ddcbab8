"""Compares a split model with the whole one: memory, logits, tokens and decode speed.

python -m torch.distributed.run --standalone --nproc-per-node 2 benchmarks/parallel.py --tp 2
"""

import argparse
import resource
import statistics
import time

import psutil
import torch
import torch.distributed as dist
from transformers import AutoTokenizer
from transformers.distributed import DistributedConfig

from xpu_llm import AutoModelForCausalLM, explain

NEW_TOKENS = 32


def decode(model, inputs):
    """The new tokens, and how many came in a second after the first."""
    times = []

    def clock(ids, scores):
        times.append(time.perf_counter())
        return scores

    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    output = model.generate(**inputs, do_sample=False, logits_processor=[clock], **lengths)
    return output[0, -NEW_TOKENS:], (len(times) - 1) / (times[-1] - times[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--pp", type=int, default=1)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    torch.set_grad_enabled(False)

    def load(**more):
        name, dtype = options.model, torch.float32
        return AutoModelForCausalLM.from_pretrained(name, load_in_4bit=True, dtype=dtype, **more)

    before = psutil.Process().memory_info().rss
    share = load(distributed_config=DistributedConfig(tp_size=options.tp, pp_size=options.pp))
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    sizes = share.ranks.everyones((explain(share).weight_bytes, growth))
    chat = [{"role": "user", "content": "Explain why the sky is blue."}]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    inputs = inputs.to(share.device)
    logits = share(**inputs).logits

    # The first rank also runs the whole model, with all the ranks' threads, while the others wait.
    is_first, threads, ratios = dist.get_rank() == 0, torch.get_num_threads(), []
    whole = load(device_map=share.device) if is_first else None
    for _ in range(options.runs):
        dist.barrier()
        tokens, rate = decode(share, inputs)
        if is_first:
            torch.set_num_threads(threads * dist.get_world_size())
            expected, whole_rate = decode(whole, inputs)
            torch.set_num_threads(threads)
            ratios.append(rate / whole_rate)
    if is_first:
        total, reference = explain(whole).weight_bytes, whole(**inputs).logits.log_softmax(-1)
        for rank, (held, peak) in enumerate(sizes):
            print(f"Rank {rank}: {held / total:.1%} of {total / 1e6:,.0f} MB", end=", ")
            print(f"and {peak / total:.0%} at the peak of loading")
        divergence = (reference.exp() * (reference - logits.log_softmax(-1))).sum(-1).mean()
        same = int((tokens == expected).cumprod(0).sum())
        print(f"KL {divergence:.1e}, and the first {same} of {NEW_TOKENS} greedy tokens agree")
        print(
            f"Decode: {statistics.median(ratios):.2f}x of one process's {whole_rate:.1f} tokens/s"
        )
    dist.barrier()


if __name__ == "__main__":
    main()

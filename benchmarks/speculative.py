"""Times a float model with and without a low-bit draft of itself, in alternating runs."""

import argparse
from contextlib import ExitStack
from functools import partial

import psutil

from compare import DECODE, LARGE
from engines import (
    Ours,
    add_baseline_option,
    check_baseline,
    in_own_process,
    paired_ratio,
    take_turns,
)

QUESTION = "Explain how a lighthouse works."


class Drafted(Ours):
    def load(self):
        from xpu_llm.transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(
            self.path, load_in_low_bit="bf16", speculative=True, device_map=self.device
        )
        self.draft = self.model.draft_model

    def answer(self, is_drafted):
        self.model.draft_model = self.draft if is_drafted else None
        rate = self._time(DECODE, self.chat_ids(QUESTION))
        if not self._prefixes.setdefault("answer", self.output).equal(self.output):
            raise RuntimeError("The drafts changed the greedy answer.")
        return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE, help="a hub name or a folder")
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--device", default="cpu", help="cpu, xpu or xpu:N")
    add_baseline_option(parser)
    options = parser.parse_args()

    where = options.model, options.threads, options.device
    with ExitStack() as stack:
        ours = stack.enter_context(in_own_process(Drafted, *where))
        ours("load")
        runs = {"drafted": partial(ours, "answer", True), "plain": partial(ours, "answer", False)}
        if options.baseline:
            baseline = stack.enter_context(in_own_process(Drafted, *where, python=options.baseline))
            check_baseline(ours, baseline)
            baseline("load")
            runs["baseline"] = partial(baseline, "answer", True)
        results = take_turns(options.runs, runs)
    gain = paired_ratio(results, "drafted", "plain")
    print(f"With drafts: {gain:.2f}x the tokens/s, and the same answer")
    if options.baseline:
        print(f"{paired_ratio(results, 'drafted', 'baseline'):.2f}x the baseline's with drafts")


if __name__ == "__main__":
    main()

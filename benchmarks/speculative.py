"""Times a float model with and without a low-bit draft of itself, in alternating runs."""

import argparse
from statistics import median

import psutil

from compare import DECODE, LARGE
from engines import Ours, in_own_process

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
        return self._time(DECODE, self.chat_ids(QUESTION)), self.output.tolist()


def gain(engine):
    (fast, drafted), (slow, plain) = engine("answer", True), engine("answer", False)
    if drafted != plain:
        raise RuntimeError("The drafts changed the greedy answer.")
    return fast / slow


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE, help="a hub name or a folder")
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--device", default="cpu", help="cpu, xpu or xpu:N")
    options = parser.parse_args()

    with in_own_process(Drafted, options.model, options.threads, options.device) as engine:
        engine("load")
        gains = [gain(engine) for _ in range(options.runs + 1)][1:]
    print(f"With drafts: {median(gains):.2f}x the tokens/s, and the same answer")


if __name__ == "__main__":
    main()

"""Checks `generate_batch` against solo runs, and times both at sym_int4, in alternating runs."""

import argparse
import time
from statistics import median

import psutil

from compare import DECODE, LARGE
from engines import PASSAGE, Ours, in_own_process

QUESTIONS = (
    "What is this text about?",
    "Write the next paragraph.",
    "Translate it into French.",
    "Ask three questions about it.",
)


class Batched(Ours):
    def load_floats(self):
        self.options = {"load_in_low_bit": None, "dtype": self.torch.float32}
        self.load()

    def prompts(self, count):
        """Each quotes a longer part of the passage."""
        words = PASSAGE.split()
        quotes = [" ".join(words[: 1 + i * len(words) // count]) for i in range(count)]
        texts = [f"{quote}\n{QUESTIONS[i % len(QUESTIONS)]}" for i, quote in enumerate(quotes)]
        return [self.chat_ids(text)[0].tolist() for text in texts]

    def _batch(self, prompts, new):
        config = self.transformers.GenerationConfig(max_new_tokens=new, do_sample=False)
        outputs = list(self.model.generate_batch(prompts, config, record_timestamps=True).values())
        assert [len(each.generated_tokens) for each in outputs] == [new] * len(prompts)
        return outputs

    def same_answers(self, count, new):
        """How many requests get the tokens that they get alone."""
        same = 0
        for output in self._batch(self.prompts(count), new):
            ids = self.torch.tensor([output.prompt_ids], device=self.device)
            alone = self._generate(ids, new, do_sample=False)[0, -new:].tolist()
            same += alone == output.generated_tokens
        return same

    def batch_rates(self, count, new):
        """Tokens/s once the last prompt has been read, and over the whole call."""
        prompts = self.prompts(count)
        start = time.perf_counter()
        times = [output.timestamps for output in self._batch(prompts, new)]
        seconds = time.perf_counter() - start
        first, second = max(times)[:2]
        # The tokens of one step are stamped a moment apart, so the line goes between two steps.
        decoded = [moment for each in times for moment in each if moment > (first + second) / 2]
        return len(decoded) / (max(decoded) - first), count * new / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE, help="a hub name or a folder")
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--only", choices=["tokens", "speed"])
    parser.add_argument("--checked-tokens", type=int, default=32, help="for each request")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--device", default="cpu", help="cpu, xpu or xpu:N")
    options = parser.parse_args()
    common, count = (Batched, options.model, options.threads, options.device), options.requests

    if options.only != "speed":
        with in_own_process(*common) as engine:
            engine("load_floats")
            same = engine("same_answers", count, options.checked_tokens)
        print(f"With float weights, {same} of {count} requests got the tokens of their solo runs")
        if same != count:
            raise SystemExit(1)
    if options.only != "tokens":
        with in_own_process(*common) as engine:
            engine("load")
            lengths = list(map(len, engine("prompts", count)))
            runs = [
                (engine("rate", DECODE), *engine("batch_rates", count, DECODE.new))
                for _ in range(options.runs + 1)
            ][1:]
        alone, decoding, whole = map(median, zip(*runs, strict=True))
        ratios = sorted(run[1] / run[0] for run in runs)
        print(f"One stream: {alone:.1f} tokens/s")
        print(f"{count} prompts of {min(lengths)} to {max(lengths)} tokens:")
        print(f"  decoding: {decoding:.1f} tokens/s, {median(ratios):.2f}x", end=" ")
        print(f"({ratios[0]:.2f}x to {ratios[-1]:.2f}x)")
        print(f"  the whole call, prompts included: {whole:.1f} tokens/s")


if __name__ == "__main__":
    main()

"""Times a model with a saved LoRA adapter beside the same model without, in alternating runs.

python examples/qlora.py adapter && python benchmarks/adapters.py adapter
"""

import argparse
import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil

from engines import (
    Ours,
    Work,
    add_baseline_option,
    check_baseline,
    in_own_process,
    paired_ratio,
    take_turns,
)

WORKS = {"Decode": Work(new=64), "Prefill": Work(prompt=512)}


class Adapted(Ours):
    def adapt(self, folder):
        from peft import PeftModel

        self.model = PeftModel.from_pretrained(self.model, folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("adapter", type=Path, help="its folder")
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--device", default="cpu", help="cpu, xpu or xpu:N")
    add_baseline_option(parser)
    options = parser.parse_args()

    config = json.loads((options.adapter / "adapter_config.json").read_text())
    where = config["base_model_name_or_path"], options.threads, options.device
    pythons = {"plain model": None, "adapted": None}
    pythons |= {"baseline": options.baseline} if options.baseline else {}
    with ExitStack() as stack:
        engines = {}
        for name, python in pythons.items():
            engines[name] = stack.enter_context(in_own_process(Adapted, *where, python=python))
            engines[name]("load")
            if name != "plain model":
                engines[name]("adapt", options.adapter)
        if options.baseline:
            check_baseline(engines["adapted"], engines["baseline"])
        for title, work in WORKS.items():
            runs = {name: partial(call, "rate", work) for name, call in engines.items()}
            results = take_turns(options.runs, runs)
            for other in (name for name in engines if name != "adapted"):
                print(f"{title}: {paired_ratio(results, 'adapted', other):.0%} of the {other}'s")


if __name__ == "__main__":
    main()

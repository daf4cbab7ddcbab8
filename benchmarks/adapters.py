"""Times a model with a saved LoRA adapter beside the same model without, in alternating runs.

python examples/qlora.py adapter && python benchmarks/adapters.py adapter
"""

import argparse
import json
from pathlib import Path

import psutil

from engines import Ours, Work, in_own_process
from formats import ratio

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
    options = parser.parse_args()

    config = json.loads((options.adapter / "adapter_config.json").read_text())
    where = config["base_model_name_or_path"], options.threads, options.device
    with in_own_process(Ours, *where) as plain, in_own_process(Adapted, *where) as adapted:
        plain("load"), adapted("load"), adapted("adapt", options.adapter)
        for title, work in WORKS.items():
            print(f"{title}: {ratio(work, options.runs, adapted, plain):.0%} of the plain model's")


if __name__ == "__main__":
    main()

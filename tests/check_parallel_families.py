"""Splits a tiny model of every fused type over two ranks, and compares it with one process.

python3 scripts/run.py tests/check_parallel_families.py [--low-bit FORMAT] [MODEL_TYPE ...]
"""

import argparse
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "scripts"))

import torch
import transformers

from census_models import model_types, tiny_model
from support import EXACT, HAS_SYCL
from support.local_ranks import LocalRanks
from support.rank_jobs import observe
from xpu_llm import optimize_model
from xpu_llm.families.registry import FAMILIES
from xpu_llm.parallel import Sizes
from xpu_llm.parallel.outline import Outline

# Each process compiles the kernels that it uses, which takes a while.
ON_SYCL = ("llama", "phi3small")
# What a refusal says to do instead.
REMEDIES = ("Use pp_size", "use tp_size")


def outcome(ranks, folder, whole, sizes, backend):
    """True if the ranks match one process, and otherwise what went wrong."""
    for share in ranks.outcomes(observe, folder, sizes.tensor, sizes.pipeline, backend=backend):
        if isinstance(share, Exception):
            return f"{type(share).__name__}: {share}"
        if (found := share.error_against(whole)) >= EXACT or share.tokens != whole.tokens:
            return f"an error of {found:.2g}, or other tokens"
    return True


def main(names, low_bit):
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    # For the ranks.
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
    torch.set_grad_enabled(False)
    results = defaultdict(list)
    with LocalRanks(2) as ranks:
        for name in names or fused_types():
            model = tiny_model(name)
            try:
                Outline.of(model)
            except ValueError:
                results["not wholly fused"].append(name)
                continue
            with tempfile.TemporaryDirectory() as folder:
                backend = "sycl" if HAS_SYCL and name in ON_SYCL else "cpu"
                if low_bit is None:
                    model.save_pretrained(folder)
                else:
                    # It alone does not round activations, so the results are as close as floats'.
                    backend = "torch"
                    optimize_model(model, low_bit, backend=backend).save_low_bit(folder)
                whole = observe(folder, backend="auto" if low_bit is None else backend)
                for sizes in (Sizes(2, 1), Sizes(1, 2)):
                    found = outcome(ranks, folder, whole, sizes, backend)
                    if found is not True and not any(each in found for each in REMEDIES):
                        results["faults"].append(f"{name} with {sizes}: {found}")
                    else:
                        results[f"{sizes} {'matches' if found is True else 'is refused'}"].append(
                            name
                        )
    for kind, found in results.items():
        print(f"{kind} ({len(found)}):", ("\n  " if kind == "faults" else ", ").join(found))
    return "faults" in results


def fused_types():
    def text_type(name):
        inner = transformers.CONFIG_MAPPING[name].sub_configs.get("text_config")
        return getattr(inner, "model_type", name)

    return [name for name in model_types() if text_type(name) in FAMILIES]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--low-bit", help="split a checkpoint of this format")
    sys.exit(main(**vars(parser.parse_args())))

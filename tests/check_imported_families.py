"""Imports an FP8 checkpoint of each model type that has experts or rearranges its tensors.

The weights must be those that Transformers loads from the same values as floats.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

sys.path.insert(0, str(Path(__file__).parents[1] / "scripts"))
from census_models import model_types, tiny_model
from support.foreign import fp8_differences
from xpu_llm.quant.convert import stack_names


def outcome(kind):
    try:
        stock = tiny_model(kind)
    except Exception:
        return None
    converts = any(isinstance(e, WeightConverter) for e in get_model_conversion_mapping(stock))
    if not converts and not stack_names(stock):
        return None
    with tempfile.TemporaryDirectory() as folder:
        try:
            wrong = fp8_differences(stock, Path(folder))
        except Exception as error:
            is_refusal = "which xpu_llm cannot import" in str(error)
            return f"{'refused' if is_refusal else 'FAILED'}: {error!r:.300}"
    return f"FAILED: {wrong[0]} differs" if wrong else "same"


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    has_failed = False
    for kind in sys.argv[1:] or model_types():
        if found := outcome(kind):
            print(f"{kind}: {found}", flush=True)
            has_failed |= found.startswith("FAILED")
    sys.exit(has_failed)

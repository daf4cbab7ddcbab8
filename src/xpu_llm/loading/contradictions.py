"""Finds a config that contradicts its weights, where Transformers would go on."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from ..errors import CheckpointError

LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_REMEDY = "Use the config that the weights were saved with."
# Layers that draft later tokens are stored after the others, and go unused.
_DRAFTING_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def _last_of(keys: Iterable[str], stack: str) -> int:
    found = (re.match(rf"{re.escape(stack)}\.(\d+)\.", key) for key in keys)
    return max((int(each[1]) for each in found if each), default=-1)


def keeps_layers(arguments: Mapping[str, Any]) -> bool:
    """False if the caller of `from_pretrained` may be asking for other layers on purpose."""
    return not any(
        arguments.get(name) for name in ("config", "ignore_mismatched_sizes", *LAYER_COUNTS)
    )


def layer_stacks(model: nn.Module) -> dict[str, nn.ModuleList]:
    return {name: each for name, each in model.named_modules() if isinstance(each, nn.ModuleList)}


def check_layers(model: Any, stacks: Mapping[str, nn.ModuleList], report: Any) -> None:
    config, missing = model.config.get_text_config(), set(report.missing_keys)
    spare = max(getattr(config, name, None) or 0 for name in _DRAFTING_LAYERS)
    prefix = f"{model.base_model_prefix}."
    unexpected = [key.removeprefix(prefix) for key in report.unexpected_keys]
    for name, stack in stacks.items():
        absent = [
            bool(keys := layer.state_dict(prefix=f"{name}.{index}.").keys()) and keys <= missing
            for index, layer in enumerate(stack)
        ]
        # All of them are absent in a new head.
        if any(absent) and not all(absent):
            raise CheckpointError(
                f"The config.json of {model.name_or_path} describes {name}.{absent.index(True)}, "
                f"which has no weights. {_REMEDY}"
            )
        if (last := _last_of(unexpected, name.removeprefix(prefix))) >= len(stack) + spare:
            raise CheckpointError(
                f"The config.json of {model.name_or_path} gives {name} {len(stack)} entries, and "
                f"the weights have {last + 1}. {_REMEDY}"
            )


def shapes_of(model: nn.Module) -> dict[str, Sequence[int]]:
    return {name: each.shape for name, each in model.named_parameters(remove_duplicate=False)}


def check_shape(name: str, found: Sequence[int], expected: Sequence[int]) -> None:
    if found != expected:
        raise ValueError(
            f"{name} is {list(found)} in the checkpoint, but config.json makes it "
            f"{list(expected)}. {_REMEDY}"
        )


def check_shapes(model: nn.Module, expected: Mapping[str, Sequence[int]]) -> None:
    """Transformers 5.17 checks none while a quantizer is at work."""
    for name, shape in shapes_of(model).items():
        check_shape(name, shape, expected.get(name, shape))

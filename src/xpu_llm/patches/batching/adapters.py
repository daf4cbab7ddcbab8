"""A plan for each of a model's LoRA adapters. They share its weights, and need no switching."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from textwrap import shorten
from typing import Any

import torch

from ...compiler.adapters import is_from_peft
from ...kv import DynamicNormalCache
from ...runtime.runner import Inputs, Runner


def _logits(runner: Runner) -> torch.Tensor:
    cache: Any = DynamicNormalCache()
    cache.fits(runner.layout)
    return runner(Inputs(torch.arange(1, 5, device="cpu")[None], cache), logits=True)


def _refusal(name: str) -> ValueError:
    return ValueError(
        f"The adapter {name!r} is not plain LoRA on the linears of fused blocks, so it cannot be "
        "chosen by each request. Merge it into the model, and serve that."
    )


def _key(name: str) -> str:
    """PEFT makes it a part of its weights' names, which cannot have just any letter."""
    return f"served_{name.encode().hex()}"


def load_adapters(model: Any, sources: Mapping[str, str]) -> None:
    """From a folder or the Hub, for each name."""
    if find_spec("peft") is None:
        raise ValueError("An adapter needs PEFT. Run: pip install peft")
    if hasattr(model, "ranks") or not model.can_generate():
        raise ValueError("Adapters by name are for a language model on one process. Merge it.")
    if any(map(is_from_peft, model.modules())):
        raise ValueError("The model has an adapter already. Serve its base, and name them all.")
    for name, source in sources.items():
        problem = f"The adapter {name!r} does not load from {source}, or is for another model"
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Already found a `peft_config`")
                report = model.load_adapter(source, _key(name))
        except (OSError, RuntimeError, ValueError) as error:
            raise ValueError(f"{problem}: {shorten(str(error), 250)}") from error
        config = model.peft_config[_key(name)]
        # Trained biases would have replaced the model's own.
        if config.peft_type != "LORA" or config.use_dora or config.bias != "none":
            raise _refusal(name)
        if odd := [*report.missing_keys, *report.unexpected_keys]:
            raise ValueError(
                f"{problem}: only one of them has {min(odd).replace(_key(name), name)}."
            )


def runners_of(
    model: Any, names: Sequence[str], find: Callable[[Any], Runner | None]
) -> dict[str | None, Runner]:
    """None is the model alone. It is left with its adapters off."""
    runners: dict[str | None, Any] = {}
    expected = {}
    try:
        model.enable_adapters()
        for name in names:
            model.set_adapter(_key(name))
            if (runner := find(model.eval())) is None:
                raise _refusal(name)
            runners[name], expected[name] = runner, _logits(runner)
    finally:
        model.disable_adapters()
    for name in names:
        # A module that Python calls, such as an embedding, would now run without it.
        if not torch.allclose(_logits(runners[name]), expected[name], 1e-5, 1e-5):
            raise _refusal(name)
    return runners | {None: find(model)}  # type: ignore[return-value]

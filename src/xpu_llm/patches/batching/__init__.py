"""Transformers' continuous batching, with its scheduler and block manager, on the fused tier."""

from copy import copy
from typing import Any

import torch
import transformers
from packaging.version import Version

from .options import ByRequest, checked_for_generate, take_processors, with_options

__all__ = ["checked_for_generate", "is_supported", "manager_for", "raise_failures", "with_options"]

_OLDEST = "5.27"


def is_supported() -> bool:
    return Version(transformers.__version__).release >= Version(_OLDEST).release


@torch.no_grad()
def manager_for(model: Any, generation_config: Any, config: Any, hints: Any) -> Any:
    if not is_supported():
        raise RuntimeError(
            f"Continuous batching of an optimized model needs Transformers {_OLDEST} or later, and "
            f"this is {transformers.__version__}. Upgrade Transformers with `pip install -U "
            "transformers`, or use generate() on a padded batch."
        )
    from ...internals.batching import cached_manager
    from ...runtime.packed import runner_of
    from .fallback import FallbackManager
    from .manager import FusedManager

    runner = runner_of(model.eval())
    takes_any = generation_config is None
    generation_config = copy(generation_config or model.generation_config)
    asked = generation_config.to_dict()
    if (kept := cached_manager(model)) is not None:
        is_ours = isinstance(kept, FusedManager | FallbackManager)
        if is_ours and (takes_any or kept.asked == asked) and kept.suits(runner):
            kept.switch_to_cb_friendly_attn(model, False)
            return kept
        model.destroy_cached_continuous_batching_manager()

    processors = take_processors(generation_config)
    if generation_config.eos_token_id is None:
        # As Transformers does, but on a copy: `generate` would warn of this id.
        generation_config.eos_token_id = -1
    config = config or getattr(generation_config, "continuous_batching_config", None)
    config = copy(config or transformers.ContinuousBatchingConfig())
    manager: Any = (
        FallbackManager(model, generation_config, config, hints)
        if runner is None
        else FusedManager(model, runner, generation_config, config, hints)
    )
    manager.asked = asked
    if processors:
        manager.logit_processor.logits_processor.insert(0, ByRequest(manager, processors))
        manager.logit_processor.do_processing = True
    return manager


def raise_failures(outputs: dict[str, Any]) -> None:
    """For `generate`, whose tensor has no place for a request's error."""
    for output in outputs.values():
        if output.error is not None:
            raise RuntimeError(output.error)

"""Transformers' continuous batching, with its scheduler and block manager, on the fused tier."""

from copy import copy
from typing import Any

import torch
import transformers
from packaging.version import Version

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
    from .fallback import FallbackManager
    from .manager import FusedManager
    from .packed import runner_of

    runner = runner_of(model.eval())
    if (kept := cached_manager(model)) is not None:
        if isinstance(kept, FusedManager | FallbackManager) and kept.suits(runner):
            kept.switch_to_cb_friendly_attn(model, False)
            return kept
        model.destroy_cached_continuous_batching_manager()

    generation_config = copy(generation_config or model.generation_config)
    if generation_config.eos_token_id is None:
        # As Transformers does, but on a copy: `generate` would warn of this id.
        generation_config.eos_token_id = -1
    config = config or getattr(generation_config, "continuous_batching_config", None)
    config = copy(config or transformers.ContinuousBatchingConfig())
    if runner is None:
        return FallbackManager(model, generation_config, config, hints)
    return FusedManager(model, runner, generation_config, config, hints)


def refuse_padding(mask: Any) -> None:
    if mask is not None and not mask.all():
        raise ValueError(
            'cache_implementation="paged" would read the padding as part of the prompts. Pass '
            "them unpadded, as lists of ids, to generate_batch()."
        )


def raise_failures(outputs: dict[str, Any]) -> None:
    """For `generate`, whose tensor has no place for a request's error."""
    for output in outputs.values():
        if output.error is not None:
            raise RuntimeError(output.error)

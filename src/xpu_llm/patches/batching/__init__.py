"""Transformers' interface for continuous batching, on our scheduler."""

from copy import copy
from typing import Any

import torch
from transformers import ContinuousBatchingConfig

from ...runtime.packed import runner_of
from .executors import layout_of
from .manager import Manager, kept_manager
from .options import check_options, checked_for_generate, with_options

__all__ = ["checked_for_generate", "destroy_kept", "manager_for", "raise_failures", "with_options"]


@torch.no_grad()
def manager_for(model: Any, generation_config: Any, config: Any, hints: Any = None) -> Manager:
    """`hints` are for sizing buffers that a plan does not have."""
    kept, asked = kept_manager(model), copy(generation_config or model.generation_config)
    check_options(asked)
    config = config or getattr(asked, "continuous_batching_config", None)
    layout = layout_of(runner_of(model.eval()))
    if (
        kept is None
        or kept.scheduler.executor.layout != layout
        or config not in (None, kept.continuous_batching_config)
    ):
        destroy_kept(model)
        return Manager(model, asked, copy(config or ContinuousBatchingConfig()))
    if generation_config is not None:
        kept.generation_config = asked
    if not kept.is_running():
        kept.begin_session()
    return kept


def destroy_kept(model: Any) -> None:
    if kept := kept_manager(model):
        kept.destroy()


def raise_failures(outputs: dict[str, Any]) -> None:
    """For `generate`, whose tensor has no place for a request's error."""
    for output in outputs.values():
        if output.error is not None:
            raise RuntimeError(output.error)

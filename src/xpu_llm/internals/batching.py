"""The parts of Transformers' continuous batching that it does not export.

tests/test_batching_internals.py fails when one moves, and covers the methods that we override.
Import this only where `patches.batching.is_supported()`.
"""

from types import SimpleNamespace
from typing import Any

import torch
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.continuous_api import (
    ContinuousBatchingManager,
    ContinuousBatchProcessor,
)
from transformers.generation.continuous_batching.requests import RequestStatus
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING

Blocks: Any = PagedAttentionCache
Manager: Any = ContinuousBatchingManager
Processor: Any = ContinuousBatchProcessor
SCHEDULERS: dict[str, Any] = SCHEDULER_MAPPING
# Under this config, Transformers counts one kind of block, and builds no masks.
ONE_FULL_LAYER = SimpleNamespace(num_hidden_layers=1, _attn_implementation="xpu_llm")


def without_storage() -> dict[str, Any]:
    """Arguments for `Blocks` that leave only its bookkeeping, with one block in each sector."""
    states = torch.Size([1, 1, 1, 32]), torch.float16, torch.device("meta")
    return {"config": ONE_FULL_LAYER, "device": states[2], "cached_tensor_meta": {0: [states] * 2}}


def cached_manager(model: Any) -> Any:
    return getattr(model, "_cached_continuous_batching_manager", None)


def prompt_length(state: Any) -> int:
    """Without the generated tokens that join the prompt when a request starts again."""
    return state._true_initial_tokens or len(state.initial_tokens)


def start_again(scheduler: Any, state: Any) -> None:
    """Free a request's pages, and queue all its tokens as a prompt."""
    again = state.create_equivalent_initial_request()
    state._status = RequestStatus.FINISHED
    scheduler.finish_request(state.request_id)
    scheduler.add_waiting_request(again)

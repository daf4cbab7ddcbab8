"""How many pages the cache gets."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from ..backends.step import KvPages, RecurrentState
from ..kv.memory import free_bytes
from ..kv.paged import LARGEST_ALLOCATION, token_bytes

# Of the free memory. An integrated GPU's is also the host's, so it is not most of it.
_CPU_SHARE, _GPU_SHARE = 0.25, 0.5
# The pager keeps a list as long as the cache.
_MOST_TOKENS = 1 << 20
_MOST_SLOTS, _SLOT_SHARE = 32, 0.2


def affordable_pages(bytes_for_token: dict[torch.device, int], config: Any) -> int:
    tokens = _MOST_TOKENS
    for device, size in bytes_for_token.items():
        share = config.max_memory_percent or (_CPU_SHARE if device.type == "cpu" else _GPU_SHARE)
        budget = int(free_bytes(device) * share)
        if budget < size * config.page_size:
            raise MemoryError(
                f"A page of {config.page_size} tokens takes {size * config.page_size:,} bytes on "
                f"{device}, and the cache may use {budget:,}. In ContinuousBatchingConfig, raise "
                "max_memory_percent or lower page_size."
            )
        tokens = min(tokens, budget // size)
    return max(tokens // config.page_size, 1)


def slot_count(samples: Sequence[KvPages | RecurrentState], config: Any) -> int:
    """A slot of recurrent state takes tens of megabytes, however short its sequence is."""
    sizes: Counter[torch.device] = Counter()
    for part in (p for each in samples if isinstance(each, RecurrentState) for p in each.parts):
        if part is not None:
            sizes[part.device] += part.nbytes
    fitting = (int(free_bytes(device) * _SLOT_SHARE / size) for device, size in sizes.items())
    return config.max_requests_per_batch or max(min([_MOST_SLOTS, *fitting]), 1)


def page_count(layers: Sequence[KvPages | RecurrentState], config: Any) -> int:
    samples = [each for each in layers if isinstance(each, KvPages)]
    largest = max((size for sample in samples for size in token_bytes(sample)), default=1)
    most = LARGEST_ALLOCATION // (largest * config.page_size)
    asked = config.num_blocks if config.num_sectors is None else config.num_sectors
    if asked is None:
        sizes: Counter[torch.device] = Counter()
        for sample in samples:
            sizes[sample.keys.device] += sum(token_bytes(sample))
        asked = max(min(affordable_pages(sizes, config), most), 1)
    if not 0 < asked <= most:
        raise ValueError(
            f"num_blocks is {asked}, and must be from 1 to {most:,} at a page_size of "
            f"{config.page_size}: a layer's keys are one allocation, of at most 4 GB."
        )
    return asked

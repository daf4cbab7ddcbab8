"""How many pages and slots the cache gets."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from ..backends.step import KvPages, RecurrentState
from ..kv.memory import free_bytes
from ..kv.paged import LARGEST_ALLOCATION, token_bytes

# Of the free memory, as a rule and at most. An integrated GPU's is also the host's.
_CPU_SHARES, _GPU_SHARES = (0.25, 0.6), (0.5, 0.7)
# The pager keeps a list as long as the cache.
_MOST_TOKENS = 1 << 20
_MOST_SLOTS, _MOST_SNAPSHOTS, _SLOT_SHARE = 32, 64, 0.2


def _own_bytes(device: torch.device) -> int:
    """Ranks on one CPU all see the same free memory."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if device.type == "cpu" else 1
    return free_bytes(device) // ranks


def affordable_pages(bytes_for_token: dict[torch.device, int], config: Any, wanted: int) -> int:
    """More than the usual share of memory is taken only as far as `wanted` tokens need it."""
    tokens, page = _MOST_TOKENS, config.page_size
    for device, size in bytes_for_token.items():
        shares, free = _CPU_SHARES if device.type == "cpu" else _GPU_SHARES, _own_bytes(device)
        usual, most = (int(free * (config.max_memory_percent or each)) for each in shares)
        budget = min(max(usual, -(-wanted // page) * page * size), most)
        if budget < size * page:
            raise MemoryError(
                f"A page of {page} tokens takes {size * page:,} bytes on {device}, and the cache "
                f"may use {budget:,}. In ContinuousBatchingConfig, raise max_memory_percent or "
                "lower page_size."
            )
        tokens = min(tokens, budget // size)
    return max(tokens // page, 1)


def slot_counts(samples: Sequence[KvPages | RecurrentState], config: Any) -> tuple[int, int]:
    """For sequences, and for snapshots. Each takes tens of megabytes, whatever its length."""
    sizes: Counter[torch.device] = Counter()
    for part in (p for each in samples if isinstance(each, RecurrentState) for p in each.parts):
        if part is not None:
            sizes[part.device] += part.nbytes
    fitting = (int(_own_bytes(device) * _SLOT_SHARE / size) for device, size in sizes.items())
    total = min([_MOST_SLOTS + _MOST_SNAPSHOTS, *fitting])
    slots = config.max_requests_per_batch or max(min(_MOST_SLOTS, total // 2), 1)
    return slots, min(max(total - slots, 0), _MOST_SNAPSHOTS) if config.allow_block_sharing else 0


def page_count(layers: Sequence[KvPages | RecurrentState], config: Any, wanted: int) -> int:
    samples = [each for each in layers if isinstance(each, KvPages)]
    largest = max((size for sample in samples for size in token_bytes(sample)), default=1)
    most = LARGEST_ALLOCATION // (largest * config.page_size)
    asked = config.num_blocks if config.num_sectors is None else config.num_sectors
    if asked is None:
        sizes: Counter[torch.device] = Counter()
        for sample in samples:
            sizes[sample.keys.device] += sum(token_bytes(sample))
        asked = max(min(affordable_pages(sizes, config, wanted), most), 1)
    if not 0 < asked <= most:
        raise ValueError(
            f"num_blocks is {asked}, and must be from 1 to {most:,} at a page_size of "
            f"{config.page_size}: a layer's keys are one allocation, of at most 4 GB."
        )
    return asked

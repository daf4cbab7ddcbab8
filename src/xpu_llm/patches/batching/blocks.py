"""Transformers' block manager, over our pages instead of its own tensor."""

from typing import Any

from ...internals import batching as stock
from ...kv.paged import PagePool


class PagedCache(stock.Blocks):
    """A block is one page of every layer, so sliding layers keep all their keys too."""

    max_single_request_tokens: int

    def __init__(self, pages: PagePool, config: Any, positions: int | None) -> None:
        super().__init__(continuous_batching_config=config, **stock.without_storage())
        self.pages = pages
        (self._allocator,) = self.cache_allocators.values()
        self._capacity = self.max_single_request_tokens
        self.max_single_request_tokens = min(self._capacity, positions or self._capacity)
        self.shareable_length = self._capacity
        """Past it, the keys of a prefix depend on the length of what follows."""
        self._outdated: set[str] = set()
        # The kernels read pages in place, so no budget for gathered keys limits a batch.
        self.read_cache_limit = 0

    def pages_of(self, request_id: str) -> list[int]:
        return self._pages(self._allocator.block_table[request_id])

    def _pages(self, blocks: list[int]) -> list[int]:
        return [block - self.pool.num_reserved_sectors for block in blocks]

    def can_hold_request(self, num_tokens: int) -> bool:
        return num_tokens <= self.max_single_request_tokens

    @property
    def remedy_for_length(self) -> str:
        if self.max_single_request_tokens < self._capacity:
            return "The model has no more positions than that. Shorten the request."
        return "Shorten the request, or raise num_blocks in ContinuousBatchingConfig."

    def search_prefix_match(self, request_id: str, prompt_ids: list[int]) -> int:
        is_shareable = len(prompt_ids) <= self.shareable_length
        return super().search_prefix_match(request_id, prompt_ids) if is_shareable else 0

    def count_new_complete_blocks(self, state: Any, request_len: int) -> dict[str, int]:
        length = max(len(state.initial_tokens), state.current_len() + request_len)
        if length > self.shareable_length or state.request_id in self._outdated:
            return {}
        return super().count_new_complete_blocks(state, request_len)

    def forget_prefixes(self) -> None:
        """For a model that may have changed. Requests under way keep their keys to themselves."""
        self.evict_cached_blocks()
        self._allocator.ledger.hash_to_block.clear()
        self._allocator.ledger.block_to_hash.clear()
        self._outdated = set(self._allocator.block_table)

    def prepare_fork_request(self, src_state: Any, dst_req_ids: list[str], *args: Any) -> list[str]:
        forked = super().prepare_fork_request(src_state, dst_req_ids, *args)
        if src_state.request_id in self._outdated:
            self._outdated.update(forked)
        return forked

    def extend_read_and_write_indices(self, *args: Any) -> None:
        """The kernels need no index for each token: they follow the block table."""

    def perform_cache_copy(self, copy_src_and_dst: dict[str, tuple[list[int], list[int]]]) -> None:
        for sources, targets in copy_src_and_dst.values():
            if sources:
                self.pages.copy(self._pages(sources), self._pages(targets))

    def release_memory(self) -> int:
        return self.pages.move_to_host()

    def restore_memory(self) -> bool:
        """Called after every pause, whose usual purpose is to change the weights."""
        self.pages.move_back()
        self.forget_prefixes()
        return True

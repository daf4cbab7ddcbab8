"""The index of sparse attention: each token's key, with its cosines and sines as the value.

A token that the mask hides has zeros. Once a group of shown tokens is finished, its pooled key may
replace that of its last token, whose angles become infinite. Any crop into the group removes that
token, so the index can be paged, reordered and cropped like any keys and values.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.step import KvPages
from ..backends.torch_norm import normalize
from .layer import NormalLayer
from .specs import IndexSpec


def group_keys(
    index: KvPages, spec: IndexSpec, counts: Tensor, pages: Tensor | None = None, first: int = 0
) -> Tensor:
    """[sequence, group, dim], with anything for unfinished groups. It pools those that need it.

    `counts` is how many tokens are shown up to each. The sequences have the rows from the `first`
    on, or there is one, which has these `pages`.
    """
    keys, angles = (each.view(-1, each.shape[3]) for each in (index.keys, index.values))
    size, slots, (sequences, length) = spec.group_size, index.keys.shape[2], counts.shape
    # With an offset for each sequence, one search serves them all.
    offsets = torch.arange(sequences, device=counts.device)[:, None] * (length + size)
    line = (counts + offsets).flatten()

    def rows_at(wanted: Tensor) -> Tensor:
        found = torch.searchsorted(line, wanted).clamp_(max=len(line) - 1)
        if pages is None:
            return (first + found // length) * slots + found % length
        return pages.to(found)[found // slots] * slots + found % slots

    ends = torch.arange(size, length + size, size, device=counts.device) + offsets
    last = rows_at(ends)
    raw = ends[(ends <= counts[:, -1:] + offsets) & ~angles[:, 0][last].isinf()]
    if len(raw):
        rows = rows_at(raw[:, None] + torch.arange(1 - size, 1, device=raw.device))
        pooled = normalize(spec.norm, F.embedding(rows, keys).float().mean(1))
        cos, sin = angles[rows[:, 0]].float().chunk(2, 1)
        a, b, rest = pooled.tensor_split([cos.shape[1], 2 * cos.shape[1]], 1)
        keys[rows[:, -1]] = torch.cat([a * cos - b * sin, a * sin + b * cos, rest], 1).to(keys)
        angles.index_fill_(0, rows[:, -1], torch.inf)
    # Five times as fast as indexing.
    return F.embedding(last, keys)


class IndexLayer(NormalLayer):
    """It holds floats in every cache, since rounding would change which keys are chosen."""

    def __init__(self, spec: IndexSpec) -> None:
        super().__init__()
        self.spec = spec

    def take_on(self, spec: IndexSpec) -> bool:
        """False if it is the index of another kind of model."""
        if spec == self.spec:
            self.spec = spec
        return spec is self.spec

    def _counts(self) -> Tensor:
        return self._states(0, self.length)[1][:, 0].ne(0).any(2).cumsum(1)

    def group_keys(self) -> Tensor:
        counts = self._counts()
        assert self.pages is not None
        return group_keys(self.pages, self.spec, counts)

    def unfinished_group(self) -> Tensor | None:
        """As Transformers has it: each token's key, cosines twice and sines twice, or zeros."""
        if not self.length:
            return None
        counts, size = self._counts(), self.spec.group_size
        wanted = counts[:, -1:] // size * size + 1 + torch.arange(size, device=counts.device)
        tokens = torch.searchsorted(counts, wanted).clamp(max=self.length - 1)[..., None]
        keys, angles = (
            each[:, 0].take_along_dim(tokens, 1) for each in self._states(0, self.length)
        )
        cos, sin = angles.chunk(2, 2)
        return torch.cat([keys, cos, cos, sin, sin], 2).where(
            (wanted <= counts[:, -1:])[..., None], 0
        )

    def update_groups(
        self, pooled: Tensor, counts: Tensor, tokens: int, *, tail: Tensor, groups: Tensor, **_: Any
    ) -> Tensor:
        """From the eager path, which gives the new tokens in their groups. Returns all groups."""
        if counts.ndim == 1:
            # Several sequences in one row, which no later call can continue.
            blank = (pooled.new_zeros(1, 1, tokens, dim) for dim in self.spec.heads.cache_shape[1:])
            self.update(*blank)
            return pooled
        size, before, own = self.spec.group_size, counts[:, -tokens - 1 : -1], counts[:, -tokens:]
        slots = (own - 1 - before[:, :1] // size * size).clamp(min=0)[..., None]
        is_shown = (own > before)[..., None]
        rows = (
            torch.cat([groups.flatten(1, 2), tail], 1).take_along_dim(slots, 1).where(is_shown, 0)
        )
        keys, twice = rows.detach().tensor_split([pooled.shape[2]], 2)
        angles = torch.cat(twice.chunk(4, 2)[::2], 2)
        is_last = is_shown & (own % size == 0)[..., None]
        keys = pooled.detach().take_along_dim(slots // size, 1).where(is_last, keys)
        with torch.no_grad():
            self.update(keys[:, None], angles.masked_fill(is_last, torch.inf)[:, None])
            return self.group_keys()

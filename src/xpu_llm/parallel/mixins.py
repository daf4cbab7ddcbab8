"""What keeps the ranks in step, so that each one's model behaves like the whole."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import StoppingCriteriaList

from ..backends.base import check_ids
from ..compiler.exchanges import is_rehearsal
from ..mixins import Mixin
from ..patches.arguments import by_name, cache_of, setting, tokens_of
from .ranks import Ranks


class SplitEmbedding(Mixin, nn.Module):
    ranks: Ranks
    own_ids: range
    whole_rows: int

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        (ids,) = *args, *kwargs.values()
        if is_rehearsal():
            return super().forward(ids)
        # Otherwise no rank would own the id, and its row would be zeros.
        check_ids(ids, self.whole_rows)
        is_own = (ids >= self.own_ids.start) & (ids < self.own_ids.stop)
        rows = super().forward((ids - self.own_ids.start) * is_own)
        return self.ranks.sum_over_all(rows.where(is_own[..., None].to(rows.device), 0))


class SplitDecoder(Mixin, nn.Module):
    """It lies beneath the fused decoder, which calls it for all but a whole plan."""

    ranks: Ranks
    config: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        ranks, call = self.ranks, by_name(type(self), args, kwargs) or {}
        if (tokens := tokens_of(call)) is None:
            return super().forward(*args, **kwargs)
        for name in ["output_attentions", *["output_hidden_states"] * (ranks.sizes.pipeline > 1)]:
            if setting(call, self.config, name):
                raise ValueError(f"With {ranks.sizes}, no rank has all of {name}. Use one process.")
        ranks.agree(tokens, cache_of(call), call.get("attention_mask"), call.get("position_ids"), 0)
        output = super().forward(*args, **kwargs)
        ranks.take_last_stages(output[0])
        return output


class _SharedCriteria(StoppingCriteriaList):
    """A sequence ends on all ranks when it does on one, as it may under a time limit."""

    ranks: Ranks

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        done = super().__call__(input_ids, scores, **kwargs)
        return done.new_tensor(list(map(any, self.ranks.compare(done.tolist()))))


def _refuse(what: str) -> NoReturn:
    raise ValueError(
        f"This process holds only its share of the model, so it cannot {what}. Do that with the "
        "model loaded on one process."
    )


class SplitModel(Mixin, nn.Module):
    ranks: Ranks

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        self.take_first_ranks_seed()
        return super().generate(*args, **kwargs)  # type: ignore[misc]

    def take_first_ranks_seed(self) -> None:
        """All ranks have the same logits, so they then sample the same tokens."""
        # Our sampler's seeds come from the CPU's generator, and Transformers' from the device's.
        for generator in [torch, torch.xpu] if self.ranks.device.type == "xpu" else [torch]:
            state = self.ranks.everyones(generator.get_rng_state().numpy())[0]
            generator.set_rng_state(torch.from_numpy(state))

    def _get_stopping_criteria(self, *args: Any, **kwargs: Any) -> Any:
        criteria = _SharedCriteria(super()._get_stopping_criteria(*args, **kwargs))  # type: ignore[misc]
        criteria.ranks = self.ranks
        return criteria

    def save_pretrained(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("save it")

    save_low_bit = save_pretrained

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("resize the vocabulary")

    def load_adapter(self, *args: Any, **kwargs: Any) -> Any:
        if self.ranks.sizes.tensor > 1:
            _refuse("take an adapter. Merge it into the float model")
        return super().load_adapter(*args, **kwargs)  # type: ignore[misc]

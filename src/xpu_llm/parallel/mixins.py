"""What keeps the ranks in step, so that each one's model behaves like the whole."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import StoppingCriteriaList

from ..backends.base import check_ids
from ..mixins import ForwardMixin, Mixin
from ..patches.arguments import by_name, cache_of, setting, tokens_of
from ..patches.exchanges import is_rehearsal
from .ranks import Ranks

_FACTS = (
    "the number of sequences",
    "the number of tokens",
    "the length of the cache",
    "the tokens",
    "the attention_mask",
    "the position_ids",
    "whether it runs fused, which a hook on some of them would prevent",
)
# Its multiples wrap around, so that a checksum depends on the order too.
_STIRRER = 0x9E3779B97F4A7C1


class SplitEmbedding(ForwardMixin, nn.Module):
    ranks: Ranks
    own_ids: range
    whole_rows: int

    def around_forward(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        (ids,) = *args, *kwargs.values()
        if is_rehearsal():
            return stock(self, ids)
        # Otherwise no rank would own the id, and its row would be zeros.
        check_ids(ids, self.whole_rows)
        is_own = (ids >= self.own_ids.start) & (ids < self.own_ids.stop)
        rows = stock(self, (ids - self.own_ids.start) * is_own)
        return self.ranks.sum_over_all(rows.where(is_own[..., None].to(rows.device), 0))


def _checksum(values: Any) -> int:
    if not isinstance(values, Tensor):
        return 0
    values = values.detach().cpu()
    # Embeddings may differ in their last bits, where machines have computed them.
    flat = values.isfinite().flatten() if values.is_floating_point() else values.flatten()
    weights = torch.arange(1, len(flat) + 1) * _STIRRER
    return int(((flat.long() + 1) * (weights ^ weights >> 29)).sum())


def _in_step(decoder: Any, call: dict[str, Any], is_fused: bool, run: Callable[[], Any]) -> Any:
    """Ranks that made different calls would add up unrelated numbers, without any error."""
    ranks, tokens = decoder.ranks, tokens_of(call)
    if is_rehearsal() or tokens is None:
        return run()
    partial = ["output_attentions", *["output_hidden_states"] * (ranks.sizes.pipeline > 1)]
    for name in partial:
        if setting(call, decoder.config, name):
            raise ValueError(f"With {ranks.sizes}, no rank has all of {name}. Use one process.")
    cache = cache_of(call)
    past = 0 if cache is None else int(cache.get_seq_length())
    sums = map(_checksum, (tokens, call.get("attention_mask"), call.get("position_ids")))
    found = ranks.compare([*tokens.shape[:2], past, *sums, is_fused])
    for fact, values in zip(_FACTS, found, strict=True):
        if len(set(values)) > 1:
            raise RuntimeError(
                f"The ranks' calls differ in {fact}. Every rank must make the same calls, and "
                "seed any sampling of its own alike."
            )
    output = run()
    ranks.take_last_stages(output[0])
    return output


class InStepOnModuleTier(ForwardMixin, nn.Module):
    """It lies beneath the fused decoder, which calls it for all but a whole plan."""

    ranks: Ranks

    def around_forward(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = by_name(type(self), args, kwargs) or {}
        return _in_step(self, call, False, lambda: stock(self, *args, **kwargs))


class InStepWhenFused(Mixin):
    def run_whole(self, whole: Any, call: dict[str, Any], *args: Any) -> Any:
        run = super().run_whole  # type: ignore[misc]
        return _in_step(self, call, True, lambda: run(whole, call, *args))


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

    @classmethod
    def specialize(cls, base: Any) -> dict[str, Any]:
        if not hasattr(base, "generate"):
            return {}

        @wraps(base.generate)
        def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
            self.take_first_ranks_seed()
            return base.generate(self, *args, **kwargs)

        return {"generate": generate}

    def take_first_ranks_seed(self) -> None:
        """All ranks have the same logits, so they then sample the same tokens."""
        generator = torch.xpu if self.ranks.device.type == "xpu" else torch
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

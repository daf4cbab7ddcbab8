"""What keeps the ranks in step, so that each one's model behaves like the whole."""

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import StoppingCriteriaList
from transformers.masking_utils import create_recurrent_attention_mask

from ..backends.base import check_ids
from ..compiler.exchanges import CountingLayer, Exchange, SplitGroups, is_rehearsal
from ..families.reading import first_of
from ..mixins import Mixin, extend
from ..patches.arguments import RECORDED_OUTPUTS, by_name, cache_of, setting, tokens_of
from .ranks import Ranks


def add(module: nn.Module, mixin: type[Mixin], **attributes: Any) -> None:
    extend(module, mixin)
    vars(module).update(attributes)


class SplitEmbedding(Mixin, nn.Module):
    ranks: Ranks
    own_ids: range
    whole_rows: int
    kept_columns = slice(None)
    """Those of a stage's layers, in a table that has some for each layer."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        (ids,) = *args, *kwargs.values()
        if is_rehearsal():
            return super().forward(ids)[..., self.kept_columns]
        # Otherwise no rank would own the id, and its row would be zeros.
        check_ids(ids, self.whole_rows)
        is_own = (ids >= self.own_ids.start) & (ids < self.own_ids.stop)
        rows = super().forward((ids - self.own_ids.start) * is_own)
        rows = self.ranks.sum_over_all(rows.where(is_own[..., None].to(rows.device), 0))
        return rows[..., self.kept_columns]


class Summed(Mixin, nn.Module):
    """Its output is a term of a sum over ranks."""

    sum_terms: Exchange

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = super().forward(*args, **kwargs)
        if isinstance(output, Tensor):
            return self.sum_terms(output)
        return self.sum_terms(output[0]), *output[1:]


class SplitNorm(Mixin, nn.Module):
    """An RMS norm. Its own forward divides by each piece's size, and this corrects that."""

    split: SplitGroups

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x, gate, *_ = *args, *kwargs.values(), None
        eps = first_of(self, "variance_epsilon", "eps")
        if gate is not None and not getattr(self, "norm_before_gate", False):
            x = x.float() * F.silu(gate.float())
        own = self.split.in_pieces(x.float()).square().mean(-1, keepdim=True)
        y = super().forward(*args, **kwargs)
        correction = ((own + eps) / (self.split.mean(own) + eps)).sqrt()
        return (self.split.in_pieces(y) * correction).flatten(-2).to(y.dtype)


class EagerCountingLayer(CountingLayer):
    index: int

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = by_name(type(self), args, kwargs) or {}
        if (cache := cache_of(call)) is not None:
            states = call["hidden_states"]
            zeros = states.new_zeros(len(states), 1, states.shape[1], self.heads.dim)
            cache.update(zeros, zeros, self.index)
        return super().forward(*args, **kwargs)


class SplitLayerInputs(Mixin, nn.Module):
    """A decoder that gives each layer an input of its own, as Gemma's does."""

    own_layers: range

    def get_per_layer_inputs(self, input_ids: Tensor | None, *args: Any, **kwargs: Any) -> Any:
        if input_ids is None:
            raise ValueError(
                "This process holds only some of the embedding, so it cannot find the ids behind "
                "inputs_embeds. Pass input_ids, or per_layer_inputs as well."
            )
        return super().get_per_layer_inputs(input_ids, *args, **kwargs)  # type: ignore[misc]

    def project_per_layer_inputs(self, inputs_embeds: Tensor, per_layer_inputs: Any = None) -> Any:
        own = self.own_layers
        if per_layer_inputs is not None and per_layer_inputs.shape[-2] > len(own):
            per_layer_inputs = per_layer_inputs[..., own.start : own.stop, :]
        return super().project_per_layer_inputs(inputs_embeds, per_layer_inputs)  # type: ignore[misc]


class SplitDecoder(Mixin, nn.Module):
    """It lies beneath the fused decoder, which calls it for all but a whole plan."""

    ranks: Ranks
    config: Any
    lacks_attention: bool
    """Whether all the layers with keys are on other stages."""
    has_multimodal_rope: bool
    """On any stage."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        ranks, call = self.ranks, by_name(type(self), args, kwargs) or {}
        if (tokens := tokens_of(call)) is None:
            return super().forward(*args, **kwargs)
        for name in RECORDED_OUTPUTS if ranks.sizes.pipeline > 1 else ["output_attentions"]:
            if setting(call, self.config, name):
                raise ValueError(f"With {ranks.sizes}, no rank has all of {name}. Use one process.")
        mask = call.get("attention_mask")
        ranks.agree(tokens, cache_of(call), mask, call.get("position_ids"), 0)
        if self.lacks_attention and not isinstance(mask, dict):
            # The forward would ask the cache for the sizes of a mask that no layer here needs.
            padding = create_recurrent_attention_mask(self.config, tokens, mask)
            masks = dict.fromkeys(self.config.layer_types, padding)
            args, kwargs = (), call | {"attention_mask": masks}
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

    def dequantize(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("dequantize it")

    def load_adapter(self, *args: Any, **kwargs: Any) -> Any:
        if self.ranks.sizes.tensor > 1:
            _refuse("take an adapter. Merge it into the float model")
        return super().load_adapter(*args, **kwargs)  # type: ignore[misc]

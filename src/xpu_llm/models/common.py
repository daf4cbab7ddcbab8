"""What the families share: rope, attention, and the forwards of a decoder and of its head."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, slice_logits_to_keep
from transformers.models.llama.modeling_llama import eager_attention_forward
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import can_return_tuple, merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from .. import internals

Angles = tuple[Tensor, Tensor]
# As Transformers' own models take it.
either_cache_name = deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")


class Config(PreTrainedConfig):
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache"]

    def __post_init__(self, **kwargs: Any) -> None:
        # It names files that we neither run nor save.
        kwargs.pop("auto_map", None)
        super().__post_init__(**kwargs)

    def check(self) -> None:
        """Called by the model, because `from_pretrained` overrides values after `__init__`."""
        raise NotImplementedError

    def require(self, holds: Any, name: str, remedy: str) -> None:
        if not holds:
            raise ValueError(
                f"This {self.model_type} config has {name}={getattr(self, name)!r:.80}, which "
                f"xpu_llm cannot run. {remedy}"
            )

    def require_counts(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            self.require(type(value) is int and value > 0, name, "Set it to a positive integer.")


class Rotary(nn.Module):
    """Half-split rope over the first `width` channels of a head."""

    inv_freq: Tensor
    rope_type = "default"
    attention_scaling = 1.0

    def __init__(self, width: int, base: float) -> None:
        super().__init__()
        self.width, self.base = width, base
        for name, frequencies in self.tables().items():
            self.register_buffer(name, frequencies, persistent=False)

    def tables(self) -> dict[str, Tensor]:
        """The buffers. Loading builds them without memory, and then asks again."""
        exponents = torch.arange(0, self.width, 2, dtype=torch.float32) / self.width
        return {"inv_freq": 1 / self.base**exponents}

    @staticmethod
    def angles(x: Tensor, position_ids: Tensor, inv_freq: Tensor, scale: Any = 1.0) -> Angles:
        angles = position_ids[..., None].float() * inv_freq.to(position_ids.device, torch.float32)
        angles = torch.cat([angles, angles], -1)
        return (angles.cos() * scale).to(x.dtype), (angles.sin() * scale).to(x.dtype)


class Attention(nn.Module):
    def __init__(
        self, config: Any, layer_idx: int, kv_heads: int, head_dim: int, dropout: float
    ) -> None:
        super().__init__()
        self.config, self.layer_idx = config, layer_idx
        self.num_heads, self.num_key_value_heads = config.num_attention_heads, kv_heads
        self.num_key_value_groups = self.num_heads // kv_heads
        self.head_dim, self.scaling = head_dim, head_dim**-0.5
        self.attention_dropout = dropout
        self.is_causal = True

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """The output as [batch, tokens, heads * dim], and the weights if they were computed."""
        name = internals.attention_name(self.config)
        attention = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager_attention_forward)
        dropout = self.attention_dropout if self.training else 0.0
        output, weights = attention(
            self, query, key, value, mask, scaling=self.scaling, dropout=dropout, **kwargs
        )
        return output.flatten(2), weights


class Model(PreTrainedModel):
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _supports_attention_backend = True
    _skip_keys_device_placement: ClassVar[list[str]] = ["cache"]

    def __init__(self, config: Config) -> None:
        config.check()
        super().__init__(config)

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Rotary):
            for name, frequencies in module.tables().items():
                module.get_buffer(name).copy_(frequencies)


def _positions(embeds: Tensor, mask: Tensor | None, cache: Cache | None) -> Tensor:
    """Padding takes no position, so a row's result does not depend on the rest of its batch."""
    count, past = embeds.shape[1], 0 if cache is None else cache.get_seq_length()
    if mask is None or mask.ndim != 2:
        return torch.arange(count, device=embeds.device)[None] + past
    if mask.shape[1] < past + count:
        raise ValueError(
            f"attention_mask covers {mask.shape[1]} tokens, but there are {int(past)} in the cache "
            f"and {count} new ones. Pass a mask over both."
        )
    return (mask.to(embeds.device, torch.bool).cumsum(1) - 1).clamp(min=0)[:, past : past + count]


class Decoder(Model):
    gradient_checkpointing = False

    def stack(self) -> tuple[nn.ModuleList, nn.Module]:
        """The layers and the final norm."""
        raise NotImplementedError

    def begin(
        self, embeds: Tensor, position_ids: Tensor, cache: Cache | None
    ) -> tuple[Tensor, dict[str, Any]]:
        """The first layer's input, and what attention needs to know about positions."""
        raise NotImplementedError

    @either_cache_name
    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("You must specify exactly one of input_ids or inputs_embeds")
        embeds = self.get_input_embeddings()(input_ids) if inputs_embeds is None else inputs_embeds
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        if position_ids is None:
            position_ids = _positions(embeds, attention_mask, cache)
        mask = create_causal_mask(
            config=self.config,
            inputs_embeds=embeds,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
        )
        hidden, positional = self.begin(embeds, position_ids, cache)
        layers, norm = self.stack()
        for layer in layers:
            # Gradient checkpointing withholds the cache by this name.
            hidden = layer(hidden, attention_mask=mask, cache=cache, **positional, **kwargs)
        return BaseModelOutputWithPast(norm(hidden), cache)


class CausalLM(Model, GenerationMixin):
    def __init__(self, config: Config, decoder: type[Decoder]) -> None:
        super().__init__(config)
        self.add_module(self.base_model_prefix, decoder(config))
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        # Transformers would guess it from the class's name.
        self.loss_type = "ForCausalLM"
        self.post_init()

    def finish_logits(self, logits: Tensor) -> Tensor:
        """All that follows `lm_head`."""
        return logits

    @either_cache_name
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        output = self.base_model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            return_dict=True,
            cache=cache,
            **kwargs,
        )
        kept = slice_logits_to_keep(output.last_hidden_state, logits_to_keep)
        logits = self.finish_logits(self.lm_head(kept))
        loss = None
        if labels is not None:
            loss = self.loss_function(
                logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs
            )
        return CausalLMOutputWithPast(
            loss, logits, output.cache, output.hidden_states, output.attentions
        )

"""Phi-3-small. Classes and modules have the names that its checkpoints use."""

import math
from itertools import groupby
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

from .common import Angles, Attention, CausalLM, Config, Decoder, Rotary, either_cache_name

# Our attention function looks for it in the module of the attention class.
from .common import eager_attention_forward as eager_attention_forward

# The special tokens that training never used, for configs that do not list them.
_DUMMY_TOKENS = (100256, 100258, 100259, 100260, 100264, 100265, *range(100267, 100352))
# Each head has its own mask, which for all of a long prompt's queries would take gigabytes.
_MASK_ELEMENTS = 1 << 26


class Phi3SmallConfig(Config):
    model_type = "phi3small"

    vocab_size: int = 100352
    hidden_size: int = 4096
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    layer_norm_epsilon: float = 1e-5
    hidden_act: str = "gegelu"
    gegelu_limit: float | None = 20.0
    ff_intermediate_size: int = 14336
    ff_dim_multiplier: int | None = None
    max_position_embeddings: int = 8192
    rope_embedding_base: float = 1000000
    rope_position_scale: float = 1.0
    rope_scaling: dict[str, Any] | None = None
    dense_attention_every_n_layers: int | None = 2
    blocksparse_block_size: int = 64
    blocksparse_num_local_blocks: int = 16
    blocksparse_vert_stride: int = 8
    blocksparse_homo_head_pattern: bool = False
    mup_use_scaling: bool = True
    mup_attn_multiplier: float = 1.0
    mup_embedding_multiplier: float | None = 10.0
    mup_width_multiplier: float | None = 8.0
    dummy_token_indices: list[int] | None = None
    embedding_dropout_prob: float = 0.1
    attention_dropout_prob: float = 0.0
    ffn_dropout_prob: float = 0.1
    initializer_range: float = 0.02
    tie_word_embeddings: bool = True
    use_cache: bool = True
    bos_token_id: int | None = 100257
    eos_token_id: int | list[int] | None = 100257
    pad_token_id: int | None = None
    tokenizer_class: str | None = "Phi3SmallTokenizer"

    def check(self) -> None:
        self.require(self.hidden_act == "gegelu", "hidden_act", 'This family uses "gegelu".')
        self.require(
            self.ff_dim_multiplier is None,
            "ff_dim_multiplier",
            "Set it to null, and ff_intermediate_size to the number of columns of down_proj.",
        )
        self.require_counts(
            "vocab_size", "hidden_size", "num_hidden_layers", "ff_intermediate_size"
        )
        self.require_counts("num_attention_heads", "num_key_value_heads", "blocksparse_block_size")
        self.require_counts("blocksparse_num_local_blocks", "blocksparse_vert_stride")
        heads = self.num_attention_heads
        self.require(
            self.hidden_size % (2 * heads) == 0 and heads % self.num_key_value_heads == 0,
            "num_attention_heads",
            "It must be a multiple of num_key_value_heads, and split hidden_size into even widths.",
        )
        self.require(
            all(0 <= index < self.vocab_size for index in self.dummy_token_indices or ()),
            "dummy_token_indices",
            f"List only ids below vocab_size={self.vocab_size}.",
        )
        if (rope := self.rope_scaling) is not None:
            pairs = self.hidden_size // heads // 2
            self.require(
                rope.get("type", rope.get("rope_type", "longrope")) in ("longrope", "su")
                and rope.get("original_max_position_embeddings", 0) > 1
                and all(len(rope.get(key, ())) == pairs for key in ("short_factor", "long_factor")),
                "rope_scaling",
                'Set it to null, or give the type "longrope", original_max_position_embeddings, '
                f"and {pairs} numbers each as short_factor and long_factor.",
            )


class Phi3SmallRotaryEmbedding(Rotary):
    def __init__(self, config: Phi3SmallConfig) -> None:
        self.position_scale = config.rope_position_scale
        super().__init__(
            config.hidden_size // config.num_attention_heads, config.rope_embedding_base
        )
        self.rope_type = "default" if self.position_scale == 1 else "linear"

    def tables(self) -> dict[str, Tensor]:
        return {"inv_freq": super().tables()["inv_freq"] * self.position_scale}

    def forward(self, x: Tensor, position_ids: Tensor) -> Angles:
        return self.angles(x, position_ids, self.inv_freq)


class Phi3SmallLongRope(Rotary):
    """`inv_freq` and `attention_scaling` hold until a row passes `short_length` tokens."""

    rope_type = "longrope"
    long_inv_freq: Tensor

    def __init__(self, config: Phi3SmallConfig) -> None:
        rope = config.rope_scaling or {}
        self.factors = {"inv_freq": rope["short_factor"], "long_inv_freq": rope["long_factor"]}
        super().__init__(
            config.hidden_size // config.num_attention_heads, config.rope_embedding_base
        )
        self.short_length = rope["original_max_position_embeddings"]
        stretch = max(1, config.max_position_embeddings / self.short_length)
        usual = math.sqrt(1 + math.log(stretch, self.short_length))
        short, long = rope.get("short_mscale", 0), rope.get("long_mscale", 0)
        self.attention_scaling = float(short) if short > 0 else 1.0
        self.long_attention_scaling = float(long) if long > 0 else usual

    def tables(self) -> dict[str, Tensor]:
        plain = super().tables()["inv_freq"]
        return {name: plain / plain.new_tensor(each) for name, each in self.factors.items()}

    def forward(self, x: Tensor, position_ids: Tensor) -> Angles:
        is_long = (position_ids.amax(1) >= self.short_length)[:, None, None]
        long, short = (each.to(is_long.device) for each in (self.long_inv_freq, self.inv_freq))
        scale = torch.where(is_long, self.long_attention_scaling, self.attention_scaling)
        return self.angles(x, position_ids, torch.where(is_long, long, short), scale)


class Phi3SmallSelfAttention(Attention):
    first_head = 0
    """Under tensor parallelism, which of the whole layer's heads comes first here."""

    def __init__(self, config: Phi3SmallConfig, layer_idx: int) -> None:
        hidden, heads = config.hidden_size, config.num_attention_heads
        kv_heads, dim = config.num_key_value_heads, hidden // heads
        super().__init__(config, layer_idx, kv_heads, dim, config.attention_dropout_prob)
        if config.mup_use_scaling:
            self.scaling = config.mup_attn_multiplier / dim
        self.query_key_value = nn.Linear(hidden, (heads + 2 * kv_heads) * dim)
        self.dense = nn.Linear(hidden, hidden)

        every = config.dense_attention_every_n_layers
        self.is_sparse = not every or (layer_idx + 1) % every != 0
        if self.is_sparse:
            self.block_size = config.blocksparse_block_size
            self.local_blocks = config.blocksparse_num_local_blocks
            self.vertical_stride = config.blocksparse_vert_stride
            is_alike = config.blocksparse_homo_head_pattern
            self.head_step = 0 if is_alike else max(1, self.vertical_stride // heads)

    def _sparse_mask(self, mask: Tensor) -> Tensor:
        """Narrow a causal mask, boolean or additive, to each head's blocks."""
        lowest = None if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
        visible = mask if lowest is None else mask > lowest
        # Counting the keys that a query sees skips padding. The last of them is its own.
        blocks = (visible.cumsum(-1, dtype=torch.int32) - 1) // self.block_size
        is_local = blocks[..., -1:] - blocks < self.local_blocks
        heads = torch.arange(self.num_heads if self.head_step else 1, device=mask.device)
        phases = (-1 - (self.first_head + heads) * self.head_step) % self.vertical_stride
        kept = is_local | (blocks % self.vertical_stride == phases.int()[:, None, None])
        return kept & mask if lowest is None else torch.where(kept, mask, lowest)

    def _attend_sparsely(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        batch, heads, count, _ = query.shape
        slots = torch.arange(key.shape[2], device=query.device)
        # Without a mask, a lone query comes last, and several start at the first key.
        own_slots = slots[-1:] if count == 1 else slots[:count]
        step = max(1, _MASK_ELEMENTS // (batch * heads * len(slots)))
        parts = []
        for start in range(0, count, step):
            rows = slice(start, start + step)
            causal = (
                (slots <= own_slots[rows, None])[None, None] if mask is None else mask[:, :, rows]
            )
            sparse = self._sparse_mask(causal)
            parts.append(self.attend(query[:, :, rows], key, value, sparse, **kwargs))
        outputs, weights = zip(*parts, strict=True)
        return torch.cat(outputs, 1), None if weights[0] is None else torch.cat(weights, 2)

    @either_cache_name
    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Angles,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        # The rows come by KV head: its queries, its key, its value.
        shape = self.num_key_value_heads, -1, self.head_dim
        groups = self.query_key_value(hidden_states).unflatten(-1, shape).movedim(1, 3)
        query, key, value = groups[:, :, :-2].flatten(1, 2), groups[:, :, -2], groups[:, :, -1]
        query, key = apply_rotary_pos_emb(query, key, *position_embeddings)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx)
        hides_keys = self.is_sparse and key.shape[2] > self.block_size * self.local_blocks
        attend = self._attend_sparsely if hides_keys else self.attend
        output, weights = attend(query, key, value, attention_mask, **kwargs)
        return self.dense(output), weights


class Phi3SmallMLP(nn.Module):
    def __init__(self, config: Phi3SmallConfig) -> None:
        super().__init__()
        self.up_proj = nn.Linear(config.hidden_size, 2 * config.ff_intermediate_size)
        self.down_proj = nn.Linear(config.ff_intermediate_size, config.hidden_size)
        self.gegelu_limit = config.gegelu_limit
        self.dropout_prob = config.ffn_dropout_prob

    def forward(self, hidden_states: Tensor) -> Tensor:
        both = self.up_proj(hidden_states)
        gate, up = both[..., ::2], both[..., 1::2]
        if (limit := self.gegelu_limit) is not None:
            # An overflow stays infinite, as in the original, where loss scaling has to see it.
            gate = torch.where(gate.isinf(), gate, gate.clamp(max=limit))
            up = torch.where(up.isinf(), up, up.clamp(-limit, limit))
        output = self.down_proj(gate * (1.702 * gate).sigmoid() * (up + 1))
        return nn.functional.dropout(output, self.dropout_prob, self.training)


class Phi3SmallDecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: Phi3SmallConfig, layer_idx: int) -> None:
        super().__init__()
        self.input_layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon)
        self.self_attn = Phi3SmallSelfAttention(config, layer_idx)
        self.post_attention_layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon)
        self.mlp = Phi3SmallMLP(config)

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        attended, _ = self.self_attn(self.input_layernorm(hidden_states), **kwargs)
        hidden_states = hidden_states + attended
        return hidden_states + self.mlp(self.post_attention_layernorm(hidden_states))


class _Family:
    config_class = Phi3SmallConfig
    base_model_prefix = "model"
    _no_split_modules: ClassVar = ["Phi3SmallDecoderLayer"]
    _can_record_outputs: ClassVar = {
        "hidden_states": Phi3SmallDecoderLayer,
        "attentions": Phi3SmallSelfAttention,
    }


class Phi3SmallModel(_Family, Decoder):
    def __init__(self, config: Phi3SmallConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.embedding_multiplier = float(max(config.mup_embedding_multiplier or 0, 0) or 1)
        self.layers = nn.ModuleList(
            Phi3SmallDecoderLayer(config, i) for i in range(config.num_hidden_layers)
        )
        self.final_layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon)
        rotary = Phi3SmallRotaryEmbedding if config.rope_scaling is None else Phi3SmallLongRope
        self.rotary_emb = rotary(config)
        self.post_init()

    def stack(self) -> tuple[nn.ModuleList, nn.Module]:
        return self.layers, self.final_layernorm

    def begin(
        self, embeds: Tensor, position_ids: Tensor, cache: Cache | None
    ) -> tuple[Tensor, dict[str, Any]]:
        hidden = nn.functional.dropout(embeds, self.config.embedding_dropout_prob, self.training)
        angles = self.rotary_emb(embeds, position_ids)
        return hidden * self.embedding_multiplier, {"position_embeddings": angles}


class Phi3SmallForCausalLM(_Family, CausalLM):
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: Phi3SmallConfig) -> None:
        super().__init__(config, Phi3SmallModel)
        listed = config.dummy_token_indices
        dummies = sorted({*(_DUMMY_TOKENS if listed is None else listed)})
        # They lie in four runs, so slices cost far less than a mask over the vocabulary.
        runs = ([*run] for _, run in groupby(enumerate(dummies), lambda pair: pair[1] - pair[0]))
        self.dummy_runs = [slice(run[0][1], run[-1][1] + 1) for run in runs]

    def finish_logits(self, logits: Tensor) -> Tensor:
        logits = logits / (self.config.mup_width_multiplier or 1.0)
        for run in self.dummy_runs:
            logits[..., run] = -math.inf
        return logits

"""Qwen-1. Classes and modules have the names that its checkpoints use."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from ..kv.ntk import ntk_factors
from .common import Angles, Attention, CausalLM, Config, Decoder, Rotary, either_cache_name

# Our attention function looks for it in the module of the attention class.
from .common import eager_attention_forward as eager_attention_forward

# <|endoftext|>, then <|im_end|> and <|im_start|>.
_END_OF_TEXT, _ENDS_OF_TURN = 151643, (151645, 151644)


def _dtype_flag(dtype: torch.dtype) -> property:
    """Qwen's configs and examples ask for a dtype as `bf16=True`, and so on."""

    def choose(config: Any, is_wanted: bool) -> None:
        if is_wanted:
            config.dtype = dtype

    return property(lambda config: config.dtype == dtype, choose)


class QWenConfig(Config):
    model_type = "qwen"
    attribute_map: ClassVar[dict[str, str]] = {
        "head_dim": "kv_channels",
        # The first release of Qwen-7B used these.
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_layer": "num_hidden_layers",
        "n_positions": "max_position_embeddings",
        "ffn_hidden_size": "intermediate_size",
    }

    vocab_size: int = 151936
    hidden_size: int = 4096
    # Of the gate and the up projection together.
    intermediate_size: int = 22016
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    kv_channels: int = 128
    no_bias: bool = True
    layer_norm_epsilon: float = 1e-6
    max_position_embeddings: int = 8192
    # The length that the model was trained on.
    seq_length: int = 8192
    rotary_emb_base: float = 10000
    rotary_pct: float = 1.0
    use_dynamic_ntk: bool = True
    use_logn_attn: bool = True
    emb_dropout_prob: float = 0.0
    attn_dropout_prob: float = 0.0
    initializer_range: float = 0.02
    tie_word_embeddings: bool = False
    use_cache: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    tokenizer_class: str | None = "QWenTokenizer"

    bf16 = _dtype_flag(torch.bfloat16)
    fp16 = _dtype_flag(torch.float16)
    fp32 = _dtype_flag(torch.float32)

    @property
    def rotary_width(self) -> int:
        return int(self.kv_channels * self.rotary_pct)

    def check(self) -> None:
        for tower in ("visual", "audio"):
            remedy = "Only the text models are built in: use Qwen2-VL or Qwen2-Audio instead."
            self.require(getattr(self, tower, None) is None, tower, remedy)
        self.require_counts("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
        self.require_counts("num_attention_heads", "kv_channels", "seq_length")
        self.require(self.seq_length > 1, "seq_length", "Set it to the length used in training.")
        self.require(
            self.rotary_width in range(4, self.kv_channels + 1, 2),
            "rotary_pct",
            f"It must select an even number, at least 4, of a head's {self.kv_channels} channels.",
        )
        name = "apply_residual_connection_post_layernorm"
        self.require(not getattr(self, name, False), name, "Use a checkpoint trained without it.")


class QWenRotaryEmbedding(Rotary):
    def __init__(self, config: QWenConfig) -> None:
        super().__init__(config.rotary_width, config.rotary_emb_base)
        self.seq_length = config.seq_length
        self.rope_type = "dynamic_ntk" if config.use_dynamic_ntk else "default"

    def forward(self, x: Tensor, position_ids: Tensor, cache: Cache | None = None) -> Angles:
        """Call it before the cache gets these tokens."""
        inv_freq, factors = self.inv_freq, None
        # Both ways of extending the context are for inference alone.
        if self.rope_type != "default" and not self.training:
            factors = ntk_factors(position_ids, cache, self.seq_length)
        if factors is not None:
            # The same as multiplying the base by factor ** (width / (width - 2)).
            powers = torch.linspace(
                0, -1, len(inv_freq), dtype=torch.float32, device=factors.device
            )
            inv_freq = inv_freq.to(powers) * factors[:, None, None] ** powers
        return self.angles(x, position_ids, inv_freq)


class QWenAttention(Attention):
    def __init__(self, config: QWenConfig, layer_idx: int) -> None:
        heads, dim = config.num_attention_heads, config.kv_channels
        super().__init__(config, layer_idx, heads, dim, config.attn_dropout_prob)
        self.c_attn = nn.Linear(config.hidden_size, 3 * heads * dim)
        self.c_proj = nn.Linear(heads * dim, config.hidden_size, bias=not config.no_bias)

    @either_cache_name
    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Angles,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        query_scale: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        merged = self.c_attn(hidden_states).unflatten(-1, (3, -1, self.head_dim))
        query, key, value = merged.permute(2, 0, 3, 1, 4)
        query, key = apply_rotary_pos_emb(query, key, *position_embeddings)
        if query_scale is not None:
            query = (query * query_scale[:, None, :, None]).to(query.dtype)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx)
        output, weights = self.attend(query, key, value, attention_mask, **kwargs)
        return self.c_proj(output), weights


class QWenMLP(nn.Module):
    def __init__(self, config: QWenConfig) -> None:
        super().__init__()
        hidden, inner, bias = config.hidden_size, config.intermediate_size // 2, not config.no_bias
        self.w1 = nn.Linear(hidden, inner, bias=bias)
        self.w2 = nn.Linear(hidden, inner, bias=bias)
        self.c_proj = nn.Linear(inner, hidden, bias=bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.c_proj(self.w1(hidden_states) * nn.functional.silu(self.w2(hidden_states)))


class QWenBlock(GradientCheckpointingLayer):
    def __init__(self, config: QWenConfig, layer_idx: int) -> None:
        super().__init__()
        self.ln_1 = LlamaRMSNorm(config.hidden_size, config.layer_norm_epsilon)
        self.attn = QWenAttention(config, layer_idx)
        self.ln_2 = LlamaRMSNorm(config.hidden_size, config.layer_norm_epsilon)
        self.mlp = QWenMLP(config)

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        hidden_states = hidden_states + self.attn(self.ln_1(hidden_states), **kwargs)[0]
        return hidden_states + self.mlp(self.ln_2(hidden_states))


class _Family:
    config_class = QWenConfig
    base_model_prefix = "transformer"
    _input_embed_layer = "wte"
    _no_split_modules: ClassVar = ["QWenBlock"]
    _can_record_outputs: ClassVar = {"hidden_states": QWenBlock, "attentions": QWenAttention}
    # Constants that early checkpoints hold.
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"\.attn\.(masked_)?bias$"]


class QWenModel(_Family, Decoder):
    def __init__(self, config: QWenConfig) -> None:
        super().__init__(config)
        self.wte = nn.Embedding(config.vocab_size, config.hidden_size)
        self.h = nn.ModuleList(QWenBlock(config, i) for i in range(config.num_hidden_layers))
        self.ln_f = LlamaRMSNorm(config.hidden_size, config.layer_norm_epsilon)
        self.rotary_emb = QWenRotaryEmbedding(config)
        self.post_init()

    def query_scale(self, position_ids: Tensor) -> Tensor:
        """Log-n attention: queries grow with the context once it passes the trained length."""
        lengths, trained = position_ids + 1, self.config.seq_length
        return torch.where(lengths > trained, lengths.float().log() / math.log(trained), 1.0)

    def stack(self) -> tuple[nn.ModuleList, nn.Module]:
        return self.h, self.ln_f

    def begin(
        self, embeds: Tensor, position_ids: Tensor, cache: Cache | None
    ) -> tuple[Tensor, dict[str, Any]]:
        positional = {"position_embeddings": self.rotary_emb(embeds, position_ids, cache)}
        if self.config.use_logn_attn and not self.training:
            positional["query_scale"] = self.query_scale(position_ids)
        hidden = nn.functional.dropout(embeds, self.config.emb_dropout_prob, self.training)
        return hidden, positional


class QWenLMHeadModel(_Family, CausalLM):
    _tied_weights_keys: ClassVar = {"lm_head.weight": "transformer.wte.weight"}

    def __init__(self, config: QWenConfig) -> None:
        super().__init__(config, QWenModel)

    def adjust_generation_fn(self, generation_config: Any, *args: Any, **kwargs: Any) -> None:
        super().adjust_generation_fn(generation_config, *args, **kwargs)
        loaded = self.generation_config
        # The chat models' files leave it to the remote code to stop at the end of a turn.
        is_chat = generation_config is None and getattr(loaded, "chat_format", None) == "chatml"
        if is_chat and loaded.eos_token_id == _END_OF_TEXT:
            loaded.eos_token_id = [_END_OF_TEXT, *_ENDS_OF_TURN]

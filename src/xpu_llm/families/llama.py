"""Llama, and the families that are a variation on it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from .reading import attention_of, first_of, mlp_of, norm_of, rope_of, window_of
from .spec import AttentionSpec, CallSpec, ExpertsSpec, Family, LayerSpec, Mixer, MlpSpec, Rope


@dataclass(frozen=True)
class LlamaLayer:
    """Reads a layer like Llama's. Biases, merged linears and q/k norms are found by their names."""

    norms: tuple[str | None, ...] = ("input_layernorm", "post_attention_layernorm")
    """Before attention and before the MLP, and then those after each."""
    windows: Literal["none", "all", "by_type"] = "none"
    """Which layers have the config's `sliding_window`."""
    weight_offset: float = 0
    interleaved_rope: bool = False
    has_rope: Callable[[Any], Any] = bool
    """Given the attention module."""
    read_mlp: Callable[[Any], MlpSpec | ExpertsSpec | CallSpec] = lambda layer: mlp_of(layer.mlp)
    read_mixer: Callable[[Any, Any, int], Mixer | None] | None = None
    """Given what this reader is. Where it gives None, the layer has the usual attention."""
    attention_fields: tuple[tuple[str, Any], ...] = ()
    """Of the `AttentionSpec`, where the module does not show them."""

    def _window(self, decoder: Any, index: int) -> int | None:
        if self.windows == "by_type":
            return window_of(decoder, index)
        return decoder.config.sliding_window if self.windows == "all" else None

    def attention(self, layer: Any, decoder: Any, index: int) -> AttentionSpec:
        module = layer.self_attn
        rope = rope_of(decoder, index, interleaved=self.interleaved_rope)
        return attention_of(
            module,
            weight_offset=self.weight_offset,
            rope=rope if self.has_rope(module) else None,
            window=self._window(decoder, index),
            **dict(self.attention_fields),
        )

    def __call__(self, layer: Any, decoder: Any, index: int) -> LayerSpec:
        mixer = self.read_mixer(layer, decoder, index) if self.read_mixer else None
        attention = mixer or self.attention(layer, decoder, index)
        first, second, third, fourth = (
            norm_of(name and getattr(layer, name), self.weight_offset)
            for name in (*self.norms, None, None)[:4]
        )
        scale = getattr(layer, "residual_multiplier", getattr(layer, "residual_scale", 1))
        return LayerSpec(attention, self.read_mlp(layer), first, second, third, fourth, scale)


NORMS_AFTER = None, None, "post_attention_layernorm", "post_feedforward_layernorm"


def with_attention(spec: LayerSpec, **fields: Any) -> LayerSpec:
    return replace(spec, attention=replace(spec.attention, **fields))


def cohere_layer(layer: Any, decoder: Any, index: int, **options: Any) -> LayerSpec:
    """Cohere 2 has windows, and rope only where it has one."""
    has_windows = hasattr(layer.self_attn, "sliding_window")
    spec = LlamaLayer(("input_layernorm",) * 2, "by_type" if has_windows else "none", **options)(
        layer, decoder, index
    )
    rope = rope_of(decoder, index, interleaved=True, repeats_each_angle=True)
    is_global = has_windows and layer.self_attn.sliding_window is None
    if is_global and not getattr(layer.self_attn, "force_rope", False):
        rope = None
    return replace(with_attention(spec, rope=rope), parallel=True)


def _parallel_unless_it_has_two_norms(layer: Any, decoder: Any, index: int) -> LayerSpec:
    if first_of(layer, "post_attention_layernorm") is not None:
        return LlamaLayer()(layer, decoder, index)
    return replace(LlamaLayer(("input_layernorm",) * 2)(layer, decoder, index), parallel=True)


def granite_swa_layer(layer: Any, decoder: Any, index: int, **options: Any) -> LayerSpec:
    """Each layer has its own theta, or 0 for no rope. The decoder's `rotary_emb` is unused."""
    spec = LlamaLayer(windows="by_type", **options)(layer, decoder, index)
    modules = {each.config.rope_parameters["rope_theta"]: each for each in decoder.rotary_embs}
    theta = decoder.config.layer_rope_theta[index]
    rope = Rope(modules[theta]) if theta else None
    return with_attention(spec, rope=rope)


def mistral_query_scales(decoder: Any, positions: Tensor) -> Tensor:
    parameters = decoder.config.rope_parameters
    spans = positions // parameters["original_max_position_embeddings"]
    return 1 + parameters["llama_4_scaling_beta"] * spans.float().log1p()


def exaone_has_rope(attention: Any) -> bool:
    return attention.sliding_window is None or attention.is_sliding


def multiplied_embeddings(decoder: Any, embeddings: Tensor, positions: Tensor) -> Tensor:
    return embeddings * decoder.embedding_multiplier


_APERTUS_NORMS = "attention_layernorm", "feedforward_layernorm"
GLM4_NORMS = *LlamaLayer.norms, "post_self_attn_layernorm", "post_mlp_layernorm"

NORMS_FOLLOW_ROPE = (("norms_follow_rope", True),)

COHERE = Family(cohere_layer, finish_logits=lambda model, logits: logits.mul_(model.logit_scale))
GRANITE = Family(
    LlamaLayer(),
    first_states=multiplied_embeddings,
    finish_logits=lambda model, logits: logits.div_(model.config.logits_scaling),
)

FAMILIES = {
    **dict.fromkeys(
        [
            "llama",
            "arcee",
            "exaone",
            "internlm3",
            "iquestcoder",
            "jais2",
            "olmo",
            "seed_oss",
        ],
        Family(LlamaLayer()),
    ),
    **dict.fromkeys(["mistral", "phi3", "starcoder2"], Family(LlamaLayer(windows="all"))),
    **dict.fromkeys(["qwen2", "qwen3", "cwm", "ministral"], Family(LlamaLayer(windows="by_type"))),
    **dict.fromkeys(["glm", "ernie4_5", "helium"], Family(LlamaLayer(interleaved_rope=True))),
    **dict.fromkeys(["cohere", "cohere2"], COHERE),
    # Their positions have three axes, and Qwen3-VL adds image features between its layers.
    **dict.fromkeys(
        ["qwen2_vl_text", "qwen2_5_vl_text"], Family(LlamaLayer(windows="by_type"), by_layer=True)
    ),
    "qwen3_vl_text": Family(LlamaLayer(), by_layer=True),
    # The kernels lack its activation, xIELU.
    **dict.fromkeys(
        ["apertus", "apertus1p5_text"],
        Family(LlamaLayer(_APERTUS_NORMS, read_mlp=lambda layer: CallSpec(layer.mlp))),
    ),
    "exaone4": Family(LlamaLayer(NORMS_AFTER, windows="by_type", has_rope=exaone_has_rope)),
    "glm4": Family(LlamaLayer(GLM4_NORMS, interleaved_rope=True)),
    "granite": GRANITE,
    "granite_swa": replace(GRANITE, read_layer=granite_swa_layer),
    "hunyuan_v1_dense": Family(LlamaLayer(attention_fields=NORMS_FOLLOW_ROPE)),
    "hyperclovax": Family(
        LlamaLayer((*LlamaLayer.norms, "post_norm1", "post_norm2")),
        first_states=multiplied_embeddings,
        finish_logits=lambda model, logits: logits.mul_(model.config.logits_scaling),
    ),
    "ministral3": Family(LlamaLayer(windows="all"), query_scales=mistral_query_scales),
    "nemotron": Family(LlamaLayer(weight_offset=1), norm_weight_offset=1),
    "olmo2": Family(LlamaLayer(NORMS_AFTER)),
    "olmo3": Family(LlamaLayer(NORMS_AFTER, windows="by_type")),
    "phi": Family(_parallel_unless_it_has_two_norms, final_norm="final_layernorm"),
    "smollm3": Family(LlamaLayer(windows="by_type", has_rope=lambda attention: attention.use_rope)),
    "stablelm": Family(_parallel_unless_it_has_two_norms),
}

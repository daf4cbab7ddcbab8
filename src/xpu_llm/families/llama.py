"""Llama, and the families that are a variation on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from .gguf import EVERY_NORM, PAIRED, Architecture, Keys, Options, Place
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


def _gguf_llama(keys: Keys) -> Options:
    if keys.count("expert_count"):
        return keys.decoder(model_type="mixtral") | keys.experts(width="intermediate_size")
    return keys.decoder(mlp_bias=keys.has("ffn_down.bias"))


def query_scaling(keys: Keys, rope: Options, span: int = 0) -> Options:
    """Mistral's configs keep it with the rope, and take its `span` for the original context."""
    original = rope.get("original_max_position_embeddings")
    if span and original not in (None, span):
        keys.refuse(f"it scales queries every {span} tokens, and its rope from {original} on")
    span = span or keys.count("rope.scaling.original_context_length", 0, 1 << 28) or keys.context
    beta = keys.real("attention.temperature_scale", 100, 0.0)
    return rope | {"llama_4_scaling_beta": beta, "original_max_position_embeddings": span}


def _gguf_mistral3(keys: Keys) -> Options:
    options = keys.decoder(sliding_window=None)
    rope = options["rope_parameters"]
    if rope["rope_type"] == "yarn":
        multiplier = keys.real("rope.scaling.yarn_log_multiplier", 100, 0.0)
        rope["attention_factor"] /= 1 + multiplier * math.log(rope["factor"]) / 10
    if not keys.sets("attention.temperature_scale"):
        return options | {"model_type": "mistral"}
    return options | {"rope_parameters": query_scaling(keys, rope)}


def with_axes(keys: Keys, options: Options, interleaved: bool) -> Options:
    """Adds how many of the rope's frequencies follow time, height and width."""
    sections = keys.listed("rope.dimension_sections", int)
    rope = options["rope_parameters"]
    if len(sections) < 3 or min(sections) < 0 or any(sections[3:]):
        keys.refuse(f"its rope has the sections {sections[:4]}")
    rope |= {"mrope_section": sections[:3]} | ({"mrope_interleaved": True} if interleaved else {})
    return options


def as_qwen_vl(keys: Keys, options: Options, model_type: str) -> Options:
    """Text has the same position on each axis, so without a tower it is a plain language model."""
    if not keys.has_vision:
        return options
    return with_axes(keys, options, model_type.startswith("qwen3")) | {"model_type": model_type}


def _gguf_phi3(keys: Keys) -> Options:
    options = keys.decoder(is_partial=True, sliding_window=keys.window())
    rope = options["rope_parameters"]
    if rope["rope_type"] not in ("default", "longrope"):
        keys.refuse(f"it is a phi3 with {rope['rope_type']} rope scaling")
    original = rope.get("original_max_position_embeddings", keys.context)
    return options | {"original_max_position_embeddings": original}


def with_local_rope(keys: Keys, options: Options, theta: float) -> Options:
    ropes = {
        "full_attention": options["rope_parameters"],
        "sliding_attention": keys.local_rope(theta),
    }
    return options | {"rope_parameters": ropes}


def _gguf_olmo(keys: Keys) -> Options:
    return keys.decoder(clip_qkv=keys.real("attention.clamp_kqv", 1e6, 0.0) or None)


def _gguf_olmo2(keys: Keys) -> Options:
    if not keys.window():
        return keys.decoder()
    return with_local_rope(keys, keys.decoder(model_type="olmo3", **keys.windows(4)), keys.theta)


def cohere_options(keys: Keys) -> Options:
    return keys.decoder("layer_norm_eps", logit_scale=keys.real("logit_scale", 1e6, 1.0) or 1.0)


def _gguf_exaone4(keys: Keys) -> Options:
    if keys.window():
        return keys.decoder(**keys.windows(4))
    return keys.decoder(sliding_window=None, layer_types=["full_attention"] * keys.layers)


def _gguf_glm(keys: Keys) -> Options:
    if any(keys.listed("rope.dimension_sections", int, [])):
        keys.refuse("it is the language model of a GLM-V")
    return keys.decoder(is_partial=True)


def _gguf_stablelm(keys: Keys) -> Options:
    options = keys.decoder("layer_norm_eps", is_partial=True, use_qkv_bias=keys.has("attn_q.bias"))
    # Its key is true whenever the original config has none.
    is_parallel = not keys.has("ffn_norm.weight")
    return options | {
        "use_parallel_residual": is_parallel,
        "qk_layernorm": keys.has("attn_q_norm.weight"),
    }


def _of_one_head(name: str) -> Callable[[Place], Any]:
    return lambda place: place(name).entry(place.index)


def _xielu(key: str) -> Callable[[Place], Any]:
    def read(place: Place) -> Any:
        values = place.keys.header.list_of(f"xielu.{key}", float)
        if len(values) != place.keys.layers or not all(map(math.isfinite, values)):
            place.keys.doubt(f"its xielu.{key} is not a number for each layer")
        return place.given(values[place.layer])

    return read


def _with_layer_norm(keys: Keys) -> Options:
    return keys.decoder("layer_norm_eps", is_partial=True, mlp_bias=keys.has("ffn_down.bias"))


GLM4_NAMES = {
    "post_attention_layernorm": "ffn_norm",
    "post_self_attn_layernorm": "post_attention_norm",
    "post_mlp_layernorm": "post_ffw_norm",
}

GGUF = {
    "apertus": Architecture(
        "apertus",
        names={
            "attention_layernorm": "attn_norm",
            "feedforward_layernorm": "ffn_norm",
            **{f"mlp.act_fn.{key}": _xielu(key) for key in ("alpha_p", "alpha_n", "beta", "eps")},
        },
    ),
    "arcee": Architecture("arcee", names=PAIRED),
    "chatglm": Architecture("glm", _gguf_glm),
    "cohere2": Architecture("cohere2", lambda keys: cohere_options(keys) | keys.windows(4)),
    "command-r": Architecture(
        "cohere",
        lambda keys: cohere_options(keys) | {"use_qk_norm": keys.has("attn_q_norm.weight")},
    ),
    "ernie4_5": Architecture(
        "ernie4_5", lambda keys: keys.decoder(use_bias=keys.has("attn_q.bias"))
    ),
    "exaone": Architecture("llama"),
    "exaone4": Architecture("exaone4", _gguf_exaone4),
    "glm4": Architecture("glm4", _gguf_glm, GLM4_NAMES),
    "hunyuan-dense": Architecture("hunyuan_v1_dense"),
    "jais2": Architecture("jais2", _with_layer_norm),
    "llama": Architecture("llama", _gguf_llama, PAIRED),
    "mistral3": Architecture("ministral3", _gguf_mistral3, PAIRED),
    "nemotron": Architecture(
        "nemotron", lambda keys: _with_layer_norm(keys) | {"norm_eps": keys.epsilon}, {}, EVERY_NORM
    ),
    "olmo": Architecture("olmo", _gguf_olmo, PAIRED),
    "olmo2": Architecture("olmo2", _gguf_olmo2),
    "phi2": Architecture("phi", _with_layer_norm),
    "phi3": Architecture("phi3", _gguf_phi3),
    "qwen2": Architecture("qwen2"),
    "qwen2vl": Architecture(
        "qwen2", lambda keys: as_qwen_vl(keys, keys.decoder(), "qwen2_vl_text")
    ),
    "qwen3": Architecture("qwen3"),
    "qwen3vl": Architecture(
        "qwen3", lambda keys: as_qwen_vl(keys, keys.decoder(), "qwen3_vl_text")
    ),
    "seed_oss": Architecture(
        "seed_oss", lambda keys: keys.decoder(attention_out_bias=keys.has("attn_output.bias"))
    ),
    "smollm3": Architecture(
        "smollm3",
        lambda keys: keys.decoder(
            no_rope_layers=[*map(int, keys.pattern("attention.rope_pattern", 4))]
        ),
        PAIRED,
    ),
    "stablelm": Architecture(
        "stablelm",
        _gguf_stablelm,
        {f"self_attn.{x}_layernorm.norms.*": _of_one_head(f"attn_{x}_norm") for x in "qk"},
    ),
    "starcoder2": Architecture(
        "starcoder2",
        lambda keys: keys.decoder(
            "norm_epsilon", use_bias=keys.has("attn_q.bias"), sliding_window=keys.window()
        ),
    ),
}

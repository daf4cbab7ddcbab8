"""Reads modules that have Transformers' usual names and attributes."""

from typing import Any

from torch import nn

from ..backends.ops import Activation, Heads, Norm, Routing
from .spec import AttentionSpec, ExpertsSpec, Gating, MlpSpec, NotFusable, Rope

_ACTIVATIONS: dict[str, Activation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "BloomGelu": "gelu_tanh",
    "QuickGELUActivation": "quick_gelu",
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu2",
    "Sigmoid": "sigmoid",
}


def first_of(module: Any, *names: str) -> Any:
    """The first of these attributes that the module has, or None."""
    found = (getattr(module, name, None) for name in names)
    return next((each for each in found if each is not None), None)


def activation_of(module: nn.Module) -> Activation:
    name = type(module).__name__
    if name not in _ACTIVATIONS:
        raise NotFusable(f"the kernels have no {name}")
    return _ACTIVATIONS[name]


def norm_of(module: Any, weight_offset: float = 0) -> Norm | None:
    """An RMS norm if its class says so, and otherwise a layer norm. None for no norm at all."""
    if module is None or isinstance(module, nn.Identity):
        return None
    name, eps = type(module).__name__, first_of(module, "variance_epsilon", "eps")
    if name == "OlmoLayerNorm":
        eps = 1e-5
    if eps is None or "Norm" not in name:
        raise NotFusable(f"the kernels have no {name}")
    weight, bias = (first_of(module, part) for part in ("weight", "bias"))
    weight, bias = (None if each is None else each.detach() for each in (weight, bias))
    return Norm("rms" if "RMS" in name else "layer", eps, weight, bias, weight_offset)


def required_norm(module: Any) -> Norm:
    norm = norm_of(module)
    if norm is None:
        raise NotFusable("a block lacks a norm")
    return norm


def rope_of(decoder: Any, index: int, **options: bool) -> Rope | None:
    module = first_of(decoder, "rotary_emb", "pos_emb")
    if module is None:
        return None
    layer_type = decoder.config.layer_types[index] if isinstance(module.rope_type, dict) else None
    has_none = layer_type is not None and layer_type not in module.rope_type
    return None if has_none else Rope(module, layer_type, **options)


def window_of(decoder: Any, index: int) -> int | None:
    """For a family whose masks follow `layer_types`."""
    slides = decoder.config.layer_types[index] == "sliding_attention"
    return decoder.config.sliding_window if slides else None


def heads_of(
    qkv: tuple[Any, ...], output: Any, dim: int, grouped: bool = False, gated: bool = False
) -> Heads:
    """From the sizes of the linears."""
    queries = first_of(output, "in_features", "nx") // dim
    every = sum(first_of(each, "out_features", "nf") for each in qkv) // dim
    return Heads(queries, (every - (1 + gated) * queries) // 2, dim, grouped)


def attention_of(
    module: Any, grouped: bool = False, weight_offset: float = 0, **fields: Any
) -> AttentionSpec:
    """`fields` are those that the module does not show, such as `rope` and `window`."""
    if getattr(getattr(module, "config", None), "clip_qkv", None) is not None:
        raise NotFusable("the kernels have no clip_qkv")
    qkv: tuple[Any, ...] = fields.pop("qkv", ())
    if not qkv and (queries := first_of(module, "q_proj", "q_gate_proj")) is not None:
        qkv = queries, module.k_proj, module.v_proj
    qkv = qkv or (first_of(module, "qkv_proj", "query_key_value", "c_attn"),)
    output = first_of(module, "o_proj", "out_proj", "dense", "c_proj")

    def head_norm(*names: str) -> Any:
        norm = first_of(module, *names)
        each = getattr(norm, "norms", None)
        return norm_of(norm, weight_offset) if each is None else tuple(map(norm_of, each))

    sinks = getattr(module, "sinks", None)
    found = {
        "scale": first_of(module, "scaling", "inv_norm_factor"),
        "query_norm": head_norm("q_norm", "q_layernorm", "query_layernorm"),
        "key_norm": head_norm("k_norm", "k_layernorm", "key_layernorm"),
        "value_norm": norm_of(first_of(module, "v_norm"), weight_offset),
        "gate": first_of(module, "g_proj", "gate_proj"),
        "causal": getattr(module, "is_causal", True),
        "softcap": getattr(module, "attn_logit_softcapping", None),
        "sinks": None if sinks is None else sinks.detach(),
    }
    dim = first_of(module, "head_dim", "head_size")
    found["heads"] = heads_of(qkv, output, dim, grouped, fields.get("gated", False))
    return AttentionSpec(qkv, output, **found | fields)


def mlp_of(module: Any) -> MlpSpec:
    if all(hasattr(module, name) for name in ("w1", "w2", "w3")):
        function = first_of(module, "act_fn")
        return MlpSpec(
            (module.w1, module.w3), activation_of(function) if function else "silu", module.w2
        )
    function = first_of(module, "act_fn", "activation_fn", "act", "activation", "gelu_impl")
    activation = activation_of(function)
    output = first_of(module, "down_proj", "c_proj", "fc2", "dense_4h_to_h", "output_linear")
    if hasattr(module, "gate_proj"):
        return MlpSpec((module.gate_proj, module.up_proj), activation, output)
    if (both := first_of(module, "gate_up_proj", "input_linear")) is not None:
        return MlpSpec((both,), Gating(activation), output)
    return MlpSpec(
        (first_of(module, "up_proj", "c_fc", "fc1", "dense_h_to_4h"),), activation, output
    )


def experts_of(block: Any, routing: Routing, **fields: Any) -> ExpertsSpec:
    """`fields` replace what the usual names give."""
    experts = block.experts
    if getattr(experts, "has_post_expert_norm", False):
        raise NotFusable("each of its experts ends in a norm")
    shared = first_of(block, "shared_expert", "shared_experts", "shared_mlp")
    found = {
        "router": first_of(block, "gate", "router"),
        "gating": fields.get("gating") or Gating(activation_of(experts.act_fn)),
        "shared": None if shared is None else mlp_of(shared),
        "shared_gate": getattr(block, "shared_expert_gate", None),
    }
    return ExpertsSpec(routing=routing, experts=experts, **found | fields)

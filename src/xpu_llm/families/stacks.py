"""Layers that are known by their class: encoders, vision towers and cross-attending decoders."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from ..backends.ops import Norm
from ..mixins import original_class
from .reading import activation_of, first_of, heads_of, mlp_of, norm_of
from .spec import AttentionSpec, Block, BlockList, Gating, MlpSpec


@dataclass(frozen=True)
class StackLayer:
    """Self-attention, any cross-attention, and an MLP.

    An `output_norm` of the kind "none" only multiplies by its weight, as LayerScale does.
    """

    blocks: BlockList
    attention: Any
    """The module of the self-attention, which has its config and its index in the cache."""
    cross: tuple[nn.Module, nn.Module] | None = None
    """The linears that give keys and values from the encoder's states."""
    rotates: bool = False
    """Its calls have `position_embeddings`."""
    is_packed: bool = False
    """Its sequences lie end to end, and its calls have `cu_seqlens`."""
    clamps: bool = False
    """In float16, its output stays finite."""
    pools_first: bool = False
    """A classifier around it reads only the first token."""


def _attention(module: Any, qkv: tuple[Any, ...], output: nn.Module) -> AttentionSpec:
    dim = first_of(module, "head_dim", "attention_head_size")
    scale = first_of(module, "scaling", "scale") or dim**-0.5
    causal = getattr(module, "is_causal", True)
    return AttentionSpec(qkv, output, heads_of(qkv, output, dim), scale, causal=causal)


def _usual_attention(module: Any) -> AttentionSpec:
    qkv = module.q_proj, module.k_proj, module.v_proj
    return _attention(module, qkv, first_of(module, "out_proj", "o_proj"))


def _layer(attention: Any, *pairs: Any, norms_follow: bool = False, **fields: Any) -> StackLayer:
    """`pairs` are each block's body and its norm. Of three, the second is the cross-attention."""
    blocks = [
        Block(body, None, norm_of(norm)) if norms_follow else Block(body, norm_of(norm))
        for body, norm in pairs
    ]
    if len(blocks) == 3:
        cross = pairs[1][0]
        fields["cross"] = cross.qkv[1:]
        blocks[1] = replace(blocks[1], body=replace(cross, qkv=cross.qkv[:1], shared_from=0))
    return StackLayer(BlockList(tuple(blocks), norms_follow_sums=norms_follow), attention, **fields)


def _bert(layer: Any) -> StackLayer:
    def attention(module: Any) -> tuple[AttentionSpec, nn.Module]:
        inner, output = module.self, module.output
        qkv = inner.query, inner.key, inner.value
        return _attention(inner, qkv, output.dense), output.LayerNorm

    modules = filter(None, [layer.attention, first_of(layer, "crossattention")])
    up, down = layer.intermediate, layer.output
    mlp = MlpSpec((up.dense,), activation_of(up.intermediate_act_fn), down.dense), down.LayerNorm
    return _layer(
        layer.attention.self, *map(attention, modules), mlp, norms_follow=True, pools_first=True
    )


def _distilbert(layer: Any) -> StackLayer:
    module, ffn = layer.attention, layer.ffn
    attention = _attention(module, (module.q_lin, module.k_lin, module.v_lin), module.out_lin)
    mlp = MlpSpec((ffn.lin1,), activation_of(ffn.activation), ffn.lin2)
    pairs = (attention, layer.sa_layer_norm), (mlp, layer.output_layer_norm)
    return _layer(module, *pairs, norms_follow=True, pools_first=True)


def _modernbert(layer: Any) -> StackLayer:
    attention = _attention(layer.attn, (layer.attn.Wqkv,), layer.attn.Wo)
    mlp = MlpSpec((layer.mlp.Wi,), Gating(activation_of(layer.mlp.act)), layer.mlp.Wo)
    return _layer(layer.attn, (attention, layer.attn_norm), (mlp, layer.mlp_norm), rotates=True)


def _bart(layer: Any, norms_follow: bool) -> StackLayer:
    names = [name for name in ("self_attn", "encoder_attn") if hasattr(layer, name)]
    pairs = [
        (_usual_attention(getattr(layer, name)), getattr(layer, f"{name}_layer_norm"))
        for name in names
    ]
    mlp = mlp_of(layer), layer.final_layer_norm
    return _layer(layer.self_attn, *pairs, mlp, norms_follow=norms_follow, clamps=len(names) == 1)


def _vit(layer: Any) -> StackLayer:
    module = first_of(layer, "self_attn", "attention")
    return _layer(
        module,
        (_usual_attention(module), first_of(layer, "layer_norm1", "layernorm_before", "norm1")),
        (mlp_of(layer.mlp), first_of(layer, "layer_norm2", "layernorm_after", "norm2")),
    )


def _dinov2(layer: Any) -> StackLayer:
    plain, scales = _vit(layer), (layer.layer_scale1, layer.layer_scale2)
    blocks = (
        replace(block, output_norm=Norm("none", 0, scale.lambda1.detach()))
        for block, scale in zip(plain.blocks.blocks, scales, strict=True)
    )
    return replace(plain, blocks=BlockList(tuple(blocks)))


def _qwen_vl(layer: Any) -> StackLayer:
    attention, mlp = _attention(layer.attn, (layer.attn.qkv,), layer.attn.proj), layer.mlp
    if hasattr(mlp, "linear_fc1"):
        mlp = MlpSpec((mlp.linear_fc1,), activation_of(mlp.act_fn), mlp.linear_fc2)
    else:
        mlp = mlp_of(mlp)
    pairs = (attention, layer.norm1), (mlp, layer.norm2)
    return _layer(layer.attn, *pairs, rotates=True, is_packed=True)


def _named(read: Callable[[Any], StackLayer], models: str, *endings: str) -> dict[str, Any]:
    return {model + ending: read for model in models.split() for ending in endings}


_BOTH = "EncoderLayer", "DecoderLayer"
LAYERS: dict[str, Callable[[Any], StackLayer]] = {
    **_named(
        _bert, "Bert Camembert Data2VecText Electra Ernie Roberta RoCBert XLMRoberta", "Layer"
    ),
    "distilbert.TransformerBlock": _distilbert,
    "ModernBertEncoderLayer": _modernbert,
    **_named(partial(_bart, norms_follow=True), "Bart BlenderbotSmall Marian PLBart", *_BOTH),
    **_named(partial(_bart, norms_follow=False), "Blenderbot M2M100 MBart Pegasus Whisper", *_BOTH),
    **_named(_vit, "CLIP Idefics2 Idefics3 MetaClip2 Siglip Siglip2 SmolVLM", "EncoderLayer"),
    **_named(_vit, "AST DeiT IJepa ViT ViTMAE ViTMSN", "Layer"),
    **_named(_dinov2, "Dinov2 Dinov2WithRegisters", "Layer"),
    **_named(_qwen_vl, "Glm4v Glm4vMoe Qwen2VL Qwen2_5_VL Qwen3VL Qwen3VLMoe", "VisionBlock"),
    **_named(_qwen_vl, "Qwen3_5 Qwen3_5Moe Qwen4 Qwen4Moe", "VisionBlock"),
}
"""By the name of a class of Transformers, after that of its folder if it is not unique."""


def reader_of(layer: nn.Module) -> Callable[[Any], StackLayer] | None:
    cls = original_class(layer)
    if not cls.__module__.startswith("transformers.models."):
        return None
    return LAYERS.get(cls.__name__) or LAYERS.get(f"{cls.__module__.split('.')[2]}.{cls.__name__}")

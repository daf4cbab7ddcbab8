"""LFM2 and its successors: short convolutions, with attention in every few layers."""

from typing import Any

from ..backends.ops import Routing
from .llama import LlamaLayer
from .mixtures import either_mlp
from .reading import experts_of
from .recurrent import short_conv_of
from .spec import ExpertsSpec, Family, Gating, Mixer


def _experts(block: Any) -> ExpertsSpec:
    router, bias = block.gate, block.expert_bias.detach() if block.use_expert_bias else None
    rule = bool(router.norm_topk_prob), router.routed_scaling_factor, bias
    return experts_of(block, Routing(router.top_k, "sigmoid", *rule), gating=Gating("silu"))


def _convolution(layer: Any, decoder: Any, index: int) -> Mixer | None:
    return short_conv_of(layer.conv) if hasattr(layer, "conv") else None


def _family(*norms_after: str) -> Family:
    norms, read_mlp = (
        ("operator_norm", "ffn_norm", *norms_after),
        either_mlp(_experts, "feed_forward"),
    )
    layer = LlamaLayer(norms, "by_type", read_mlp=read_mlp, read_mixer=_convolution)
    return Family(layer, final_norm="embedding_norm", owner_adds_nothing=True)


FAMILIES = {
    **dict.fromkeys(["lfm2", "lfm2_moe"], _family()),
    "lfm3": _family("post_operator_norm", "post_ffn_norm"),
}

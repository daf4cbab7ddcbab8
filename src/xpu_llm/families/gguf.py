"""How a family describes its GGUF files. `importers/gguf/` reads files by these descriptions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Options = dict[str, Any]
Keys = Any
"""A file's metadata: `ModelKeys` in importers/gguf/keys.py."""
Place = Any
"""A parameter, and the file's tensors beside it: `Place` in importers/gguf/naming.py."""
Source = str | Callable[[Place], Any]
"""A tensor's name in the file, without `blk.N.` and the suffix, or what makes it of such tensors.

`a|b` is the first that the file has, `a+b` their rows together, and `/a` is outside the layers.
"""
Names = Mapping[str, Source]
"""By a parameter's name within its layer or its decoder, with `*` for any other index."""

SOFTMAX, SIGMOID = 1, 2


@dataclass(frozen=True)
class Architecture:
    model_type: str
    """Unless the options have another."""
    options: Callable[[Keys], Options] = lambda keys: keys.decoder()
    """The arguments of the config."""
    names: Names = field(default_factory=dict)
    """Those that `NAMES` lacks, or has otherwise."""
    raised_norms: str | None = None
    """A pattern for the parameters to which the converter adds 1."""
    has_mtp: bool = False
    """Whether a layer after the last is an MTP head that we can run."""


def by_module(modules: Mapping[Source, str]) -> dict[str, Source]:
    """Turns a table with several parameters for each source into `Names`."""
    return {name: source for source, names in modules.items() for name in names.split()}


def mlp_names(module: str, suffix: str = "") -> dict[str, Source]:
    return {f"{module}.{part}_proj": f"ffn_{part}{suffix}" for part in ("gate", "up", "down")}


def experts_names(module: str) -> dict[str, Source]:
    return {
        f"{module}.gate_up_proj": "ffn_gate_up_exps|ffn_gate_exps+ffn_up_exps",
        f"{module}.up_proj": "ffn_up_exps",
        f"{module}.down_proj": "ffn_down_exps",
    }


def dealt(rows: Any, groups: int, sizes: Sequence[int]) -> Any:
    """Runs of these `sizes`, and the rest, regrouped so that each group has its share of each."""
    runs = np.split(rows, np.cumsum(sizes, dtype=int))
    return np.concatenate([run.reshape(groups, -1) for run in runs], 1).ravel()


def unpaired(tensor: Any, head_dim: int) -> Any:
    """llama.cpp rotates neighbouring channels of a head, where Transformers rotates its halves."""
    return tensor.reordered(lambda rows: rows.reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel())


def log_decay(tensor: Any) -> Any:
    """The file has `-exp(A_log)`."""
    return tensor.map(lambda decay: decay.neg().log())


def mlp_kinds(keys: Keys) -> list[str]:
    routers = (f"blk.{index}.ffn_gate_inp.weight" for index in range(keys.layers))
    return ["sparse" if name in keys.header.tensors else "dense" for name in routers]


PAIRED: Names = {
    "self_attn.q_proj": lambda place: unpaired(place("attn_q"), place.keys.head_dim),
    "self_attn.k_proj": lambda place: unpaired(place("attn_k"), place.keys.head_dim),
}
EVERY_NORM = r"norm\.weight$"

NAMES: Names = {
    **by_module(
        {
            "token_embd": "embed_tokens embeddings embed_in word_embeddings wte",
            "output_norm": "norm norm_f ln_f final_layernorm final_layer_norm",
            "output": "lm_head",
            "attn_norm": "input_layernorm",
            "post_attention_norm|ffn_norm": "post_attention_layernorm",
            "ffn_norm": "pre_feedforward_layernorm pre_ff_layernorm",
            "post_ffw_norm": "post_feedforward_layernorm",
            "attn_q": "self_attn.q_proj",
            "attn_k": "self_attn.k_proj",
            "attn_v": "self_attn.v_proj",
            "attn_qkv": "self_attn.qkv_proj",
            "attn_output": "self_attn.o_proj self_attn.out_proj self_attn.dense",
            "attn_q_norm": "self_attn.q_norm self_attn.q_layernorm self_attn.query_layernorm",
            "attn_k_norm": "self_attn.k_norm self_attn.k_layernorm self_attn.key_layernorm",
            "attn_sinks": "self_attn.sinks",
            "ffn_up": "mlp.gate_up_proj mlp.fc1 mlp.c_fc mlp.dense_h_to_4h",
            "ffn_down": "mlp.fc2 mlp.c_proj mlp.dense_4h_to_h",
            "ffn_gate_inp": "mlp.gate mlp.router",
            "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
            "exp_probs_b.bias": "mlp.gate.e_score_correction_bias mlp.e_score_correction_bias",
        }
    ),
    **mlp_names("mlp"),
    **mlp_names("feed_forward"),
    **mlp_names("mlp.shared_expert", "_shexp"),
    **mlp_names("mlp.shared_experts", "_shexp"),
    **experts_names("mlp.experts"),
    **experts_names("feed_forward.experts"),
}

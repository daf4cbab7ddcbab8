"""A GGUF file's metadata, as the families' descriptions read it."""

import re
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...families.gguf import Options
from .header import Header, Stored, damaged, unsupported
from .rope import LONGEST_CONTEXT, proportional_rope, rope_parameters, theta_of
from .tensors import check_type, read_floats

_WIDEST = 1 << 20
_LAYER = re.compile(r"blk\.(\d+)\.")
# Weights of such a file mean something only with a transform of the activations.
_ROTATED = re.compile(r"hadamard|^prism\.", re.IGNORECASE)


class Keys:
    """Those under one `prefix`. A getter raises for a missing key, unless it has a default."""

    def __init__(self, header: Header, prefix: str, has_data: bool) -> None:
        self.header, self.prefix, self.has_data = header, prefix, has_data
        self.consumed: set[str] = set()
        """The tensors that need no place in the model."""

    def refuse(self, cause: str) -> NoReturn:
        raise unsupported(self.header.path, cause)

    def doubt(self, cause: str) -> NoReturn:
        raise damaged(self.header.path, cause)

    def sets(self, key: str) -> bool:
        return f"{self.prefix}.{key}" in self.header.values

    def size(self, key: str, *default: int | None) -> Any:
        return self.header.number(f"{self.prefix}.{key}", int, 1, _WIDEST, *default)

    def count(self, key: str, default: int = 0, most: int = _WIDEST) -> int:
        return self.header.number(f"{self.prefix}.{key}", int, 0, most, default)

    def real(self, key: str, high: float, *default: float) -> float:
        return self.header.number(f"{self.prefix}.{key}", float, 0, high, *default)

    def flag(self, key: str, default: bool) -> bool:
        return self.header.get(f"{self.prefix}.{key}", bool, default)

    def listed(self, key: str, kind: type, *default: Any) -> Any:
        return self.header.list_of(f"{self.prefix}.{key}", kind, *default)

    def require(self, key: str, *values: Any) -> None:
        """A missing key stands for the first of the `values`."""
        given = self.header.get(f"{self.prefix}.{key}", type(values[0]), values[0])
        if given not in values:
            self.refuse(f"its {self.prefix}.{key} is {given!r:.40}, not {values[0]!r}")

    def last(self, tensor: str) -> Stored | None:
        """Under this whole name, or in the last layer that has one."""
        tensors = self.header.tensors
        found = (each for name, each in reversed(tensors.items()) if name.endswith(f".{tensor}"))
        return tensors.get(tensor) or next(found, None)

    def has(self, tensor: str) -> bool:
        return self.last(tensor) is not None

    def stored(self, tensor: str) -> Stored:
        if tensor not in self.header.tensors:
            self.doubt(f"it lacks {tensor}")
        return self.header.tensors[tensor]

    def rows(self, tensor: str) -> int:
        return self.stored(tensor).rows

    def factors(self, tensor: str, count: int) -> Tensor:
        """A few positive numbers, which are ones where only the header is checked."""
        stored = self.stored(tensor)
        if stored.shape != (count,):
            self.refuse(f"its {tensor} is {list(stored.shape)}, not {[count]}")
        check_type(stored)
        self.consumed.add(tensor)
        factors = read_floats(stored) if self.has_data else torch.ones(count, device="cpu")
        if factors.min() <= 0:
            self.doubt(f"{tensor} holds {float(factors.min())}")
        return factors


class ModelKeys(Keys):
    """With the sizes that all architectures have, and the options that most of them share."""

    def __init__(self, header: Header, name: str, has_data: bool, has_vision: bool) -> None:
        super().__init__(header, name, has_data)
        self.has_vision = has_vision
        self._blocks = self.size("block_count")
        self.layers = self._blocks - self.count("nextn_predict_layers", 0, self._blocks - 1)
        held = len({found[1] for each in header.tensors if (found := _LAYER.match(each))})
        if held == self._blocks - self.layers > 0 and not self.has("blk.0.attn_norm.weight"):
            raise unsupported(header.path, "it holds only an MTP head", "Use the model's own file")
        # Some tools strip the MTP head, and leave its keys.
        if not self.layers <= held <= self._blocks:
            self.doubt(f"its block_count is {self._blocks}, not {held}")
        self.context = header.number(f"{name}.context_length", int, 1, LONGEST_CONTEXT)
        self.width = self.size("embedding_length")
        self.theta = theta_of(header, f"{name}.rope.freq_base")

    def by_layer(self, key: str, *default: int) -> list[int]:
        values = self.header.values.get(whole := f"{self.prefix}.{key}")
        if not isinstance(values, list):
            return [self.header.number(whole, int, 0, _WIDEST, *default)] * self.layers
        self.header.unread.discard(whole)
        are_sizes = all(isinstance(each, int) and 0 <= each <= _WIDEST for each in values)
        if not are_sizes or not self.layers <= len(values) <= self._blocks:
            self.doubt(f"its {whole} is not a number for each layer")
        return values[: self.layers]

    def in_all_layers(self, key: str, *default: int) -> int:
        """In all that have the part: for any other, a list holds 0."""
        values = set(self.by_layer(key, *default)) - {0}
        if len(values) > 1:
            self.refuse(f"its {self.prefix}.{key} is given layer by layer")
        if not values and not default:
            self.doubt(f"its {self.prefix}.{key} is 0")
        return values.pop() if values else default[0]

    def pattern(self, key: str, period: int) -> list[bool]:
        """The file's list, or else False for each `period`th layer."""
        if isinstance(self.header.values.get(f"{self.prefix}.{key}"), list):
            return [*map(bool, self.by_layer(key))]
        period = self.count(key, period)
        return [not period or (index + 1) % period > 0 for index in range(self.layers)]

    @property
    def heads(self) -> int:
        return self.in_all_layers("attention.head_count")

    @property
    def head_dim(self) -> int:
        return self.size("attention.key_length", self.width // self.heads)

    @property
    def epsilon(self) -> float:
        """Converters have written either key for either kind of norm."""
        rms, plain = (f"attention.layer_norm{kind}_epsilon" for kind in ("_rms", ""))
        return self.real(plain if self.sets(plain) and not self.sets(rms) else rms, 1)

    def window(self, default: int = 0) -> int | None:
        return self.count("attention.sliding_window", default, LONGEST_CONTEXT) or None

    def windows(self, period: int, default: int = 0) -> Options:
        window = self.window(default)
        slides = self.pattern("attention.sliding_window_pattern", period)
        kinds = ["sliding_attention" if window and each else "full_attention" for each in slides]
        return {"sliding_window": window or self.context, "layer_types": kinds}

    def rope(self, rotated: int) -> Options:
        return rope_parameters(self, rotated)

    def proportional_rope(self, head_dim: int) -> Options:
        return proportional_rope(self, head_dim)

    def local_rope(self, theta: float = 10000.0) -> Options:
        """The unscaled rope of sliding layers."""
        theta = theta_of(self.header, f"{self.prefix}.rope.freq_base_swa", theta)
        return {"rope_type": "default", "rope_theta": theta}

    def sizes(self) -> Options:
        heads, head_dim = self.heads, self.head_dim
        kv_heads = self.in_all_layers("attention.head_count_kv", heads)
        if not head_dim or heads % kv_heads or heads > self.width:
            self.doubt(f"it claims {heads} heads of {head_dim} channels, and {kv_heads} for keys")
        self.require("attention.value_length", head_dim)
        return {
            "hidden_size": self.width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": head_dim,
            "max_position_embeddings": self.context,
        }

    def decoder(
        self, epsilon: str = "rms_norm_eps", *, is_partial: bool = False, **more: Any
    ) -> Options:
        """Of a decoder like Llama's. `is_partial` is whether its rope can leave channels out."""
        options, head_dim = self.sizes(), self.head_dim
        if not is_partial:
            self.require("rope.dimension_count", head_dim)
        rotated = self.size("rope.dimension_count", head_dim)
        if rotated % 2 or rotated > head_dim:
            self.doubt(f"it rotates {rotated} of a head's {head_dim} channels")
        options["rope_parameters"] = rope = self.rope(rotated)
        if is_partial:
            rope["partial_rotary_factor"] = fraction(rotated, head_dim)
        if inner := self.in_all_layers("feed_forward_length", 0):
            options["intermediate_size"] = inner
        biases = "attn_q.bias", "attn_qkv.bias", "attn_output.bias"
        return (
            options | {epsilon: self.epsilon, "attention_bias": any(map(self.has, biases))} | more
        )

    def experts(self, count: str = "num_experts", width: str = "moe_intermediate_size") -> Options:
        """`count` and `width` are the config's words for these."""
        experts, used = self.size("expert_count"), self.in_all_layers("expert_used_count")
        if used > experts:
            self.doubt(f"it uses {used} of {experts} experts")
        # The key for this width is missing in some files, and another key has it in others.
        if (stack := self.last("ffn_down_exps.weight")) is None:
            self.doubt("it lacks ffn_down_exps.weight")
        return {count: experts, "num_experts_per_tok": used, width: stack.shape[-1]}

    def routing(self, gating: int, normalizes: bool = False) -> Options:
        """Of a router like DeepSeek's."""
        self.require("expert_gating_func", gating, 0)
        groups = self.count("expert_group_count") or 1
        open_groups = self.count("expert_group_used_count") if groups > 1 else 1
        if not 0 < open_groups <= groups or self.size("expert_count") % groups:
            self.doubt(f"it uses {open_groups} of {groups} groups of experts")
        return {
            "norm_topk_prob": self.flag("expert_weights_norm", normalizes),
            "routed_scaling_factor": self.real("expert_weights_scale", 1e6, 1.0) or 1.0,
            "n_group": groups,
            "topk_group": open_groups,
        }

    def check_nothing_is_left(self) -> None:
        """llama.cpp applies these to any architecture, and ignores a key that it does not know."""
        if rotated := sorted(filter(_ROTATED.search, self.header.values)):
            self.refuse(f"it sets {rotated[0]!r:.60}, so its weights are rotated")

        def own(key: str) -> Any:
            return self.header.values.get(f"{self.prefix}.{key}", 0)

        neutral: dict[str, tuple[Any, ...]] = {
            "attention.causal": (True,),
            "attention.key_length_swa": (own("attention.key_length"),),
            "attention.value_length_swa": (own("attention.value_length"),),
            "embedding_length_out": (self.width, 0),
            "expert_count": (0, 1),
            "rope.dimension_count_swa": (own("rope.dimension_count"),),
            "rope.freq_base_swa": (self.theta,),
            "rope.scaling.alpha": (0.0,),
            "rope.section_order": ("tyxz",),
        }
        if own("expert_count"):
            neutral["expert_group_count"] = 1, 0
        for key, values in neutral.items():
            if f"{self.prefix}.{key}" in self.header.unread:
                self.require(key, *values)


def fraction(part: int, whole: int) -> float:
    """Transformers multiplies it by `whole` and rounds down, which must give `part`."""
    exact = part / whole
    return exact if int(exact * whole) == part else (part + 0.5) / whole

"""Finds a GGUF file's tensors for each parameter of a model, and checks their shapes."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...families.gguf import Names
from ..imported import packed_sizes
from .blocks import Array
from .header import Stored, damaged
from .keys import Keys
from .tensors import check_type
from .views import Given, Rows, View

_PARAMETER = re.compile(
    r"(?:.*?\b(?:layers|h|blocks)\.(?P<layer>\d+)\.|(?:(?:model|language_model|transformer"
    r"|backbone|gpt_neox|visual|vision_tower)\.)*)"
    r"(?P<name>.*?)(?:(?:\.linear)?\.(?P<suffix>weight|bias|(?:in|out)put_m(?:in|ax)))?"
)
_INDEX = re.compile(r"(?<=\.)\d+")
# A converter may join tensors that read the same input. Each part starts at this multiple of its
# own rows, from the start or from the end.
_JOINED = {
    part: (whole, start)
    for whole, parts in {
        "attn_qkv": ("attn_q", "attn_k", "attn_v"),
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
        "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    }.items()
    for part, start in zip(parts, [0, *range(1 - len(parts), 0)], strict=True)
}
# llama.cpp runs without these biases.
_OPTIONAL = re.compile(r"(attn_(q|k|v|output)|ffn_(gate|up|down)|ssm_conv1d|exp_probs_b)\.bias$")


class Finder:
    """For one file, or for one part of it. It keeps account of what has been taken."""

    def __init__(self, keys: Keys, names: Names, config: Any, layers: str = "blk") -> None:
        self.keys, self.names, self.config, self.layers = keys, names, config, layers
        self.taken: set[str] = set()
        self.rows_taken: Counter[str] = Counter()

    def find(self, model: Any, name: str, called: str | None = None) -> View:
        """`called` is what a decoder would call the parameter `name`."""
        path, _, attribute = name.rpartition(".")
        own = getattr(model.get_submodule(path), attribute).shape
        shape = tuple(packed_sizes(model, name) or own)
        place = Place(self, called or name, shape)
        source = self.names.get(place.name)
        if source is None:
            self.keys.refuse(f"it has nothing for the {name} of a {type(model).__name__}")
        view: View = place(source) if isinstance(source, str) else source(place)
        # Converters drop and add axes of 1, and give some norms an axis for their groups.
        actual, expected = ([n for n in each if n != 1] for each in (view.shape, shape))
        if actual != expected and (len(shape) != 1 or math.prod(actual) != shape[0]):
            cause = f"is {list(view.shape)}, but its metadata makes it {list(shape)}"
            self.keys.doubt(f"{view.label or name} {cause}")
        return view

    def check_all_are_taken(self, names: Iterable[str], model: Any) -> None:
        if left := set(names) - self.taken - self.keys.consumed:
            self.keys.refuse(f"a {type(model).__name__} has no place for {min(left)!r}")
        for name, rows in self.rows_taken.items():
            if rows != self.keys.stored(name).shape[0]:
                raise Rows((self.keys.stored(name),)).misfit()


class Place:
    """What a family's function gets. Called with a `Source`'s text, it gives those tensors."""

    def __init__(self, finder: Finder, parameter: str, shape: tuple[int, ...]) -> None:
        self._finder, self.keys, self.config = finder, finder.keys, finder.config
        self.shape = shape
        """With outputs before inputs."""
        parts: Any = _PARAMETER.fullmatch(parameter)
        self._prefix = f"{finder.layers}.{parts['layer']}." if parts["layer"] else ""
        self._suffix = parts["suffix"] or "weight"
        self.layer = int(parts["layer"] or 0)
        self.index = int(next(iter(_INDEX.findall(parts["name"])), 0))
        self.name = _INDEX.sub("*", parts["name"])

    def _candidates(self, name: str) -> list[str]:
        whole = name[1:] if name.startswith("/") else self._prefix + name
        if re.search(r"\.(bias|scale|weight)\b", name):
            return [whole]
        # Some have no suffix, in one converter or in all.
        return [f"{whole}.{self._suffix}", *[whole] * (self._suffix == "weight")]

    def _held(self, name: str) -> str | None:
        return next(filter(self.keys.header.tensors.__contains__, self._candidates(name)), None)

    def has(self, name: str) -> bool:
        return self._held(name) is not None

    def given(self, values: Any) -> Given:
        """A list, or one number for the whole parameter."""
        return Given(values, self.shape)

    def part(self, name: str, start: int, count: int) -> Rows:
        """Rows of a tensor whose other rows are for other parameters."""
        whole = self(name)
        self._finder.rows_taken[whole.parts[0].name] += count
        return whole.reordered(lambda rows: rows[start:][:count])

    def _factors(self, parts: tuple[Stored, ...], is_stack: bool) -> Array | None:
        """A `.scale` multiplies its `.weight`, unless the family has a parameter for it."""
        keys, count = self.keys, parts[0].shape[0] if is_stack else 1
        factors = {}
        for index, stem in enumerate(each.name.removesuffix(".weight") for each in parts):
            # Only kernels that round their inputs to the same type use this one.
            keys.consumed.add(f"{stem}.input_scale")
            name = f"{stem}.scale"
            is_own = name.removeprefix(self._prefix) in self._finder.names.values()
            if name in keys.header.tensors and not is_own:
                factors[index] = keys.factors(name, count).numpy()
        if not factors:
            return None
        return np.stack([factors.get(i, np.ones(count, np.float32)) for i in range(len(parts))])

    def __call__(self, source: str) -> Any:
        for choice in source.split("|"):
            names = choice.split("+")
            if all(held := [self._held(name) for name in names]):
                parts = tuple(self.keys.header.tensors[name] for name in held if name)
                for each in parts:
                    check_type(each)
                    self._finder.taken.add(each.name)
                is_stack = "_exps." in parts[0].name and ".scale" not in parts[0].name
                return Rows(parts, is_stack, factors=self._factors(parts, is_stack))
        if source in _JOINED and self.has(_JOINED[source][0]):
            whole, start = _JOINED[source]
            return self.part(whole, start * self.shape[0], self.shape[0])
        missing = self._candidates(next(name for name in names if not self.has(name)))[0]
        if _OPTIONAL.search(missing):
            return self.given(0.0)
        raise damaged(self.keys.header.path, f"it lacks {missing}")

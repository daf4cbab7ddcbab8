"""Where a stored tensor goes in the model, by the rules of Transformers' own loading."""

import copy
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Chunk,
    Concatenate,
    Interleave,
    MergeModulelist,
    PermuteForRope,
    Split,
    Transpose,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from ..quant.mixtures import Stacking, stacks_of

_OF_AN_EXPERT = re.compile(r"(.+)\.(\d+)\.(\w+)\.(weight|bias)")
_HALVES = ("gate_proj", "up_proj")


@dataclass(frozen=True)
class Slot:
    """An expert's rows are those of `parts` tensors, such as its gate and its up."""

    expert: int
    part: int
    parts: int


@dataclass(frozen=True)
class Place:
    name: str
    """In the model, which may have no such tensor. Of a split, it is the first piece."""
    converter: Any = None
    pattern: str = ""
    """The converter's source that it is."""
    slot: Slot | None = None

    @property
    def names(self) -> list[str]:
        if self.converter is None:
            return [self.name]
        first, *others = self.converter.target_patterns
        before, _, after = self.name.rpartition(first)
        return [self.name, *(before + each + after for each in others)]

    @property
    def only_turns(self) -> bool:
        """Whether it swaps the last two axes of a stack."""
        match getattr(self.converter, "operations", None):
            case [Transpose(dim0=1, dim1=2)]:
                return True
        return False

    def moves_whole_rows(self, axis: int) -> bool:
        return "*" not in self.pattern and all(
            (isinstance(op, Chunk | Split | Concatenate | Interleave) and op.dim == axis)
            or (isinstance(op, PermuteForRope) and axis == 0)
            for op in self.converter.operations
        )


class Places:
    def __init__(self, model: Any, key_mapping: Any = None) -> None:
        self._model, self.expected = model, model.state_dict()
        self._modules = dict(model.named_modules(remove_duplicate=False))
        transforms = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._by_pattern = {key: each for each in self._converters for key in each.source_patterns}
        self._stacks: dict[tuple[str, str], tuple[str, int, int] | None] = {}

    def owner(self, name: str) -> nn.Module:
        """The innermost module on the way to `name`."""
        while name not in self._modules:
            name = name.rpartition(".")[0]
        return self._modules[name]

    def stacking(self, name: str) -> Stacking | None:
        if name not in self.expected:
            return None
        return stacks_of(self.owner(name)).get(name.rpartition(".")[2])

    def renamed(self, key: str) -> Place:
        known = self._model.base_model_prefix, self.expected
        name, pattern = rename_source_key(key, self._renamings, self._converters, *known)
        if name not in self.expected:
            return Place(key if key in self.expected else name)
        return Place(name) if pattern is None else Place(name, self._by_pattern[pattern], pattern)

    def _stack_for(self, path: str, projection: str) -> tuple[str, int, int] | None:
        """The stack that takes this projection of each expert, and as which of how many parts."""
        place = self.renamed(f"{path}.0.{projection}.weight")
        if place.name in self.expected:
            match getattr(place.converter, "operations", None), self.stacking(place.name):
                case [MergeModulelist(dim=0)] | [
                    MergeModulelist(dim=0),
                    Concatenate(dim=1),
                ], Stacking(transposed=False, flat_count=None):
                    patterns = place.converter.source_patterns
                    return place.name, patterns.index(place.pattern), len(patterns)
            return None
        # To quantize experts that were published as a stack, the tools make linears of them.
        if projection in _HALVES and self.stacking(
            name := self.renamed(f"{path}.gate_up_proj").name
        ):
            return name, _HALVES.index(projection), len(_HALVES)
        name = self.renamed(f"{path}.{projection}").name
        return (name, 0, 1) if self.stacking(name) else None

    def of(self, key: str) -> Place:
        if found := _OF_AN_EXPERT.fullmatch(key):
            path, expert, projection, kind = found.groups()
            if (path, projection) not in self._stacks:
                self._stacks[path, projection] = self._stack_for(path, projection)
            if stack := self._stacks[path, projection]:
                name = stack[0] + "_bias" * (kind == "bias")
                return Place(name, slot=Slot(int(expert), *stack[1:]))
        return self.renamed(key)

    def convert(self, sources: Iterable[tuple[Place, Tensor]]) -> dict[str, Tensor]:
        """What their converter makes of these tensors."""
        (first, _), *_ = sources = list(sources)
        converter = copy.deepcopy(first.converter)
        for place, tensor in sources:
            converter.add_tensor(place.name, place.name, place.pattern, tensor)
        found = converter.convert(first.name, self._model, self._model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in found.items()}

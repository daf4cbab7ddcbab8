"""Makes the model's tensors of the stored ones, and decides about those that have no place."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import dot_natural_key

from ..checkpoints.contradictions import EITHER_REMEDY, Expectations
from ..quant.modules import CONVERTIBLE
from ..quant.unstacked import Unstacked
from .imported import Decoder, packed_sizes
from .layout import FLOATS_ONLY, Layout
from .places import Place, Places
from .quantized import Coded, Joined, indices
from .stored import Layer, StoredTensors, suffixes

_ATTENTION_SCALES = re.compile(
    r"\.((q|k|v|kv|prob)_(scale|zero_point)|k_proj\.k_bias|v_proj\.v_bias)$"
)
_ACTIVATION_PARTS = [
    f"{what}_{field}"
    for what in ("input", "input_global", "output", "activation")
    for field in ("scale", "zero_point")
]
# The parts of a model without which the rest computes the same.
_SEPARATE = re.compile(
    r"(^|\.)(mtp\w*|\w+_heads?|score|classifier|pooler|visual|(vision|audio)_\w+|\w+_projector"
    r"|embed_(vision|audio))\."
)
# Buffers that earlier versions of Transformers saved, and that models now compute.
_OLD_BUFFERS = re.compile(
    r"\.(rotary_emb\.(inv_freq|cos_cached|sin_cached)|(attn|attention)\.(masked_)?bias)$"
)


def renamer(model: Any) -> Callable[[str], tuple[str, bool]]:
    """Gives the name that `from_pretrained` would give a tensor, and whether it rearranges it."""
    places = Places(model)
    return lambda key: ((place := places.renamed(key)).name, place.converter is not None)


@dataclass
class _Entry:
    key: str
    place: Place
    value: Tensor | list[Coded]
    """A stack has a `Coded` for each expert."""


def _joined_floats(rows: Tensor | None, is_turned: bool, parts: list[Tensor]) -> Tensor:
    expert = parts[0] if len(parts) == 1 else torch.cat(parts)
    expert = expert if rows is None else expert[rows]
    return expert.T if is_turned else expert


class Matching:
    """It reads no values but those of biases that the model lacks."""

    def __init__(
        self, model: Any, stored: StoredTensors, layout: Layout, key_mapping: Any = None
    ) -> None:
        self._model, self._stored, self._layout = model, stored, layout
        self._places, self._kind = Places(model, key_mapping), type(model).__name__
        self._expected = self._places.expected
        self._sizes: dict[str, tuple[int, ...]] = {}
        self.floats: dict[str, Tensor | Unstacked] = {}
        self.coded: dict[str, list[Joined[Coded | Tensor]]] = {}
        """The weights that have a quantized source, with a matrix for each expert."""
        self.unused: dict[str, str] = {}
        """The keys that are left out, and what the model would call them."""
        self.notes: list[str] = []

        found: dict[str, list[_Entry]] = defaultdict(list)
        for entry in (*self._quantized(), *self._left()):
            found[entry.place.name].append(entry)
        for name, entries in found.items():
            self._check_distinct(entries)
            if twice := found.keys() & entries[0].place.names[1:]:
                raise stored.damaged(entries[0].key, f"holds a second {min(twice)}")
            if entries[0].place.slot is not None:
                self._stack(name, entries)
            elif any(isinstance(each.value, list) for each in entries):
                self._rearrange_coded(entries)
            else:
                self._rearrange_floats(entries)
        if self.unused:
            Expectations(model, stored.paths).check_unused(self.unused.values())

    def sizes(self, name: str) -> tuple[int, ...]:
        """Any experts, then outputs and inputs."""
        if name not in self._sizes:
            self._sizes[name] = packed_sizes(self._model, name) or tuple(self._expected[name].shape)
        return self._sizes[name]

    def _quantized(self) -> Iterator[_Entry]:
        seen = set()
        for marker in self._layout.markers:
            for suffix in (f".{marker}", *suffixes(marker)):
                for key in self._stored.tensors:
                    if not key.endswith(suffix) or (name := key.removesuffix(suffix)) in seen:
                        continue
                    is_parameter = suffix != f".{marker}"
                    if is_parameter and not name.endswith("_proj"):
                        continue
                    weight = name if is_parameter else f"{name}.weight"
                    place = self._places.of(weight)
                    is_known = place.name in self._expected
                    if is_known and (not is_parameter or self._places.stacking(place.name)):
                        seen.add(name)
                        layer = partial(Layer, self._stored, name, is_parameter=is_parameter)
                        yield _Entry(weight, place, self._read(key, place, marker, layer))

    def _read(
        self, key: str, place: Place, marker: str, layer: Callable[..., Layer]
    ) -> list[Coded]:
        module, stacking = self._places.owner(place.name), self._places.stacking(place.name)
        sizes = self.sizes(place.name)
        if len(sizes) != 2 + bool(stacking) or (stacking and stacking.flat_count):
            raise self._stored.unsupported(key, f"quantizes a {type(module).__name__}")
        *experts, rows, columns = sizes
        inside = place.name.removesuffix(".weight")
        is_turned = bool(stacking and stacking.transposed)
        if place.slot is not None:
            experts, rows, is_turned = [], rows // place.slot.parts, False
            projection = key.removesuffix(f".{marker}").rpartition(".")[2]
            inside = f"{inside.rpartition('.')[0]}.{place.slot.expert}.{projection}"
        elif place.only_turns:
            weight = self._stored.tensors.get(layer(inside, marker, ()).key("weight"))
            is_turned ^= self._turns(place, weight)
        elif place.converter is not None:
            if is_turned or not place.moves_whole_rows(len(experts)):
                raise self._stored.unsupported(key, f"is for a {self._kind}, which rearranges it")
            rows = sum(self.sizes(name)[-2] for name in place.names)
            rows //= len(place.converter.source_patterns)
        kind = type(module) if isinstance(module, CONVERTIBLE) else nn.Linear
        layers = [
            layer(inside, marker, (rows, columns), kind, expert=expert, is_turned=is_turned)
            for expert in ([(i, *experts) for i in range(*experts)] if experts else [None])
        ]
        for each in layers[:1] if experts else ():
            for part in _ACTIVATION_PARTS:
                if (scale := each.peek(part)) is not None and scale.numel() == 1:
                    self._stored.left.discard(each.key(part))
                    self.notes.append(FLOATS_ONLY)
        return [Coded(each, self._layout.read(each)) for each in layers]

    def _turns(self, place: Place, stack: Tensor | None) -> bool:
        """Transformers takes some stacks in either layout."""
        is_right = stack is None or stack.shape == self._expected[place.name].shape
        return not (is_right and place.converter.operations[0].check_dims)

    def _left(self) -> Iterator[_Entry]:
        """What the quantized modules have not taken."""
        for key in sorted(self._stored.left, key=dot_natural_key):
            tensor = self._stored.tensors[key]
            # A scale for each channel may be one that smoothing has moved out of the weight.
            is_one_scale = key.rpartition(".")[2] in _ACTIVATION_PARTS and tensor.numel() == 1
            if (place := self._places.of(key)).name in self._expected:
                is_float = tensor.is_floating_point() and tensor.itemsize > 1
                if self._expected[place.name].is_floating_point() and not is_float:
                    raise self._stored.damaged(key, f"is {tensor.dtype}, and has no scales")
                yield _Entry(key, place, tensor)
            elif is_one_scale or _ATTENTION_SCALES.search(key):
                self.notes.append(FLOATS_ONLY)
            elif not (_is_zero_bias(key, tensor) or _OLD_BUFFERS.search(key)):
                self._check_unused(key, self._places.owner(place.name))
                self.unused[key] = place.name

    def decoders(self) -> dict[str, Decoder]:
        def decode(name: str, marker: str, shape: Any) -> Tensor:
            layer = Layer(self._stored, name, name, marker, tuple(shape))
            values = Coded(layer, self._layout.read(layer)).read().values(slice(0, shape[0]))
            layer.release()
            return values

        return {
            f"{name}.weight": partial(decode, name, marker)
            for marker in self._layout.markers
            for key in self.unused
            if (name := key.removesuffix(f".{marker}")) != key
        }

    def _check_unused(self, key: str, owner: nn.Module) -> None:
        """A vision tower, a head or a further layer may go unused. Part of a layer may not."""
        # Another class has parts that this one lacks, under any name.
        saved_from = self._model.config.architectures or [self._kind]
        is_separate = _SEPARATE.search(key) is not None or self._kind not in saved_from
        if not isinstance(owner, nn.ModuleList) and not (
            isinstance(owner, PreTrainedModel) and is_separate
        ):
            problem = f"has no place in a {type(owner).__name__}"
            raise self._stored.damaged(key, problem, EITHER_REMEDY)

    def _check_distinct(self, entries: list[_Entry]) -> None:
        first, seen = entries[0].place, dict[Any, str]()
        for entry in entries:
            place = entry.place
            role = entry.key if "*" in place.pattern else place.slot or place.pattern
            if seen.get(role) == entry.key:
                raise self._stored.damaged(entry.key, "is stored both quantized and as floats")
            is_alike = place.converter is first.converter and bool(place.slot) == bool(first.slot)
            if role in seen or not is_alike:
                raise self._stored.damaged(entry.key, f"is a second {place.name}")
            seen[role] = entry.key

    def _source(self, entry: _Entry, *shape: int) -> Any:
        if isinstance(entry.value, Tensor) and entry.value.shape != shape:
            raise self._stored.misshapen(entry.key, str(list(shape)))
        return entry.value

    def _stack(self, name: str, entries: list[_Entry]) -> None:
        """From the tensors of single experts."""
        slots = {each.place.slot: each for each in entries if each.place.slot}
        (count, rows, *columns), parts = self.sizes(name), next(iter(slots)).parts
        grid: list[list[Any]] = [[None] * parts for _ in range(count)]
        for slot, entry in slots.items():
            if slot.expert >= count or slot.parts != parts:
                raise self._stored.damaged(entry.key, f"has no place in {name}", EITHER_REMEDY)
            source = self._source(entry, rows // parts, *columns)
            grid[slot.expert][slot.part] = source if isinstance(source, Tensor) else source[0]
        for index, sources in enumerate(grid):
            if any(each is None for each in sources):
                raise self._stored.lacking(f"a part of expert {index} of {name}")
        order = None
        if parts > 1 and not getattr(self._places.owner(name), "is_concatenated", True):
            order = indices(rows).view(parts, -1).T.flatten()
        if any(isinstance(each.value, list) for each in entries):
            self.coded[name] = [Joined(sources, rows // parts, order) for sources in grid]
            return
        stacking = self._places.stacking(name)
        join = partial(_joined_floats, order, bool(stacking and stacking.transposed))
        readers = [tuple(each.detach for each in sources) for sources in grid]
        self.floats[name] = Unstacked(tuple(self._expected[name].shape), readers, join)

    def _rearrange_coded(self, entries: list[_Entry]) -> None:
        """Transformers' converter runs on the rows' numbers."""
        place = entries[0].place
        first = next(each.value[0] for each in entries if isinstance(each.value, list))
        (height, columns), experts = first.layer.shape, self.sizes(place.name)[:-2]
        found: dict[str, Tensor | None] = {place.name: None}
        if place.converter is not None and not place.only_turns:
            if len(entries) != len(place.converter.source_patterns):
                raise self._stored.lacking(f"a part of {place.name}")
            numbers = indices(len(entries) * height).view(len(entries), *[1] * len(experts), -1, 1)
            converted = self._places.convert(zip((e.place for e in entries), numbers, strict=True))
            found = {name: each.flatten() for name, each in converted.items()}
        sources = [self._source(each, *experts, height, columns) for each in entries]
        sources = [[each] if isinstance(each, Tensor) and not experts else each for each in sources]
        for name, rows in found.items():
            if rows is not None and len(rows) != self.sizes(name)[-2]:
                raise self._stored.misshapen(entries[0].key, f"one that gives {name} its rows")
            self.coded[name] = [Joined(list(s), height, rows) for s in zip(*sources, strict=True)]

    def _rearrange_floats(self, entries: list[_Entry]) -> None:
        key, place = entries[0].key, entries[0].place
        tensors: list[Any] = [each.value for each in entries]
        if place.converter is None:
            self.floats[place.name] = tensors[0]
        elif place.only_turns and tensors[0].ndim == 3:
            stack = tensors[0]
            turned = Unstacked(stack.mT.shape, [(each.detach,) for each in stack], lambda x: x[0].T)
            self.floats[place.name] = turned if self._turns(place, stack) else stack
        else:
            try:
                places = (each.place for each in entries)
                self.floats |= self._places.convert(zip(places, tensors, strict=True))
            except (RuntimeError, ValueError) as error:
                raise self._stored.misshapen(key, f"a part of {place.name}") from error


def _is_zero_bias(key: str, tensor: Tensor) -> bool:
    """AutoGPTQ gave every layer a bias."""
    return key.endswith(".bias") and tensor.ndim == 1 and (tensor.is_meta or not tensor.any())

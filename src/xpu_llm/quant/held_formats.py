"""The recipe for the formats that a model holds now, which merging an adapter changes."""

from collections import defaultdict
from typing import NamedTuple

from torch import nn

from .convert import packed_weights, vocabulary_modules
from .encoders import encoder_modules
from .formats import CHOICES, Format
from .recipe import Recipe, depths_of, matches


class _Held(NamedTuple):
    names: list[str]
    """As patterns see them."""
    format: Format
    is_vocabulary: bool
    in_encoder: bool


def vocabulary_weights(model: nn.Module) -> set[int]:
    """The ids of the parameters of embeddings and heads, also inside an adapter."""
    return {id(each) for module in vocabulary_modules(model) for each in module.parameters()}


def _held_by(model: nn.Module) -> list[_Held]:
    vocabulary, names, formats = vocabulary_weights(model), defaultdict(list), {}
    for name, weight in packed_weights(model):
        names[id(weight)].append(name.replace(".base_layer.", ".").removesuffix(".weight"))
        formats[id(weight)] = weight.matrix.format
    encoded = {id(each) for module in encoder_modules(model) for each in module.parameters(False)}
    return [
        _Held(names[key], format, key in vocabulary, key in encoded)
        for key, format in formats.items()
    ]


def held_recipe(model: nn.Module, given: Recipe) -> Recipe:
    """`given` while that is true, or else one format, or else `given` with exceptions."""
    # No recipe can name the formats that only importers give.
    held = [each for each in _held_by(model) if each.format.name in CHOICES]
    depths = depths_of(name for name, _ in model.named_modules())

    def exceptions(recipe: Recipe) -> list[_Held]:
        return [
            each
            for each in held
            if recipe.format_for(each.names, each.is_vocabulary, depths, each.in_encoder)
            != each.format
        ]

    # A budget names no formats.
    if (
        given.low_bit is None
        or isinstance(given.low_bit, float)
        or not (changed := exceptions(given))
    ):
        return given
    single = Recipe(changed[0].format.name)
    if isinstance(given.low_bit, str) and not exceptions(single):
        return single
    patterns: dict[str, str | None] = {}
    for weight in changed:
        if not any(matches(name, list(patterns)) for name in weight.names):
            patterns[_shortest_pattern(weight, held)] = weight.format.name
    unchanged = [name for each in held if each not in changed for name in each.names]
    for pattern, format in given.formats.items():
        if format is None or any(matches(name, [pattern]) for name in unchanged):
            patterns.setdefault(pattern, format)
    return Recipe(patterns, given.mixed_precision)


def _shortest_pattern(weight: _Held, held: list[_Held]) -> str:
    """The end of its name that no weight of another format shares."""
    others = [name for each in held if each.format != weight.format for name in each.names]
    parts = weight.names[0].split(".")
    ends = (".".join(parts[-count:]) for count in range(1, len(parts)))
    unique = (end for end in ends if not any(f".{end}." in f".{name}." for name in others))
    return next(unique, weight.names[0])

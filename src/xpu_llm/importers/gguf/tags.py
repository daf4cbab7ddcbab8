"""Chooses among the GGUF files of a folder or a repository, by their names alone."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from .header import PART

# As in llama.cpp.
_DEFAULTS = ("Q4_K_M", "Q8_0")
_BEST_PROJECTORS = ("F16", "BF16", "F32", "Q8_0")
_TAG = re.compile(
    r"(?<![A-Z\d])(?:UD-)?(?:[IT]?Q\d|B?FP?(?:16|32)|(?:MX|NV)?FP\d)(?:_[A-Z\d]{1,3})*(?![A-Z\d])"
)
_DRAFTS = ("mtp-", "dflash-", "eagle3-", "dspark-")


@dataclass(frozen=True)
class Choice:
    """A whole file, or the parts of a split one."""

    stem: str
    """With its folder, and without a part's number."""
    files: tuple[str, ...]
    size: int

    @property
    def _name(self) -> str:
        return PurePosixPath(self.stem).name

    @property
    def tag(self) -> str:
        return ["", *_TAG.findall(self.stem.upper())][-1]

    @property
    def bits(self) -> int:
        return int(re.findall(r"\d+", f"{self.tag} 0")[0])

    @property
    def is_projector(self) -> bool:
        return "mmproj" in self._name.lower()

    @property
    def is_model(self) -> bool:
        is_statistics = "imatrix" in self._name.lower() and not self.tag
        return not (self.is_projector or is_statistics or self._name.startswith(_DRAFTS))

    @property
    def title(self) -> str:
        """The model's name, as the files of its projector repeat it."""
        return re.sub(r"MMPROJ|[\W_]", "", _TAG.sub("", self._name.upper()))

    def is_called(self, name: str) -> bool:
        names = [self.stem, f"{self.stem}.gguf", *self.files]
        return name.lower() in (n.lower() for each in names for n in (each, each.split("/")[-1]))


def choices_in(sizes: Mapping[str, int]) -> list[Choice]:
    groups: dict[tuple[str, str], list[str]] = {}
    for name in sorted(sizes):
        if name.lower().endswith(".gguf"):
            part = PART.fullmatch(name)
            groups.setdefault((part[1], part[2]) if part else (name[:-5], ""), []).append(name)
    return [
        Choice(stem, tuple(files), sum(sizes[each] for each in files))
        for (stem, _), files in sorted(groups.items())
    ]


def _preferring(choices: list[Choice], *tests: Callable[[Choice], bool]) -> list[Choice]:
    for test in tests:
        choices = list(filter(test, choices)) or choices
    return choices


def _tagged(choices: list[Choice], tag: str) -> list[Choice]:
    tag = tag.upper()
    # So Q4_K_XL finds UD-Q4_K_XL, but F16 does not find BF16, nor Q4_K Q4_K_M.
    within = re.compile(rf"(^|[-./]){re.escape(tag)}([-./]|$)")
    found = [each for each in choices if each.tag == tag]
    found = found or [each for each in choices if each.is_called(tag)]
    found = found or [each for each in choices if within.search(each.stem.upper())]
    found = _preferring(found, lambda each: each.stem.upper().endswith(tag))
    # Some repositories have a file both whole and split.
    return found[:1] if len({each.stem for each in found}) == 1 else found


def listed(choices: Iterable[Choice]) -> str:
    """Under names that choose them."""
    choices = sorted(choices, key=lambda each: each.size)

    def entry(each: Choice) -> str:
        is_unique = each.tag and _tagged(choices, each.tag) == [each]
        size = f"{each.size / 1e9:.1f} GB" if each.size >= 1e9 else f"{each.size / 1e6:.1f} MB"
        return f"{each.tag if is_unique else each.files[0]} ({size})"

    return ", ".join(map(entry, choices))


def choose_model(choices: list[Choice], place: str, tag: str, has_default: bool) -> Choice:
    if not (models := [each for each in choices if each.is_model]):
        raise ValueError(f"{place} has no GGUF model. Name a .gguf file, or a place that has one.")
    found = models
    if tag:
        found = _tagged(models, tag)
    elif has_default:
        nearest = min(models, key=lambda each: (each.bits < 4, abs(each.bits - 4))).tag
        tags = filter(None, [*_DEFAULTS, nearest])
        found = next(filter(None, (_tagged(models, each) for each in tags)), models)
    if len(found) != 1:
        problem = "has several models" if found else "has no model"
        raise ValueError(
            f"{place} {problem}{f' tagged {tag}' * bool(tag)}. Put a colon after its name, and "
            f"one of these: {listed(models)}."
        )
    return found[0]


def choose_projector(choices: list[Choice], model: str) -> Choice | None:
    """`model` is the name of a file, and a projector is in its folder or in one above."""
    own, folders = Choice(model[:-5], (), 0).title, PurePosixPath(model).parents
    found = _preferring(
        [
            each
            for each in choices
            if each.is_projector and PurePosixPath(each.stem).parent in folders
        ],
        lambda each: PurePosixPath(each.stem).parent == folders[0],
        lambda each: bool(each.title) and own.startswith(each.title),
        lambda each: each.title == own,
    )
    if len({each.title for each in found}) > 1:
        names = ", ".join(each.files[0] for each in found)
        raise ValueError(f"{model} has several projectors beside it. Give mmproj one of: {names}.")
    order = [*_BEST_PROJECTORS, *(each.tag for each in found)]
    return min(found, key=lambda each: order.index(each.tag), default=None)

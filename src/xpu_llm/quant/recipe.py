"""Which format each module gets, from `low_bit` and `mixed_precision`."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from numbers import Real

from .formats import FORMATS, Format, chosen_format, vocabulary_format

LowBit = str | float | Mapping[str, str | None] | None
AUTO = "auto"
"""The default: a mix of formats by each weight's role."""
LEAST_BITS, MOST_BITS = 2.3, 8.5
EVERY_OTHER = "*"

_VALUES = ("v_proj", "v", "value", "wv")
_QUERIES_AND_KEYS = ("q_proj", "k_proj", "q", "k", "query", "key", "wq", "wk")
_MLP_OUTPUTS = ("down_proj", "mlp.c_proj", "fc2", "dense_4h_to_h", "wo", "feed_forward.w2")
# Scripts written for ipex-llm pass these whatever the model, so they may match nothing.
_USUALLY_KEPT = (
    "apm",
    "c_fc",
    "dt_proj",
    "lm_head",
    "mlp.gate",
    "multi_modal_projector",
    "out_proj",
    "qkv",
    "resampler",
    "speech_decoder_postnet.feat_out",
    "speech_decoder_postnet.prob_out",
    "vision",
    "vision_embed_tokens",
    "vision_model",
    "visual",
    "vpm",
    "wo",
    "x_proj",
)
_LAYER_INDEX = re.compile(r"\.(\d+)\.")


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches whole parts of a dotted name: "mlp.gate" is not "mlp.gate_proj"."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def _runs_of(names: Collection[str], most: int) -> set[str]:
    """The patterns of up to `most` parts, without wildcards, that match one of `names`."""
    return {
        ".".join(parts[start : start + count])
        for parts in (name.split(".") for name in names if name)
        for start in range(len(parts))
        for count in range(1, most + 1)
    }


def _longer_names(pattern: str, names: Collection[str]) -> list[str]:
    """The parts of which `pattern` is a word, as "qkv" is of "qkv_proj"."""
    return sorted(part for part in _runs_of(names, 1) if f"_{pattern}_" in f"_{part}_")


def _unmatched(option: str, pattern: str, what: str, names: Collection[str]) -> ValueError:
    known = _runs_of(names, pattern.count(".") + 1)
    wanted = pattern.removesuffix(".weight").lower()
    near = _longer_names(pattern, names) or get_close_matches(wanted, known, 1, cutoff=0.4)
    guess = f" Did you mean {near[0]!r}?" if near else ""
    return ValueError(
        f"{option} names {pattern!r}, and no {what} is called that.{guess} A pattern matches whole "
        "parts of a name in model.named_modules(), or of the name of a parameter that stacks "
        "experts."
    )


def check_kept(keep: Sequence[str], names: Collection[str]) -> None:
    for pattern in keep:
        # ipex-llm matches any substring, so there the longer name would have been kept.
        is_harmless = pattern in _USUALLY_KEPT and not _longer_names(pattern, names)
        if not is_harmless and not any(matches(name, [pattern]) for name in names):
            raise _unmatched("modules_to_not_convert", pattern, "module", names)


def checked(low_bit: object) -> LowBit:
    """With each format under its own name."""
    if isinstance(low_bit, Real) and not isinstance(low_bit, bool):
        if not LEAST_BITS <= float(low_bit) <= MOST_BITS:
            raise ValueError(
                f"As a number, low_bit is the bits for each weight, from {LEAST_BITS} to "
                f'{MOST_BITS}, and not {low_bit}. For 16 bits, name "bf16" or "fp16".'
            )
        return float(low_bit)
    if not isinstance(low_bit, Mapping):
        return _own_name(low_bit)
    if not low_bit or not all(isinstance(pattern, str) for pattern in low_bit):
        raise ValueError(
            'A low_bit mapping goes from module names to formats, such as {"*": "sym_int4", '
            '"down_proj": "q6_k"}.'
        )
    return {key: _own_name(name) for key, name in low_bit.items()}


def _own_name(name: object) -> str | None:
    if isinstance(name, str) and name.lower() == AUTO:
        return AUTO
    return None if name is None else chosen_format(name).name


def layer_index(name: str) -> int | None:
    found = _LAYER_INDEX.search(f".{name}.")
    return int(found[1]) if found else None


def _stack_of(name: str) -> str:
    """The list of layers that it is in: a vision tower's is another than the decoder's."""
    return _LAYER_INDEX.split(f".{name}.")[0]


def depths_of(names: Iterable[str]) -> dict[str, int]:
    """How many layers each stack has."""
    counts = sorted((1 + (layer_index(name) or 0), _stack_of(name)) for name in names)
    return {stack: count for count, stack in counts}


@dataclass(frozen=True)
class Recipe:
    low_bit: LowBit
    mixed_precision: bool = False

    def __str__(self) -> str:
        return f"{self.low_bit}{' with mixed precision' * self.mixed_precision}"

    @property
    def formats(self) -> Mapping[str, str | None]:
        """A budget's are the default's, until a calibration has spent it."""
        if isinstance(self.low_bit, Mapping):
            return self.low_bit
        return {EVERY_OTHER: AUTO if isinstance(self.low_bit, float | int) else self.low_bit}

    @property
    def of_stand_in(self) -> LowBit:
        """For the model that a calibration measures, which has to be close to the float one."""
        return {
            pattern: AUTO if name in FORMATS and FORMATS[name].bits < 4 else name
            for pattern, name in self.formats.items()
        }

    def check_patterns(self, names: Collection[str]) -> None:
        for pattern in self.formats:
            if pattern != EVERY_OTHER and not any(matches(name, [pattern]) for name in names):
                raise _unmatched("low_bit", pattern, "linear or embedding", names)

    def format_for(
        self,
        names: Sequence[str],
        is_vocabulary: bool,
        depths: Mapping[str, int],
        in_encoder: bool = False,
    ) -> Format | None:
        """For the weight that the named modules share. None keeps it as it is."""
        patterns = (each for each in self.formats if each != EVERY_OTHER)
        own = (each for each in patterns if any(matches(name, [each]) for name in names))
        pattern = next(own, EVERY_OTHER)
        if (name := self.formats.get(pattern)) is None:
            return None
        if name != AUTO and pattern != EVERY_OTHER:
            return FORMATS[name]
        format = FORMATS["rot_int4" if name == AUTO else name]
        if is_vocabulary or (name == AUTO and in_encoder):
            return vocabulary_format(format)
        index, layers = layer_index(names[0]), depths.get(_stack_of(names[0]), 1)
        if self.mixed_precision and format.bits < 8 and _is_mixed_in(names[0], index, layers):
            wider = "rot_int6" if format.is_rotated else "q6_k"
            return FORMATS[wider if format.bits < 6 else "sym_int8"]
        is_sensitive = matches(names[0], _VALUES) or (
            index in (0, layers - 1) and not matches(names[0], _QUERIES_AND_KEYS)
        )
        return FORMATS["rot_int5"] if name == AUTO and is_sensitive else format


def _is_mixed_in(name: str, index: int | None, layers: int) -> bool:
    eighth = -(-layers // 8)
    at_an_end = index is not None and not eighth <= index < layers - eighth
    return matches(name, _VALUES) or (at_an_end and matches(name, _MLP_OUTPUTS))

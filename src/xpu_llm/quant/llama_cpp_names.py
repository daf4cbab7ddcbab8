"""llama.cpp's names for formats, as values of `low_bit`."""

from collections.abc import Container

_SAME = {
    "q4_0": "sym_int4",
    "q4_1": "asym_int4",
    "q5_0": "sym_int5",
    "q5_1": "asym_int5",
    "q8_0": "sym_int8",
    "q4_k_s": "q4_k",
    "q5_k_s": "q5_k",
    "f16": "fp16",
}
# These give the values' and some MLP outputs' weights 6 bits, as `mixed_precision` does.
_MIXES = {"q4_k_m": "q4_k", "q5_k_m": "q5_k"}
# A number is about the bits a weight of such a file of a Llama of 8B weights, and at least 2.3.
_NEAREST: dict[str, str | float] = {
    **dict.fromkeys(["q1_0", "tq1_0", "tq2_0", "iq1_s", "iq1_m"], 2.3),
    "iq2_xxs": 2.4,
    "iq2_xs": 2.6,
    "iq2_s": 2.7,
    "iq2_m": 2.9,
    "q2_k_s": 3.0,
    "q2_k": 3.2,
    "q2_k_l": 3.5,
    "q2_k_xl": 3.5,
    "iq3_xxs": 3.3,
    "iq3_xs": 3.5,
    "iq3_s": 3.7,
    "iq3_m": 3.8,
    "q3_k_s": 3.6,
    "q3_k": 4.0,
    "q3_k_m": 4.0,
    "q3_k_l": 4.3,
    "q3_k_xl": 4.3,
    "iq4_xs": 4.5,
    "mxfp4": "fp4",
    "mxfp4_moe": "fp4",
    "nvfp4": "fp4",
    "q4_k_l": "q4_k_m",
    "q4_k_xl": "q4_k_m",
    "q5_k_l": "q5_k_m",
    "q5_k_xl": "q5_k_m",
    "q6_k_l": "q6_k",
    "q6_k_xl": "q6_k",
    "q8_k_xl": "q8_0",
}


def is_mix(low_bit: object) -> bool:
    return isinstance(low_bit, str) and low_bit.lower() in _MIXES


def own_name(name: object, choices: Container[str]) -> object:
    """Ours for the same format. If there is none among the `choices`, this names the nearest."""
    if not isinstance(name, str) or (lower := name.lower()) in choices:
        return name
    if lower == "f32":
        raise ValueError(f"{name} is no low-bit format. Keep the weights as they are, in float32.")
    # Unsloth's prefix.
    if nearest := _NEAREST.get(lower.removeprefix("ud-")):
        unit = ", in bits a weight" * isinstance(nearest, float)
        raise ValueError(
            f"{name} is only for weights that another tool has quantized. Open such a file without "
            f"naming a format, or ask for the nearest that xpu_llm makes: {nearest}{unit}."
        )
    return (_SAME | _MIXES).get(lower, name)

"""Puts the sampling settings of a GGUF file, and Ollama's for it, into a generation config."""

from typing import Any

from ..importers.gguf.header import Header

_PREFIX = "general.sampling."
# Under Ollama's names, which follow.
_RENAMED = {"temp": "temperature", "penalty_repeat": "repeat_penalty"}
# Each one's name in Transformers, and its range.
_KNOWN = {
    "temperature": ("temperature", 0, 100),
    "top_k": ("top_k", 0, 2**31),
    "top_p": ("top_p", 0, 1),
    "min_p": ("min_p", 0, 1),
    "repeat_penalty": ("repetition_penalty", 0.01, 100),
}
# That of llama.cpp and of Ollama, where a file narrows the choice and names none.
_TEMPERATURE = 0.8


def apply_sampling(config: Any, header: Header, ollamas: dict[str, Any]) -> list[str]:
    """Returns the settings that are left out, because they are unknown or out of range."""
    own = {k.removeprefix(_PREFIX): v for k, v in header.values.items() if k.startswith(_PREFIX)}
    values, unused = {}, []
    for key, value in ({_RENAMED.get(k, k): v for k, v in own.items()} | ollamas).items():
        name, low, high = _KNOWN.get(key, ("", 1, 0))
        if type(value) not in (int, float):
            unused.append(key)
        # Below 0, these two mean what 0 does.
        elif low <= (value := max(value, 0) if key in ("temperature", "top_k") else value) <= high:
            # A file has float32, in which 0.95 is 0.949999988.
            values[name] = int(value) if key == "top_k" else float(f"{value:.6g}")
        else:
            unused.append(key)
    if penalty := values.pop("repetition_penalty", None):
        config.repetition_penalty = penalty
    if values and values.setdefault("temperature", _TEMPERATURE):
        config.update(do_sample=True, **values)
    return unused

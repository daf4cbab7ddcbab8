"""Reads a checkpoint's `quantization_config`, and makes sure that it is the one that was saved."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn
from transformers import PreTrainedModel

from ..checkpoints.contradictions import CONFIG_REMEDY
from ..errors import CheckpointError
from ..quant.formats import Format, get_format
from .config import FORMAT_VERSION, LowBitConfig

# The entries that say what the stored bytes mean. The others are options, which people may edit.
_CHECKED = (
    "attention_heads",
    "format_version",
    "hashes",
    "low_bit",
    "mixed_precision",
    "rounded_buffers",
    "segments",
    "tied",
)
HEAD_PREFIX = "mtp_head."
"""From version 3 on, it starts the names of the MTP head's tensors."""
_IN_VERSION_1 = ("sym_int4", "sym_int8", "fp16", "bf16")
IN_VERSION_2 = {
    *(*_IN_VERSION_1, "asym_int4", "zp_int4", "nf4", "fp4", "iq4_nl", "q4_k", "sym_int5"),
    *("asym_int5", "q5_k", "q6_k", "fp8_e4m3", "fp8_e5m2"),
}
_REMEDY = f"{CONFIG_REMEDY} For another format, start from the float model."


def checksum_of(entries: Mapping[str, Any]) -> str:
    checked = {key: entries[key] for key in _CHECKED if key in entries}
    text = json.dumps(checked, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_64_hexdigest(text.encode())


def attention_heads_of(model: nn.Module) -> int | None:
    """No tensor's shape shows how its rows divide into heads."""
    if not isinstance(model, PreTrainedModel):
        return None
    config, name = model.config.get_text_config(), "num_attention_heads"
    heads = vars(config).get(config.attribute_map.get(name, name))
    return heads if type(heads) is int else None


@dataclass(frozen=True)
class Segment:
    format: Format
    shape: list[int]
    """The experts, if any, then rows and columns."""
    extras: list[str]

    @classmethod
    def of(cls, entry: dict[str, Any]) -> "Segment":
        experts = [entry["experts"]] if "experts" in entry else []
        shape = [*experts, entry["rows"], entry["columns"]]
        return cls(get_format(entry["format"]), shape, list(entry.get("extras", ())))


class Description:
    def __init__(self, config: LowBitConfig, file: Path) -> None:
        self._file, entries = file, vars(config)
        version = entries.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise CheckpointError(
                f"{file} is of format version {version}, and this xpu_llm reads up to "
                f"version {FORMAT_VERSION}. Upgrade xpu-llm."
            )
        try:
            if version not in range(1, FORMAT_VERSION + 1):
                raise ValueError(f"format_version is {version!r}")
            self.settings = config.settings()
            self.hashes: dict[str, str] = dict(entries["hashes"])
            self.segments = {name: Segment.of(each) for name, each in entries["segments"].items()}
            self.tied: dict[str, str] = dict(entries.get("tied", {}))
            self.attention_heads = entries.get("attention_heads")
            self.rounded_buffers = {
                name: {"float16": torch.float16, "bfloat16": torch.bfloat16}[dtype]
                for name, dtype in entries["rounded_buffers"].items()
            }
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise self.blame(f"has a damaged quantization_config ({error!r})") from error
        prefixes = (HEAD_PREFIX,) if version not in (1, 2) else ()
        self.of_head = {name for name in self.hashes if name.startswith(prefixes)}
        if "checksum" not in entries:
            # The entries can then only be held against one another.
            used = {segment.format.name for segment in self.segments.values()}
            if version == 1 and (later := used - set(_IN_VERSION_1)):
                raise self.blame(f"was changed: format version 1 has no {min(later)}")
        elif entries["checksum"] != checksum_of(entries):
            raise self.blame(
                "has a quantization_config that was changed after saving, and no longer describes "
                "the stored weights"
            )

    def blame(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._file} {problem}. {_REMEDY}")

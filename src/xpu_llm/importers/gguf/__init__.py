"""Reads GGUF files. docs/development/gguf.md lists the types and architectures."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, GenerationConfig

from ..imported import Imported
from ..progress import importing
from .header import Header, read_header
from .outline import Outline, outline
from .tokenizer import Vocabulary

_NO_TOKENIZER = "the file holds no tokenizer: load the original model's with AutoTokenizer"


@dataclass
class ImportedFile(Imported):
    head: dict[str, Any] = field(default_factory=dict)
    """The tensors of an MTP head, under its own names."""


def check(header: Header, mmproj: Header | None = None) -> Outline:
    """Raise whatever `read` would for these headers. No tensor is read, so they may be remote."""
    return outline(AutoModelForCausalLM, header, mmproj, [], has_data=False)


def _set_special_tokens(model: Any, vocabulary: Vocabulary) -> None:
    config = model.config.get_text_config()
    special = {f"{role}_token_id": vocabulary.id_of(role) for role in ("bos", "eos", "pad")}
    # One that the config has already is part of the arithmetic.
    config.update(
        {key: each for key, each in special.items() if getattr(config, key, None) is None}
    )
    model.generation_config = generation = GenerationConfig.from_model_config(model.config)
    generation.suppress_tokens = vocabulary.ids_in("suppress_tokens") or None
    if (endings := vocabulary.ending_ids()) not in ([], [generation.eos_token_id]):
        generation.eos_token_id = endings


def read(
    stock: Any, path: Path, keep: list[str], with_tokenizer: bool, mmproj: Path | None = None
) -> tuple[ImportedFile, Any]:
    """The weights, with floats for the modules in `keep`, and the tokenizer or the processor."""
    header, projector = read_header(path), None if mmproj is None else read_header(mmproj)
    found = outline(stock, header, projector, keep, has_data=True)
    keys, empty = found.keys, found.model

    vocabulary = Vocabulary(header, empty.config.get_text_config().vocab_size)
    _set_special_tokens(empty, vocabulary)
    tokenizer = None
    if with_tokenizer and not vocabulary.is_absent:
        tokenizer = vocabulary.tokenizer(keys.prefix, keys.context)
        if found.vision is not None:
            tokenizer = found.vision.processor(empty.config, tokenizer)

    notes = found.notes + [_NO_TOKENIZER] * vocabulary.is_absent
    result = ImportedFile(str(path), empty, {}, notes)
    wanted = [(result.tensors, *each) for each in found.parameters.items()]
    wanted += [(result.head, *each) for each in found.head.items()]
    for tensors, name, parameter in importing(wanted, lambda each: math.prod(each[2].shape)):
        tensors[name] = parameter.read()
    return result, tokenizer

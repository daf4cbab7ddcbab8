"""Makes a Transformers config of a GGUF file's metadata, or refuses what it cannot honour.

Transformers' own table skips what it does not know, such as rope scaling, which changes the model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from ...families.gguf import Options
from ...families.registry import ARCHITECTURES
from ..imported import skeleton
from .header import Header, unsupported
from .keys import Keys, ModelKeys


def architecture_of(header: Header) -> str:
    name = header.get("general.architecture", str)
    if name == "clip":
        remedy = "Give the language model's file, and this one as mmproj"
        raise unsupported(header.path, "it is a projector", remedy)
    if (kind := header.get("general.type", str, "model")) != "model":
        raise unsupported(header.path, f"its type is {kind!r:.40}", "Use the model's own file")
    if name not in ARCHITECTURES:
        known = ", ".join(sorted(ARCHITECTURES))
        raise unsupported(header.path, f"its architecture {name!r:.40} is not one of {known}")
    return name


def text_options(keys: ModelKeys) -> Options:
    """With the `model_type`, and without special tokens, which belong to the vocabulary."""
    architecture, rows = ARCHITECTURES[keys.prefix], keys.rows("token_embd.weight")
    usual = {
        "model_type": architecture.model_type,
        "vocab_size": rows,
        "tie_word_embeddings": "output.weight" not in keys.header.tensors,
        # Norms and biases are F32 in the file, and any narrower dtype would round them.
        "dtype": torch.float32,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    options = usual | architecture.options(keys)
    keys.check_nothing_is_left()
    return options


@contextmanager
def _building(keys: Keys, model_type: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Configs and models check their sizes with errors of every kind.
        why = " ".join(str(error).split())[-200:]
        keys.refuse(f"Transformers makes no {model_type} of its metadata ({why})")


def empty_model(stock: Any, keys: Keys, options: Options) -> Any:
    with _building(keys, options["model_type"]):
        config = transformers.AutoConfig.for_model(**options)
        if options.get("attn_logit_softcapping"):
            # SDPA would skip the cap. Under this name the choice is saved with the model.
            config.attn_implementation = "eager"
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            stock = transformers.AutoModelForImageTextToText
        return skeleton(stock, config)

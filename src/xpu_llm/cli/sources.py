"""What a name leads to, and true advice where that is no model for the commands."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any

from gguf import LlamaFileType
from huggingface_hub import try_to_load_from_cache
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
)

from ..checkpoints.json_files import read_object, readable
from ..checkpoints.publishing import CONFIG
from ..checkpoints.repository import Repository, hub_advice, local
from ..importers.gguf import ollama
from ..importers.gguf.finding import Found, find, find_if_gguf
from ..importers.gguf.tags import Choice

_FOR_EMBEDDINGS = "To get embeddings, load it in Python, and give it to optimize_model."


class OtherTaskError(ValueError):
    """The model is sound, and writes no text."""


def gguf_at(name: str) -> Found | None:
    path = Path(name := local(name))
    # As in Ollama, a name without a tag means `latest`.
    is_pulled = not path.exists() and ollama.short_name(name, "") in ollama.manifests()
    try:
        return (find if path.is_file() or is_pulled else find_if_gguf)(name, {})
    except FileNotFoundError as error:
        # Ollama's users have names of this shape too.
        may_be_pulled = name.count("/") == 1 and ":" in name and "gguf" not in name.lower()
        more = f" If it is one of Ollama's, run `ollama pull {name}`." * may_be_pulled
        raise ValueError(f"{error}{more}") from error


def gguf_type(found: Found) -> str | None:
    """Such as Q4_K_M, which is a mix of formats. Its commonest need not even have 4 bits."""
    if tag := Choice(Path(found.model.names[0]).stem, (), 0).tag:
        return tag
    kind = found.model.header().values.get("general.file_type")
    names = (each.name.partition("_")[2] for each in LlamaFileType if each == kind)
    return next(names, None) or None


def _absent(name: str, error: OSError) -> ValueError:
    near = [each for each in ollama.manifests() if each.startswith(f"{name.lower()}:")]
    if near := near or get_close_matches(f"{name.lower()}:latest", ollama.manifests(), 3, 0.85):
        return ValueError(f"There is no {name}. Ollama has pulled {', '.join(near)}.")
    if "/" not in name:
        return ValueError(
            f"There is no {name} on this machine. For one of Ollama's models, run `ollama pull "
            f"{name}` first. A name on the Hub is like org/repo."
        )
    return ValueError(f"{name} is not a folder or in the cache. {hub_advice(error)}")


def repository_at(name: str) -> Repository:
    try:
        with readable(name := local(name), {}) as arguments:
            return Repository(name, arguments)
    except OSError as error:
        if Path(name).exists():
            raise
        failure = error
    try:
        cached = try_to_load_from_cache(name, CONFIG)
    except ValueError:
        cached = None
    if isinstance(cached, str):
        # This names the mistake in one that has been edited.
        read_object(Path(cached))
    raise _absent(name, failure) from failure


def _config_class(repository: Repository) -> Any:
    kind = repository.config.values.get("model_type")
    return CONFIG_MAPPING[kind] if isinstance(kind, str) and kind in CONFIG_MAPPING else None


def takes_pictures(repository: Repository) -> bool:
    config = _config_class(repository)
    is_known = config is not None and config in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return is_known and not repository.config.values.get("is_encoder_decoder")


def needs_vision_class(repository: Repository) -> bool:
    """Whether Transformers has no class for its language model alone."""
    return (
        takes_pictures(repository) and _config_class(repository) not in MODEL_FOR_CAUSAL_LM_MAPPING
    )


def check_generates(repository: Repository, name: str) -> None:
    """Transformers' own messages list some hundred classes, or blame the weights."""
    values, config = repository.config.values, _config_class(repository)
    if config is None or values.get("auto_map"):
        return
    if needs_vision_class(repository):
        raise OtherTaskError(
            f"{name} is a vision-language model, which this command does not take. `xpu-llm chat` "
            "does."
        )
    if config not in MODEL_FOR_CAUSAL_LM_MAPPING or values.get("is_encoder_decoder"):
        raise OtherTaskError(
            f"{name} is a {values['model_type']} model, and this command takes only causal "
            "language models. In Python, optimize_model takes any."
        )
    # BERT and its kin have a causal class, for the few checkpoints that were trained as decoders.
    causal, saved = MODEL_FOR_CAUSAL_LM_MAPPING[config].__name__, values.get("architectures") or ()
    if (
        config in MODEL_FOR_MASKED_LM_MAPPING
        and not values.get("is_decoder")
        and causal not in saved
    ):
        raise OtherTaskError(f"{name} is an encoder, and writes no text. {_FOR_EMBEDDINGS}")


def check_answers(source: Repository | Found, name: str) -> None:
    """A decoder that was tuned for embeddings loads, and writes nonsense."""
    if isinstance(source, Found):
        values = source.model.header().values
        embeds = bool(values.get(f"{values.get('general.architecture')}.pooling_type"))
    else:
        file = source.find("modules.json")
        embeds = file is not None and b"Pooling" in file.read_bytes()
    if embeds:
        raise OtherTaskError(f"{name} is an embedding model, and writes no text. {_FOR_EMBEDDINGS}")

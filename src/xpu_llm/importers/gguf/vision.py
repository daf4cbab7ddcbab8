"""Puts the tower in a projector file, or in one of Ollama's, beside a language model."""

from typing import Any

from tokenizers import AddedToken

from ...families.gguf import Options
from ...families.projectors import PROJECTORS, TOWER_NAMES
from .dialects import as_projector
from .header import Header, unsupported
from .keys import Keys, ModelKeys
from .naming import Finder
from .views import View

_REMEDY = "Give the mmproj file that was published with the model, or leave it out"


def _is_of_sound(name: str) -> bool:
    return name.startswith(("a.", "mm.a."))


class Vision:
    def __init__(self, header: Header, text: ModelKeys) -> None:
        header, self._text = as_projector(header), text
        if header.values["general.architecture"] != "clip":
            raise unsupported(header.path, "it has no vision tower that we know", _REMEDY)
        kind = header.get("clip.projector_type", str, "mlp")
        self._kind = kind = header.get("clip.vision.projector_type", str, kind)
        if kind not in PROJECTORS:
            cause = f"its projector {kind!r:.40} is not one of {', '.join(PROJECTORS)}"
            raise unsupported(header.path, cause, "Leave mmproj out, to get the language model")
        self._projector, self._keys = PROJECTORS[kind], Keys(header, "clip.vision", text.has_data)

    def _token_ids(self) -> dict[str, int]:
        """Gemma 3's converter can cut the vocabulary just before its image token."""
        tokens = self._text.header.list_of("tokenizer.ggml.tokens", str, [])
        missing = [text for text in self._projector.tokens.values() if text not in tokens]
        if missing not in ([], ["<image_soft_token>"]):
            raise unsupported(self._text.header.path, f"it has no token {missing[0]}", _REMEDY)
        tokens = [*tokens, *missing]
        return {role: tokens.index(text) for role, text in self._projector.tokens.items()}

    def options(self, text: Options) -> Options:
        """Those of the whole model's config, given the language model's."""
        keys, width = self._keys, self._text.width
        model_type = self._projector.model_types.get(text["model_type"])
        if model_type is None or keys.count("projection_dim") not in (0, width):
            cause = f"its {self._kind} projector is not for a {self._text.prefix} of width {width}"
            raise unsupported(keys.header.path, cause, _REMEDY)
        # Each layer has several tensors. The count is bounded before any layer is built.
        if keys.size("block_count") > len(keys.header.tensors):
            keys.doubt(f"its block_count is {keys.size('block_count')}")
        return {
            "model_type": model_type,
            "text_config": text,
            **{key: text[key] for key in ("dtype", "tie_word_embeddings")},
            **{f"{role}_token_id": index for role, index in self._token_ids().items()},
            **self._projector.options(keys, text),
        }

    def views(self, model: Any, names: list[str]) -> dict[str, View]:
        sources = {**TOWER_NAMES, **self._projector.names}
        finder = Finder(self._keys, sources, model.config.vision_config, "v.blk")
        views = {name: finder.find(model, name) for name in names}
        tensors = self._keys.header.tensors
        finder.check_all_are_taken((name for name in tensors if not _is_of_sound(name)), model)
        return views

    def notes(self) -> list[str]:
        has_sound = any(map(_is_of_sound, self._keys.header.tensors))
        return ["the projector's audio tower is left out"] * has_sound

    def processor(self, config: Any, tokenizer: Any) -> Any:
        for role, text in self._projector.tokens.items():
            tokenizer.add_tokens(AddedToken(text, special=True, normalized=False))
            tokenizer.init_kwargs[f"{role}_token"] = text
            setattr(tokenizer, f"{role}_token", text)
            setattr(tokenizer, f"{role}_token_id", tokenizer.convert_tokens_to_ids(text))
        try:
            return self._projector.processor(self._keys, config, tokenizer)
        except ImportError as error:
            raise ImportError(
                "Transformers' processor for pictures needs Pillow and torchvision. Install both, "
                "or pass with_tokenizer=False."
            ) from error

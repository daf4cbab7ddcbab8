"""Turns a prompt's images into what its decoder gets, with the model's own processor and tower."""

import io
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from hashlib import sha256
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...families.registry import family_of
from ...mixins import Mixin, extend
from ...runtime.media import Media, Span
from ..arguments import UnbuiltMasks, by_name, has_built_mask, unknown_argument

_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"
_MOST_PIXELS = 40_000_000
_PLAIN_ARGUMENTS = {"inputs_embeds", "attention_mask", "position_ids", "use_cache", "return_dict"}
_Watcher = Callable[[dict[str, Any]], None]
_watcher: ContextVar[_Watcher | None] = ContextVar("watcher", default=None)


class _Seen(Exception):
    """Ends a forward before its decoder runs."""


class _WatchedDecoder(Mixin, nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (watcher := _watcher.get()) is not None:
            watcher(by_name(type(self), args, kwargs) or {})
        return super().forward(*args, **kwargs)


@contextmanager
def watching_decoder(watcher: _Watcher | None) -> Iterator[None]:
    """It sees this thread's calls. A hook would send every thread's to the eager path."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def _is_by_token(name: str) -> bool:
    return name.endswith("token_type_ids")


def for_model(arguments: dict[str, Any], model: Any, length: int) -> dict[str, Any]:
    """A processor's outputs, for a prompt that goes on with text up to `length`."""

    def moved(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = F.pad(value, (0, length - value.shape[1])) if _is_by_token(name) else value
        return value.to(model.device, model.dtype if value.is_floating_point() else None)

    return {name: moved(name, value) for name, value in arguments.items()}


def _opened(data: bytes) -> Any:
    from PIL import Image, ImageOps

    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height <= _MOST_PIXELS:
            return ImageOps.exif_transpose(image).convert("RGB")
    except Image.DecompressionBombError:
        pass
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"An image is damaged, or is none of {', '.join(_FORMATS)}.") from error
    raise ValueError(f"An image has more than {_MOST_PIXELS:,} pixels. Make it smaller.")


class Images:
    def __init__(self, model: Any, processor: Any) -> None:
        """Make it before the model's plans, which its decoder's new class could outdate."""
        self._model, self._processor, self._lock = model, processor, threading.Lock()
        self._decoder, tokenizer = model.get_decoder(), processor.tokenizer
        extend(self._decoder, _WatchedDecoder)
        self.token = str(processor.image_token)
        """What a chat template writes for an image."""
        self._id, self._border = tokenizer.convert_tokens_to_ids(self.token), tokenizer.eos_token
        self.has_plan = True
        """Whether spans can go through the decoder's plan. If not, the model's forward runs."""
        # A chat sends its images again with every turn.
        self._read = lru_cache(maxsize=4)(self._read_anew)

    def __call__(
        self, ids: list[int], images: Sequence[bytes], room: int
    ) -> tuple[list[int], Media]:
        """With each image's tokens in its place. Raises if the prompt then passes `room`."""
        marks = [index for index, each in enumerate(ids) if each == self._id]
        if len(marks) != len(images):
            raise ValueError(
                f"The request has {len(images)} images, and its prompt has {len(marks)} places "
                f"for one ({self.token})."
            )
        head, rest = ids[: marks[-1] + 1], ids[marks[-1] + 1 :]
        with self._lock, torch.no_grad():
            head, media = self._read(tuple(head), tuple(images), room)
        return head + rest, media

    def _expanded(
        self, ids: Sequence[int], images: Sequence[bytes]
    ) -> tuple[list[int], list[range], dict[str, Any]]:
        """The processor gets no text of the prompt, which could spell its special tokens."""
        text, pictures = (self._border + self.token) * len(images), [*map(_opened, images)]
        try:
            given = self._processor(
                text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt"
            )
        except (ArithmeticError, IndexError, RuntimeError) as error:
            raise ValueError(f"The model's processor cannot take an image: {error}") from error
        own, border = given["input_ids"][0].tolist(), self._processor.tokenizer.eos_token_id
        runs = groupby(range(len(own)), lambda index: own[index] == border)
        parts = iter([list(run) for is_border, run in runs if not is_border])
        expanded, sources, spans = list[int](), list[int](), []
        for token in ids:
            part = next(parts) if token == self._id else []
            spans += [range(len(expanded), len(expanded) + len(part))] if part else []
            expanded += [own[index] for index in part] or [token]
            sources += part or [len(own)]
        arguments = {
            name: F.pad(value, (0, 1))[:, sources] if _is_by_token(name) else value
            for name, value in given.items()
            if name not in ("input_ids", "attention_mask")
        }
        return expanded, spans, arguments

    def _read_anew(
        self, marked: Sequence[int], images: Sequence[bytes], room: int
    ) -> tuple[list[int], Media]:
        ids, ranges, arguments = self._expanded(marked, images)
        if len(ids) > room:
            raise ValueError(
                f"This request is too long: with its images, the prompt has over {room} tokens. "
                "Send fewer or smaller ones."
            )
        call = self._decoders_call(ids, arguments) if self.has_plan else {}
        family, places = family_of(self._decoder), call.get("position_ids")
        own = family.layer_inputs_argument if family and family.layer_inputs else ""
        is_masked = has_built_mask(call) and not isinstance(call["attention_mask"], UnbuiltMasks)
        is_moved = (
            places is not None and places.ndim == 2 and places[0].tolist() != [*range(len(ids))]
        )
        if is_masked or is_moved or unknown_argument(call, _PLAIN_ARGUMENTS | {own}):
            # That is in the model's nature, so its tower need not run twice again.
            self.has_plan, call = False, {}

        def span(positions: range, image: bytes) -> Span:
            inputs = call.get("inputs_embeds"), call.get(own)
            parts = (
                x if x is None else x[:, positions.start : positions.stop].cpu().clone()
                for x in inputs
            )
            return Span(positions, sha256(image).digest(), *parts)

        spans = list(map(span, ranges, images))
        if call.get("inputs_embeds") is None:
            return ids, Media(spans, None, arguments)
        return ids, Media(spans, places.cpu() if places is not None and places.ndim == 3 else None)

    def _decoders_call(self, ids: list[int], arguments: dict[str, Any]) -> dict[str, Any]:
        model, call = self._model, dict[str, Any]()

        def stop(given: dict[str, Any]) -> None:
            call.update(given)
            raise _Seen

        with watching_decoder(stop), suppress(_Seen):
            tokens = torch.tensor([ids], device=model.device)
            model(input_ids=tokens, **for_model(arguments, model, len(ids)), use_cache=False)
        return call

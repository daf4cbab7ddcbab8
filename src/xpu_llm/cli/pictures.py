"""Pictures in messages, for vision-language models."""

from importlib.util import find_spec
from pathlib import Path
from textwrap import shorten
from typing import Any

from transformers import AutoModelForImageTextToText, AutoProcessor, ProcessorMixin

from ..loading.auto import LowBitAuto
from ..prompts import Message


class VisionModel(LowBitAuto):
    stock = AutoModelForImageTextToText


def _check_pillow() -> None:
    if not find_spec("PIL"):
        raise ValueError("A vision-language model needs Pillow. Run `pip install pillow`.")


def picture_at(path: str | Path) -> Any:
    _check_pillow()
    from PIL import Image, ImageOps

    try:
        with Image.open(Path(path).expanduser()) as picture:
            return ImageOps.exif_transpose(picture).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        why = getattr(error, "strerror", None) or error
        raise ValueError(f"{path} is no picture ({why}). Give a PNG or JPEG file.") from error


def checked_path(path: str | Path) -> str:
    """One that a saved chat can open from any folder."""
    picture_at(path)
    return str(Path(path).expanduser().absolute())


def load_processor(name: str, trust_remote_code: bool) -> Any:
    _check_pillow()
    problem = f"{name} has no processor for pictures. Name the original model with --tokenizer."
    try:
        processor = AutoProcessor.from_pretrained(name, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise ValueError(f"{problem} ({shorten(str(error), 300)})") from error
    if not isinstance(processor, ProcessorMixin):
        raise ValueError(problem)
    return processor


def _in_parts(message: Message) -> Message:
    parts = [{"type": "image", "image": picture_at(each)} for each in message.get("images", ())]
    rest = {key: value for key, value in message.items() if key != "images"}
    return rest | {"content": [*parts, {"type": "text", "text": message["content"]}]}


def processed(processor: Any, messages: list[Message], variables: dict[str, Any]) -> Any:
    """The arguments of `generate`. Special tokens in a message stay text."""
    parts, options = list(map(_in_parts, messages)), {"add_generation_prompt": True} | variables
    text = processor.apply_chat_template(parts, tokenize=False, **options)
    if messages[0]["role"] == "system" and messages[0]["content"].strip() not in text:
        raise ValueError("The model's chat template leaves out a system message.")
    options |= {"return_dict": True, "return_tensors": "pt", "sanitize_control_tokens": True}
    return processor.apply_chat_template(parts, tokenize=True, **options)

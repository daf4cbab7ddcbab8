"""The commands of a chat. One that raises has changed nothing."""

import json
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ..checkpoints.json_files import read_object
from .answer_settings import AnswerSettings
from .conversation import Conversation
from .pictures import checked_path
from .terminal import say, table

QUOTES = '"""'
END_KEY = "Ctrl-Z" if sys.platform == "win32" else "Ctrl-D"
ENDINGS = ("/bye", "/exit", "/quit")
_MARK = "xpu_llm_chat"
_HELP = [
    ("/set NAME VALUE", "change a setting, such as temperature, system or think"),
    ("/show", "show the settings"),
    ("/image FILE", "add a picture to the next message"),
    ("/save FILE", "save the chat and its settings"),
    ("/load FILE", "go on with a saved chat"),
    ("/clear", "start a new chat"),
    (f"/bye or {END_KEY}", "end the chat"),
    ("Ctrl-C", "stop an answer"),
    (f"{QUOTES}...{QUOTES}", "send several lines, or text that starts with /"),
]


def _unquoted(text: str) -> str:
    """A terminal quotes the path of a file that is dropped on it."""
    for quote in (QUOTES, '"', "'"):
        inner = text.removeprefix(quote).removesuffix(quote)
        if len(inner) == len(text) - 2 * len(quote) and (quote == QUOTES or quote not in inner):
            return inner
    return text


def _help(chat: Conversation, text: str) -> None:
    say(table(_HELP))


def _show(chat: Conversation, text: str) -> None:
    settings = chat.answerer.in_effect().items()
    say(table((name, "default" if value is None else str(value)) for name, value in settings))


def _set(chat: Conversation, text: str) -> None:
    # Ollama's spellings.
    text = {"think": "think on", "nothink": "think off"}.get(text, text.removeprefix("parameter"))
    if not text.strip():
        return _show(chat, "")
    name, value = [*text.split(maxsplit=1), ""][:2]
    settings = chat.answerer.settings
    # An unknown name is the first thing to tell.
    settings.with_text(name, "default")
    if not value:
        raise ValueError(f"Give a value, as in /set {name} VALUE, or /set {name} default.")
    chat.answerer.configure(settings.with_text(name, _unquoted(value)))
    say(f"Set {name}.")


def _check_sees(chat: Conversation) -> None:
    if not chat.answerer.prompter.processor:
        raise ValueError("For pictures, start the chat with --image FILE.")


def _image(chat: Conversation, text: str) -> None:
    _check_sees(chat)
    if not text:
        raise ValueError("Name a file, as in /image cat.jpg.")
    chat.pictures.append(checked_path(_unquoted(text)))
    say("The picture goes with your next message.")


def _clear(chat: Conversation, text: str) -> None:
    chat.turns, chat.pictures = [], []
    say("This is a new chat.")


def _path(text: str, command: str) -> Path:
    if not (path := Path(_unquoted(text)).expanduser()).name:
        raise ValueError(f"Name a file, as in {command} chat.json.")
    return path if path.suffix else path.with_suffix(".json")


def _saved(path: Path) -> dict[str, Any] | None:
    # The mark comes first, and the file may be gigabytes of something else.
    with path.open("rb") as file:
        is_marked = _MARK.encode() in file.read(256).replace(b"\0", b"")
    return read_object(path) if is_marked else None


def _save(chat: Conversation, text: str) -> None:
    path = _path(text, "/save")
    if path.exists() and not (path.is_file() and _saved(path)):
        raise ValueError(f"{path} exists, and is no saved chat. Choose another name.")
    settings = {k: v for k, v in vars(chat.answerer.settings).items() if v is not None}
    content = {_MARK: 1, "settings": settings, "messages": chat.turns}
    # A full disk must not cost the earlier save.
    staged = path.with_name(f".{uuid.uuid4().hex}.saving")
    try:
        staged.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")
        staged.replace(path)
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            staged.unlink()
    say(f"Saved the chat to {path}.")


def _is_turn(message: Any, role: str) -> bool:
    match message:
        case {"role": str(own), "content": str(), **rest} if own == role:
            pictures, reasoning = rest.pop("images", []), rest.pop("reasoning_content", "")
            are_paths = isinstance(pictures, list) and all(isinstance(p, str) for p in pictures)
            return are_paths and isinstance(reasoning, str) and not rest
    return False


def _load(chat: Conversation, text: str) -> None:
    path = _path(text, "/load")
    if not (path.is_file() and (saved := _saved(path))):
        raise ValueError(
            f"{path} is no chat that /save has written. For another model, start a new command."
        )
    turns, values, roles = saved.get("messages"), saved.get("settings"), ("user", "assistant")
    if not (
        isinstance(turns, list)
        and isinstance(values, dict)
        and len(turns) % 2 == 0
        and all(_is_turn(each, roles[index % 2]) for index, each in enumerate(turns))
    ):
        raise ValueError(f"{path} needs settings, and messages by the user and the model in turn.")
    for picture in (path for each in turns for path in each.get("images", ())):
        _check_sees(chat)
        checked_path(picture)
    settings = AnswerSettings()
    for name, value in values.items():
        settings = settings.with_text(name, str(value))
    # The context is a matter of this machine's memory and this model.
    chat.answerer.configure(replace(settings, max_model_len=chat.answerer.settings.max_model_len))
    chat.turns, chat.pictures = turns, []
    say(f"Loaded {len(turns)} messages from {path}.")


_COMMANDS: dict[str, Callable[[Conversation, str], None]] = {
    "/set": _set,
    "/show": _show,
    "/image": _image,
    "/save": _save,
    "/load": _load,
    "/clear": _clear,
    "/help": _help,
    "/?": _help,
}


def obey(chat: Conversation, name: str, text: str) -> None:
    if name not in _COMMANDS:
        near = get_close_matches(name, [*_COMMANDS, *ENDINGS], 1)
        raise ValueError(
            f"There is no command {name}.{f' Did you mean {near[0]}?' if near else ''} /? lists "
            f"them. To send it to the model, put {QUOTES} around it."
        )
    _COMMANDS[name](chat, text)

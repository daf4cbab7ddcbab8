"""Applies a chat template so that no message is lost, and none can forge a turn."""

import re
import secrets
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from .control_tokens import ControlTokens
from .habits import REASONING_KEYS, Habits, Message
from .length import check_length
from .tool_turns import CallWriter, fitted

# Templates look for markers such as `</think>` in these, which a model writes as added tokens.
_TRUSTED_ROLES = ("system", "developer", "assistant")
_INSTRUCTING_ROLES = ("system", "developer")
_TEXTS = ("content", *REASONING_KEYS)
# In place of a message's index.
_TOOLS = -1


def _developer_as_system(messages: list[Message]) -> list[Message]:
    """Neighbours become one, because many templates take only one system message."""
    if all(each["role"] != "developer" for each in messages):
        return messages
    merged: list[Message] = []
    for message in messages:
        if message["role"] not in _INSTRUCTING_ROLES:
            merged.append(message)
        elif merged and merged[-1]["role"] == "system":
            merged[-1]["content"] += f"\n\n{message['content']}"
        else:
            merged.append(message | {"role": "system"})
    return merged


def _with_instructions_moved(messages: list[Message], lost: Collection[int]) -> list[Message]:
    """To the last user's message, where Mistral's templates put them unless a tool has replied."""
    moved = [i for i in sorted(lost) if messages[i]["role"] in _INSTRUCTING_ROLES]
    users = [i for i, each in enumerate(messages) if each["role"] == "user"]
    if not (moved and users):
        return messages
    text = "\n\n".join(messages[i]["content"] for i in [*moved, users[-1]])
    return [
        each | {"content": text} if i == users[-1] else each
        for i, each in enumerate(messages)
        if i not in moved
    ]


def _as_plain_turns(messages: list[Message], start: int, joins_results: bool) -> list[Message]:
    """For a strict template: from `start` on, the user instructs, and no role speaks twice.

    With `joins_results`, what a user says straight after a tool's result becomes part of that.
    """
    merged: list[Message] = []
    for message in messages:
        last = merged[-1] if merged else {}
        if message["role"] in _INSTRUCTING_ROLES and len(merged) >= start:
            is_opening = len(merged) == 1 and last["role"] in _INSTRUCTING_ROLES
            message = message | {"role": last["role"] if is_opening else "user"}
        is_repeated = last.get("role") == message["role"] != "tool" and "tool_calls" not in last
        is_aside = joins_results and (last.get("role"), message["role"]) == ("tool", "user")
        if is_repeated or is_aside:
            texts = filter(None, [last["content"], message["content"]])
            merged[-1] = last | message | {"role": last["role"], "content": "\n\n".join(texts)}
        else:
            merged.append(message)
    return merged


class ChatEncoder:
    def __init__(self, tokenizer: Any, context: int | None) -> None:
        self._tokenizer, self._context = tokenizer, context
        self.habits = Habits(tokenizer)
        self._control = ControlTokens(tokenizer, self.habits.source)

    def encode(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        variables: dict[str, Any] | None = None,
        continues: bool = False,
        write_call: CallWriter | None = None,
    ) -> list[int]:
        """The prompt for an answer to `messages`, or one that `continues` the last of them.

        With `write_call`, tools and calls that the template has no place for become text. A
        template may raise whatever it likes.
        """
        variables, escaped = variables or {}, self._control.escaped
        if not self.habits.mentions("developer"):
            messages = _developer_as_system(messages)
        *_, text = self._accepted(messages, tools, variables, continues, write_call)
        check_length(self._tokenizer, text, self._context)
        given = list(map(self._escaped, messages)), escaped(tools), escaped(variables)
        (messages, tools, text), variables = self._accepted(*given, continues, write_call), given[2]
        if losses := self._losses(messages, tools, variables):
            messages = _with_instructions_moved(messages, losses.keys() - {_TOOLS})
            losses = self._losses(messages, tools, variables)
            text = self.habits.render(messages, tools, variables, continues)
        if losses:
            loss = next(iter(losses.values()))
            raise ValueError(f"The model's chat template leaves out {loss}.")
        # Again, since the template may have cut a message short at a token that it spells.
        check_length(self._tokenizer, self._control.unescaped(text), self._context)
        return self._control.encode(text)

    def _accepted(
        self,
        messages: list[Message],
        tools: Any,
        variables: dict[str, Any],
        continues: bool,
        write_call: CallWriter | None,
    ) -> tuple[list[Message], Any, str]:
        """The messages and tools in a form that the template takes, and its text for them."""
        messages, tools = fitted(messages, tools, self.habits, write_call)
        try:
            return messages, tools, self.habits.render(messages, tools, variables, continues)
        except TemplateError:
            for way in (1, False), (0, False), (1, True):
                with suppress(TemplateError):
                    plain = _as_plain_turns(messages, *way)
                    return plain, tools, self.habits.render(plain, tools, variables, continues)
            raise

    def _escaped(self, message: Message) -> Message:
        escaped, is_trusted = self._control.escaped, message["role"] in _TRUSTED_ROLES
        return {
            escaped(key): escaped(value, only_special=is_trusted and key in _TEXTS)
            for key, value in message.items()
        }

    def _losses(
        self, messages: list[Message], tools: Any, variables: dict[str, Any]
    ) -> dict[int, str]:
        """What the template passes over, by message. This tags each part, and looks for it."""
        secret, losses = f"{secrets.randbelow(10**12):012}", []

        def tagged(holder: dict[str, Any], key: str, index: int, loss: str) -> dict[str, Any]:
            losses.append((index, loss))
            return holder | {key: f"{holder[key]}{secret}{len(losses):07}"}

        def named(items: Any, field: str) -> Any:
            loss = f"`{field}`. Send none, or use a model that is tuned to call tools"
            return items and [
                each | {"function": tagged(each["function"], "name", _TOOLS, loss)}
                for each in items
            ]

        probes = []
        for index, message in enumerate(messages):
            if message.get("tool_calls"):
                message = message | {"tool_calls": named(message["tool_calls"], "tool_calls")}
            # A template may well drop an assistant's text, such as its earlier reasoning.
            if message["role"] != "assistant" and message["content"]:
                role = self._control.unescaped(message["role"])
                loss = f"a message of the role {role!r:.40}. Put its text in a user's message"
                message = tagged(message, "content", index, loss)
            probes.append(message)
        text = self.habits.render(probes, named(tools, "tools"), variables)
        found = set(map(int, re.findall(rf"{secret}(\d{{7}})", text)))
        return dict(loss for number, loss in enumerate(losses, 1) if number not in found)

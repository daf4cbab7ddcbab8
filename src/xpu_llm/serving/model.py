"""The served model as the APIs see it: from chats and texts to prompts, with their decoders."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, Literal

from jinja2 import TemplateError

from ..prompts import IMAGE, ChatEncoder, Message, encode_text
from ..runtime.constraints import Constraint
from .decoding import Decoder, Detokenizer, Part, Vocabulary
from .engine import Engine
from .engine_types import Job
from .styles import Form, Style
from .styles.lark import SPACE, Lark
from .styles.markers import Markers
from .styles.response_templates import TemplateReader
from .styles.schemas import Schema

Json = dict[str, Any]
# More than any marker that opens or closes reasoning takes.
_TAIL_TOKENS = 32
# For a template that has only low, medium and high.
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


@dataclass
class Chat:
    """What a request asks for, in no API's terms."""

    messages: list[Message]
    """One with images has their files under the key `IMAGE`."""
    tools: list[Json] = field(default_factory=list)
    """As templates take them."""
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: list[str] | None = None
    is_parallel: bool = True
    schema: Schema | None = None
    effort: str | None = None
    reasons: bool | None = None
    variables: Json = field(default_factory=dict)
    continues: bool = False
    """The answer goes on from the last message."""


@dataclass
class Prompt:
    ids: list[int]
    decoder: Callable[[], Decoder]
    constraint: Constraint | None = None
    images: list[bytes] = field(default_factory=list)
    is_parallel: bool = True
    echo: str | None = None
    """What an answer starts with. The answer to a text has this, if only as ""."""


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """For code that reads a client's JSON, which may have any shape."""
    try:
        yield
    except TemplateError as error:
        raise ValueError(f"The model's chat template refuses these messages: {error}") from error
    except (AttributeError, LookupError, RecursionError, TypeError) as error:
        raise ValueError(f"Cannot read {what}: {error!r:.200}") from error


def _schema_of(function: Json) -> Schema:
    root: Json = {"type": "object"} | (function.get("parameters") or {"properties": {}})
    # By the letter a schema allows any further key, but no tool expects one.
    if "properties" in root and not root.keys() & {
        "$ref",
        "anyOf",
        "oneOf",
        "allOf",
        "patternProperties",
    }:
        root.setdefault("additionalProperties", False)
    return Schema.of(root, function.get("strict") is True)


def _with_images_moved(messages: list[Message]) -> Iterator[Message]:
    """From tools' results, where few templates look for them, to a user's message after those."""
    for is_result, run in groupby(messages, lambda each: each["role"] == "tool"):
        count = 0
        for message in run:
            text, files = message["content"], message.get(IMAGE, ())
            count += len(files) * is_result
            kept = {key: each for key, each in message.items() if key != IMAGE}
            yield kept | {"content": text.replace(IMAGE, "")} if is_result else kept
        if count:
            yield {"role": "user", "content": IMAGE * count}


class ServedModel:
    def __init__(self, engine: Engine, name: str) -> None:
        self.engine, self.name, tokenizer = engine, name, engine.tokenizer
        self.vocabulary = Vocabulary(tokenizer)
        self._own_template = getattr(tokenizer, "response_template", None)
        self._encoder: ChatEncoder | None = None
        self.has_short_ids = False
        if tokenizer.chat_template and engine.generates:
            self._encoder = ChatEncoder(tokenizer, engine.longest)
            self._style = Style(tokenizer, self._encoder.habits, engine.model.config.model_type)
            self.has_short_ids = self._encoder.habits.needs_short_ids

    @property
    def names(self) -> list[str]:
        return [self.name, *self.engine.adapters]

    def summary(self) -> dict[str, str]:
        if self._encoder is None:
            return {}
        if self._own_template:
            return {"tools": "as the tokenizer's response template says"}
        if self._style.name is None and self._encoder.habits.has_tools:
            return {"tools": "in a style that is not known: unless forced, a call comes as text"}
        return {"tools": f"in the style of {self._style.name or 'Hermes'}"}

    def ids_of(self, text: str | list[int]) -> list[int]:
        engine = self.engine
        return (
            encode_text(engine.tokenizer, text, engine.longest) if isinstance(text, str) else text
        )

    def text_prompt(self, text: str | list[int], echoes: bool, schema: Schema | None) -> Prompt:
        ids, constraint = self.ids_of(text), None
        if schema:
            lark = Lark(Markers(self.engine.tokenizer, ()))
            constraint = Constraint("lark", lark.grammar(f"{SPACE} {lark.json(schema)}"))
        if echoes and not isinstance(text, str):
            text = self.vocabulary.backend.decode(ids, skip_special_tokens=False)
        decoder = partial(Detokenizer, self.vocabulary, continues=True)
        return Prompt(ids, decoder, constraint, echo=str(text) if echoes else "")

    @blaming("a message, a tool or a schema")
    def chat_prompt(self, chat: Chat) -> Prompt:
        if (encoder := self._encoder) is None:
            path = "completions" if self.engine.generates else "embeddings"
            raise ValueError(f"This model has no chat template. Use /v1/{path}.")
        if chat.continues and chat.messages[-1]["role"] != "assistant":
            raise ValueError("Only an assistant's message can be continued.")
        chat = replace(chat, tools=[]) if chat.tool_choice == "none" else chat
        style, tokenizer = self._style, self.engine.tokenizer
        images = [file for each in chat.messages for file in each.get(IMAGE, ())]
        if images and not self.engine.image_token:
            raise ValueError("This model takes only text. Leave out the images.")
        ids = encoder.encode(
            list(_with_images_moved(chat.messages)),
            chat.tools or None,
            self._variables(chat, encoder),
            chat.continues,
            style.calls.write if style.calls.can_write else None,
        )
        tail = self.vocabulary.backend.decode(ids[-_TAIL_TOKENS:], skip_special_tokens=False)
        start: Part = "content" if chat.continues else style.start_after(tail)
        if style.think and start == "reasoning" and False in (chat.reasons, chat.effort != "none"):
            # The template has no switch for it.
            tail, start = f"{style.think[1]}\n\n", "markup"
            ids = ids + tokenizer.encode(tail, add_special_tokens=False)
        tools = {each["function"]["name"]: _schema_of(each["function"]) for each in chat.tools}
        constraint = None
        if form := self._form(chat, tools):
            constraint = Constraint("lark", style.grammar(form, start, tail))
        decoder = partial(self._decoder, chat, ids, tools, start, constraint is not None)
        return Prompt(ids, decoder, constraint, images, chat.is_parallel)

    def count(self, chat: Chat) -> int:
        """The tokens of its prompt. Only the engine knows how many an image takes."""
        if not (prompt := self.chat_prompt(chat)).images:
            return len(prompt.ids)
        return self.engine.prepare([Job(prompt.ids, images=prompt.images)]).usage(0).prompt_tokens

    def _variables(self, chat: Chat, encoder: ChatEncoder) -> Json:
        options = inspect.signature(self.engine.tokenizer.apply_chat_template).parameters
        if taken := options.keys() & chat.variables.keys():
            raise ValueError(
                f"`chat_template_kwargs` is for the template's variables, not for `{min(taken)}`."
            )
        variables, reasons = Json(), chat.reasons
        if effort := chat.effort:
            is_known = encoder.habits.mentions(effort)
            variables["reasoning_effort"] = (
                effort if is_known else _NEAREST_EFFORT.get(effort, effort)
            )
            reasons = effort != "none" if reasons is None else reasons
        if reasons is not None:
            variables |= {"enable_thinking": reasons, "thinking": reasons}
        return variables | chat.variables

    def _form(self, chat: Chat, tools: dict[str, Schema]) -> Form | None:
        """None if the model is free."""
        names = list(tools) if chat.allowed_tools is None else chat.allowed_tools
        if unknown := set(names) - tools.keys():
            raise ValueError(f"`tool_choice` names {min(unknown)!r:.80}, which is not in `tools`.")
        must_call = chat.tool_choice == "required"
        if not names and (must_call or tools):
            raise ValueError("`tool_choice` needs a tool to choose. Give `tools`.")
        is_strict = len(set(names)) < len(tools) or any(each.is_strict for each in tools.values())
        # Calls in a style that is not known would be barred, or pass unchecked.
        is_known = self._style.name or not (self._encoder and self._encoder.habits.has_tools)
        if is_strict and not (must_call or chat.schema or is_known):
            raise ValueError(
                "This model's style of tool calls is not known, so it cannot be kept to `strict` "
                "or to some tools. Leave that out, or force a call with `tool_choice`."
            )
        if not (must_call or chat.schema or is_strict):
            return None
        if chat.continues and (must_call or chat.schema):
            raise ValueError("A message that is continued cannot be kept to a schema or a call.")
        return Form({name: tools[name] for name in names}, must_call, chat.is_parallel, chat.schema)

    def _decoder(
        self, chat: Chat, ids: list[int], tools: dict[str, Schema], start: Part, is_bound: bool
    ) -> Decoder:
        plain, style = Detokenizer(self.vocabulary, chat.continues), self._style
        if (own := self._own_template) and not is_bound:
            if chat.tool_choice == "none":
                own = own | {
                    "fields": {k: v for k, v in own["fields"].items() if k != "tool_calls"}
                }
            return TemplateReader(self.engine.tokenizer, own, ids, chat.tools or None, plain)
        # A client may have described its tools in a message.
        expects = (style.name or style.think) and chat.tool_choice != "none" and not chat.schema
        if tools or expects or style.think:
            return style.reader(plain, tools if tools or expects else None, start)
        return plain

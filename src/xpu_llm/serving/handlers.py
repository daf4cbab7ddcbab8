"""Transformers' handlers, which here refuse what they would otherwise ignore or fail on."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi.responses import JSONResponse
from jinja2 import TemplateError

from ..internals import serving as stock
from . import fields
from .engine import Request
from .sampling import Sampling
from .stops import before_stop, stops_of

_LENGTH_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


@contextmanager
def _blaming_the_messages() -> Iterator[None]:
    try:
        yield
    except TemplateError as error:
        raise ValueError(f"The model's chat template refuses these messages: {error}") from error
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"A message, a tool or a tool call is malformed: {error!r}") from error


class _Checked:
    rules: dict[str, fields.Rule]

    def _validate_request(self, body: dict[str, Any]) -> None:
        fields.check_fields(body, self.rules)

    def _check_prompt_length(self, engine: Any, inputs: Any) -> None:
        """The engine does, since it also knows the answer's length and the cache's size."""

    def _build_generation_kwargs(self, body: dict[str, Any], defaults: Any) -> dict[str, Any]:
        request = Request(Sampling.of(body, defaults), stops_of(body), "prompt" not in self.rules)
        length = next(filter(None, map(body.get, _LENGTH_FIELDS)), None)
        return {"request": request, "max_new_tokens": length}

    def render_messages(self, engine: Any, messages: list[Any], body: dict[str, Any]) -> Any:
        tokenizer = engine.processor
        if tokenizer.chat_template is None:
            raise ValueError("This model has no chat template. Use /v1/completions.")
        fields.check_messages(messages)
        options = inspect.signature(tokenizer.apply_chat_template).parameters
        if taken := options.keys() & (body.get("chat_template_kwargs") or {}).keys():
            raise ValueError(
                f"`chat_template_kwargs` is for the template's variables, not for `{min(taken)}`."
            )
        with _blaming_the_messages():
            return super().render_messages(engine, messages, body)  # type: ignore[misc]

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        response = await super().handle_request(body, request_id)  # type: ignore[misc]
        if body.get("stream") or not (stops := stops_of(body)):
            return response
        answer = json.loads(response.body)
        (choice,) = answer["choices"]
        holder, key = (choice["message"], "content") if "message" in choice else (choice, "text")
        holder[key] = before_stop(holder[key], stops)
        return JSONResponse(answer)


class ChatHandler(_Checked, stock.ChatHandler):
    rules = fields.CHAT


class CompletionHandler(_Checked, stock.CompletionHandler):
    rules = fields.COMPLETION


class ResponseHandler(_Checked, stock.ResponseHandler):
    rules = fields.RESPONSE

    def _normalize_input(self, body: dict[str, Any]) -> list[Any]:
        with _blaming_the_messages():
            return super()._normalize_input(body)

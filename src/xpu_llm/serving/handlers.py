"""Transformers' handlers, which here refuse what they would otherwise ignore or fail on."""

import inspect
import json
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from fastapi.responses import JSONResponse
from jinja2 import TemplateError

from ..internals import serving as stock
from ..prompts import Message, encode_text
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
    except (AttributeError, LookupError, RecursionError, TypeError) as error:
        raise ValueError(f"A message, a tool or a tool call is malformed: {error!r}") from error


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function") or call
    name, arguments = function["name"], function["arguments"]
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError as error:
            raise ValueError(f"The `arguments` of a tool call are not JSON: {error}") from error
    return call | {"function": function | {"name": name, "arguments": arguments}}


def _text_of(content: Any) -> str:
    return (
        " ".join(part["text"] for part in content) if isinstance(content, list) else content or ""
    )


def _for_a_template(message: dict[str, Any]) -> Message:
    """Transformers would keep only some keys, and no text beside a tool call."""
    whole = {key: value for key, value in message.items() if value is not None}
    if calls := whole.pop("tool_calls", None):
        whole["tool_calls"] = list(map(_with_parsed_arguments, calls))
    return whole | {"content": _text_of(message.get("content"))}


def _answer_texts(answer: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Where each endpoint's reply has its text: an object, and the key in it."""
    if "output" in answer:
        messages = (each for each in answer["output"] if each["type"] == "message")
        return [(part, "text") for each in messages for part in each["content"]]
    (choice,) = answer["choices"]
    return [(choice["message"], "content") if "message" in choice else (choice, "text")]


def _mark_if_cut(response: dict[str, Any], settings: dict[str, Any]) -> bool:
    """Transformers calls every response completed."""
    limit = settings["max_new_tokens"]
    if limit is None or response["usage"]["output_tokens"] < limit:
        return False
    response.update(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
    for item in response["output"]:
        if item["type"] == "message":
            item["status"] = "incomplete"
    return True


async def _with_true_ending(chunks: Any, settings: dict[str, Any]) -> AsyncIterator[str]:
    # Closing the stream is what cancels its request.
    async with aclosing(chunks):
        async for chunk in chunks:
            # The last event is a chunk of its own. In an answer's text, the quotes are escaped.
            if '"type":"response.completed"' in chunk:
                head, _, data = chunk.partition("data: ")
                if _mark_if_cut((event := json.loads(data))["response"], settings):
                    head = head.replace(event["type"], kind := "response.incomplete")
                    chunk = f"{head}data: {json.dumps(event | {'type': kind})}\n\n"
            yield chunk


class _Checked:
    rules: dict[str, fields.Rule]
    model_manager: Any

    def _validate_request(self, body: dict[str, Any]) -> None:
        fields.check_fields(body, self.rules)

    def _check_prompt_length(self, engine: Any, inputs: Any) -> None:
        """The engine does, since it also knows the answer's length and the cache's size."""

    def _build_generation_kwargs(self, body: dict[str, Any], defaults: Any) -> dict[str, Any]:
        is_chat = "prompt" not in self.rules
        request = Request(Sampling.of(body, defaults), stops_of(body, defaults), is_chat)
        length = next(filter(None, map(body.get, _LENGTH_FIELDS)), None)
        return {"request": request, "max_new_tokens": length}

    def render_messages(self, engine: Any, messages: list[Any], body: dict[str, Any]) -> Any:
        encoder, variables = engine.chat_encoder, body.get("chat_template_kwargs") or {}
        fields.check_messages(messages)
        options = inspect.signature(engine.processor.apply_chat_template).parameters
        if taken := options.keys() & variables.keys():
            raise ValueError(
                f"`chat_template_kwargs` is for the template's variables, not for `{min(taken)}`."
            )
        with _blaming_the_messages():
            tools = stock.nested_tools(body.get("tools"))
            return {
                "input_ids": encoder.encode([*map(_for_a_template, messages)], tools, variables)
            }

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        response = await super().handle_request(body, request_id)  # type: ignore[misc]
        stops = stops_of(body, self.model_manager.engine.generation_config)
        if body.get("stream") or not stops:
            return response
        answer = json.loads(response.body)
        for holder, key in _answer_texts(answer):
            holder[key] = before_stop(holder[key], stops)
        return JSONResponse(answer)


class ChatHandler(_Checked, stock.ChatHandler):
    rules = fields.CHAT


class CompletionHandler(_Checked, stock.CompletionHandler):
    rules = fields.COMPLETION

    async def run_in_thread(self, tokenizer: Any, *texts: str, **options: Any) -> Any:
        """Transformers' handler calls this only to tokenize the prompt."""
        (prompt,), longest = texts, self.model_manager.engine.facts.longest
        return {"input_ids": await super().run_in_thread(encode_text, tokenizer, prompt, longest)}


class ResponseHandler(_Checked, stock.ResponseHandler):
    rules = fields.RESPONSE

    def _streaming(
        self, request_id: str, engine: Any, body: Any, inputs: Any, settings: Any
    ) -> Any:
        response = super()._streaming(request_id, engine, body, inputs, settings)
        response.body_iterator = _with_true_ending(response.body_iterator, settings)
        return response

    async def _non_streaming(
        self, request_id: str, engine: Any, body: Any, inputs: Any, settings: Any
    ) -> Any:
        response = await super()._non_streaming(request_id, engine, body, inputs, settings)
        _mark_if_cut(answer := json.loads(response.body), settings)
        return JSONResponse(answer)

    def _normalize_input(self, body: dict[str, Any]) -> list[Any]:
        with _blaming_the_messages():
            # Transformers would put the instructions in place of a system message.
            messages = super()._normalize_input(body | {"instructions": None})
            if not (instructions := body.get("instructions")):
                return messages
            if messages and messages[0]["role"] == "system":
                fields.check_messages(messages)
                instructions += f"\n\n{_text_of(messages.pop(0)['content'])}"
            return [{"role": "system", "content": instructions}, *messages]

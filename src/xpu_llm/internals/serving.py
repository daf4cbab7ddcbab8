"""The parts of Transformers' server that it does not export.

tests/serving/ fails when one moves, and covers the methods that `xpu_llm.serving` overrides.
Import this only after `serving.check_installation()`.
"""

import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tokenizers.decoders import DecodeStream
from transformers.cli.serving import chat_completion, completion, model_manager, response, server
from transformers.cli.serving import utils as shared

ChatHandler: Any = chat_completion.ChatCompletionHandler
CompletionHandler: Any = completion.CompletionHandler
ResponseHandler: Any = response.ResponseHandler
EngineClient: Any = model_manager.EngineClient
ModelManager: Any = model_manager.ModelManager
GenerationState: Any = shared.GenerationState
SerialRunner: Any = shared.GenerateRunner
EngineDeadError: Any = shared.EngineDeadError
StreamError: Any = shared._StreamError
build_server: Any = server.build_server
build_response_parser: Any = shared.build_response_parser
canonical_model_id: Any = shared.canonical_model_id
nested_tools: Any = shared.BaseHandler._normalize_tools
set_log_level: Any = shared.set_serve_log_level


def use_runner(factory: Callable[..., Any]) -> None:
    """Only for the model's own process, whose loop takes no other hint of which runner to make."""
    model_manager.CBGenerateRunner = factory


def omit_loading_tracebacks(*errors: type[BaseException]) -> None:
    """The model's process logs one, and also hands the message to the process that started it."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return not (record.exc_info and isinstance(record.exc_info[1], errors))

    model_manager.logger.addFilter(is_wanted)


def can_stream(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "_tokenizer")


def filter_stream(streamer: Any, wrap: Callable[[Any], Any]) -> None:
    """`wrap` gets the queue that the streamer's text goes to, and gives what stands in for it."""
    streamer._queue = wrap(streamer._queue)


def decode_stream_after(streamer: Any, ids: list[int]) -> None:
    streamer._decode_stream = DecodeStream(ids, skip_special_tokens=True)


def usual_response_template(model_type: str) -> dict[str, Any] | None:
    """How Transformers parses the answers of this type, if the tokenizer does not say."""
    return shared.get_response_template(None, SimpleNamespace(model_type=model_type))

"""Puts Transformers' server together, and runs it."""

import logging
import socket
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import uvicorn

from ..internals import serving as stock
from . import Limits
from .engine import OneModel
from .guards import BodyLimit, HostCheck, error_reply
from .handlers import ChatHandler, CompletionHandler, ResponseHandler
from .worker import Loader

# These need another kind of model, or let any client unload this one.
_UNSERVED = ("/v1/systemone", "/v1/audio/transcriptions", "/reset")


class _Server(uvicorn.Server):
    def __init__(self, models: OneModel, hosts: Sequence[str] | None) -> None:
        super().__init__(uvicorn.Config(app_of(models, hosts)))
        self._models = models

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._models.is_dead

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # First, or uvicorn would wait for every answer to end.
        self._models.shutdown()
        await super().shutdown(sockets)


def start_model(load: Callable[[], tuple[Any, Any]], name: str, limits: Limits) -> OneModel:
    """`load` gives a model and its tokenizer. It is pickled, and called in a new process."""
    # Always batching, as far as Transformers knows: the worker decides once it has the model.
    state = stock.GenerationState(continuous_batching=True, max_model_len=limits.request_tokens)
    try:
        return OneModel(Loader(load, limits), state, force_model=name)
    except RuntimeError as error:
        raise ValueError(f"Cannot serve {name}. {' '.join(str(error).split())}") from error


def _error(status: int, request: Any, error: Exception) -> Any:
    return error_reply(status, str(error))


def app_of(models: OneModel, hosts: Sequence[str] | None = ()) -> Any:
    """It answers for `localhost`, addresses and the names in `hosts`, or with None for any."""
    kinds = ChatHandler, CompletionHandler, ResponseHandler
    handlers = (kind(models, models.generation_state) for kind in kinds)
    app = stock.build_server(models, *handlers, None, None)
    app.router.routes[:] = [route for route in app.router.routes if route.path not in _UNSERVED]
    app.add_exception_handler(ValueError, partial(_error, 400))
    # The model's process has logged the traceback, if there is one.
    app.add_exception_handler(RuntimeError, partial(_error, 500))
    app.add_middleware(BodyLimit)
    if hosts is not None:
        app.add_middleware(HostCheck, names=hosts)
    return app


def serve(
    load: Callable[[], tuple[Any, Any]],
    name: str,
    limits: Limits,
    listener: socket.socket,
    hosts: Sequence[str] | None,
) -> None:
    """Until a signal, or until the model's process dies, which raises."""
    stock.set_log_level(logging.INFO)
    models = start_model(load, name, limits)
    try:
        server, (host, port, *_) = _Server(models, hosts), listener.getsockname()
        address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        print(f"{models.engine.facts.summary}\n\nServing {name} at {address}/v1", flush=True)
        server.run([listener])
    finally:
        models.shutdown()
    if models.is_dead:
        raise ValueError(f"The server stopped. {models.engine.fatal_error}")

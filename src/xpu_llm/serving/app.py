"""The routes, and the HTTP server that runs them."""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import aclosing
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ..prompts import PromptTooLongError
from .answer import Answers
from .apis import APIS, COUNTING, Body, EmbeddingBody
from .apis.base import Reply
from .engine_types import EngineError
from .events import Event, joined
from .guards import Access, error_reply, guarded, json_reply, read_body
from .metrics import NOTE, Metrics
from .model import Json, ServedModel

logger = logging.getLogger(__name__)
# A long prompt or tool call can take minutes, and clients and proxies give up on a silent stream.
_KEEP_ALIVE_SECONDS = 10.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # For nginx.
    (b"x-accel-buffering", b"no"),
]
# nginx's status for a client that has left.
_LEFT = 499


async def _unless_left(request: Request, work: Coroutine[Any, Any, Any]) -> Any:
    # Once the body has been read, the only message left is that the client has gone.
    task, leaving = asyncio.create_task(work), asyncio.create_task(request.receive())
    try:
        await asyncio.wait([task, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise HTTPException(_LEFT, "The client has left.")
        return task.result()
    finally:
        task.cancel(), leaving.cancel()


async def _stream(send: Any, reply: Reply, answers: Answers) -> None:
    has_written = False

    async def write(text: str) -> None:
        nonlocal has_written
        has_written = True
        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

    async def keep_alive() -> None:
        nonlocal has_written
        while not answers.have_ended:
            if not has_written:
                await write(reply.keep_alive())
            has_written = False
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    await write("".join(reply.start()))
    pings = asyncio.create_task(keep_alive())
    try:
        async with aclosing(answers.run(streams=True)) as batches:
            async for batch in batches:
                await write("".join(chunk for each in batch for chunk in reply.add(*each)))
    except Exception as error:
        if not isinstance(error, EngineError):
            logger.exception("A stream has failed.")
        await write("".join(reply.fail(str(error))))
    finally:
        pings.cancel()


async def _whole(reply: Reply, answers: Answers) -> Any:
    events: list[list[Event]] = [[] for _ in range(len(answers))]
    async with aclosing(answers.run(streams=False)) as batches:
        async for batch in batches:
            for index, event in batch:
                events[index].append(event)
    # With many scores, this would hold up every stream.
    return await asyncio.to_thread(lambda: json_reply(reply.whole([[*joined(e)] for e in events])))


class _Endpoint:
    """An ASGI application, so that a request counts as under way until its stream has ended."""

    def __init__(self, routes: "_Routes", handle: Callable[..., Awaitable[Any]]) -> None:
        self._routes, self._handle = routes, handle

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        request, routes = Request(scope, receive), self._routes
        engine = routes.model.engine
        if routes.under_way - engine.stats().running >= routes.queue:
            message = f"{routes.queue} requests wait already. Try again, or raise --max-queue."
            raise HTTPException(429, message, {"Retry-After": "1"})
        routes.under_way += 1
        try:
            reply = await self._handle(request, await read_body(request), send)
        except ValueError as error:
            reply = error_reply(
                request, 400, str(error), None, isinstance(error, PromptTooLongError)
            )
        except EngineError as error:
            reply = error_reply(request, 503 if engine.is_stopped else 500, str(error))
        finally:
            routes.under_way -= 1
        if reply:
            await reply(scope, receive, send)


class _Routes:
    def __init__(self, model: ServedModel, queue: int) -> None:
        self.model, self.queue, self.under_way = model, queue, 0
        self.posts = {path: partial(self._answer, api) for path, api in APIS.items()}
        self.posts |= {path: partial(self._count, api) for path, api in COUNTING.items()}
        self.posts["/v1/embeddings"] = partial(self._embed)
        self.metrics = Metrics(model.engine.stats, {*self.posts, "/v1/models"})
        self._started = int(time.time())

    async def _answer(self, api: type[Body], request: Request, data: bytearray, send: Any) -> Any:
        def prepare() -> tuple[bool, Answers, Reply]:
            body = api.read(data, self.model)
            answers = body.answers(self.model)
            return body.stream, answers, body.reply(body.model or self.model.name, answers)

        streams, answers, reply = await asyncio.to_thread(prepare)
        ending = ""
        try:
            if not streams:
                return await _unless_left(request, _whole(reply, answers))
            await _unless_left(request, _stream(send, reply, answers))
            await send({"type": "http.response.body"})
        except HTTPException:
            ending = ", and the client has left"
            return None if streams else Response(status_code=_LEFT)
        finally:
            request.scope[NOTE] = self.metrics.record(answers.usages(), answers.job.n) + ending

    async def _count(self, api: Any, request: Request, data: bytearray, send: Any) -> Any:
        count = await asyncio.to_thread(lambda: self.model.count(api.read(data, self.model).chat()))
        kind = {"object": "response.input_tokens"} if "responses" in request.scope["path"] else {}
        return json_reply({"input_tokens": count} | kind)

    async def _embed(self, request: Request, data: bytearray, send: Any) -> Any:
        model = self.model
        body = await asyncio.to_thread(EmbeddingBody.read, data, model)
        texts = await asyncio.to_thread(lambda: list(map(model.ids_of, body.input)))
        vectors = await _unless_left(request, model.engine.embed(texts, body.adapter(model)))
        name, count = body.model or model.name, sum(map(len, texts))
        request.scope[NOTE] = f"{len(texts)} texts, {count} tokens"
        return await asyncio.to_thread(lambda: json_reply(body.reply(name, vectors, count)))

    def card(self, name: str) -> Json:
        """It has OpenAI's fields and Anthropic's, and the one that clients know from vLLM."""
        if name not in self.model.names:
            raise HTTPException(404, f"This server has no model {name!r:.80}. See /v1/models.")
        longest, date = self.model.engine.longest, time.gmtime(self._started)
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "xpu-llm",
            "type": "model",
            "display_name": name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", date),
            "lifecycle": "active",
            "max_input_tokens": longest,
            "max_model_len": longest,
        }


async def _error_reply(request: Request, error: Any) -> Any:
    if not hasattr(error, "status_code"):
        return error_reply(
            request, 500, f"The server has a fault, which its log shows: {error!r:.200}"
        )
    message = error.detail
    if not isinstance(error, HTTPException):
        asked = f"{request.method} {request.scope['path']:.80}"
        message += (
            f": {asked}. OpenAI's clients need a base URL that ends in /v1, and Anthropic's not."
        )
    return error_reply(request, error.status_code, message, error.headers)


def app_of(model: ServedModel, access: Access) -> Any:
    handlers: Any = dict.fromkeys([404, 405, HTTPException, Exception], _error_reply)
    app = FastAPI(openapi_url=None, exception_handlers=handlers)
    routes = _Routes(model, access.queue)
    for path, handle in routes.posts.items():
        app.add_route(path, _Endpoint(routes, handle), ["POST"])

    @app.get("/v1/models")
    async def models() -> Any:
        first, last, cards = model.names[0], model.names[-1], list(map(routes.card, model.names))
        return {
            "object": "list",
            "data": cards,
            "has_more": False,
            "first_id": first,
            "last_id": last,
        }

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Any:
        return routes.card(name)

    @app.get("/health")
    async def health() -> Any:
        if error := model.engine.fatal_error:
            raise HTTPException(503, f"The server has stopped. {error}")
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Any:
        return Response(routes.metrics.page(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return routes.metrics.around(guarded(app, access))


class Server(uvicorn.Server):
    def __init__(self, model: ServedModel, access: Access) -> None:
        super().__init__(uvicorn.Config(app_of(model, access), access_log=False))
        self._engine = model.engine

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        """Until a signal, or until the scheduler fails, which raises."""
        super().run(sockets)
        if error := self._engine.fatal_error:
            raise ValueError(f"The server stopped. Batching failed: {error}") from error

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._engine.fatal_error is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # First, or uvicorn would wait for every answer to end.
        self._engine.stop()
        await super().shutdown(sockets)

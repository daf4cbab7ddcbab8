"""The routes, and the HTTP server that runs them."""

import asyncio
import logging
import socket
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, StreamingResponse

from .answer import Answer, AnswerError
from .apis import APIS
from .apis.base import Body, Reply
from .events import Event, joined
from .guards import HostCheck, error_reply, read_body
from .texts import Engine

logger = logging.getLogger(__name__)
_Batches = AsyncGenerator[list[Event], None]


class _EventStream(StreamingResponse):
    media_type = "text/event-stream"

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        # When the client leaves, Starlette only stops reading.
        async with aclosing(self.body_iterator):
            await super().__call__(scope, receive, send)


async def _chunks(reply: Reply, batches: _Batches) -> AsyncGenerator[str, None]:
    async with aclosing(batches):
        yield "".join(reply.start())
        try:
            async for events in batches:
                yield "".join(chunk for event in events for chunk in reply.add(event))
        except Exception as error:
            if not isinstance(error, AnswerError):
                logger.exception("A stream has failed.")
            yield "".join(reply.fail(str(error)))


async def _all_events(request: Request, batches: _Batches) -> list[Event]:
    async def gather() -> list[Event]:
        return list(joined([event async for events in batches for event in events]))

    # Once the body has been read, the only message left is that the client has gone.
    tasks = asyncio.create_task(gather()), asyncio.create_task(request.receive())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not tasks[0].done():
            raise HTTPException(400, "The client has left.")
        return tasks[0].result()
    finally:
        for task in tasks:
            task.cancel()


def _endpoint(api: type[Body], engine: Engine, name: str) -> Any:
    def prepare(data: bytearray) -> tuple[Body, Answer]:
        body = api.read(data)
        if body.model not in (None, name):
            raise ValueError(f"This server is pinned to {name!r}, and has no {body.model!r:.80}.")
        return body, engine.prepare(body.job(engine))

    async def endpoint(request: Request) -> Any:
        try:
            body, answer = await asyncio.to_thread(prepare, await read_body(request))
        except ValueError as error:
            return error_reply(400, str(error))
        reply, batches = body.reply(name), engine.run(answer, body.stream)
        if body.stream:
            return _EventStream(_chunks(reply, batches))
        try:
            return JSONResponse(reply.whole(await _all_events(request, batches)))
        except AnswerError as error:
            return error_reply(503 if engine.is_stopped else 500, str(error))

    return endpoint


async def _error_reply(request: Request, error: Any) -> Any:
    if hasattr(error, "status_code"):
        return error_reply(error.status_code, error.detail, error.headers)
    return error_reply(500, f"The server has a fault, which its log shows: {error!r:.200}")


def app_of(engine: Engine, name: str, hosts: Sequence[str] | None = ()) -> Any:
    """It answers for `localhost`, addresses and the names in `hosts`, or with None for any."""
    handlers = dict.fromkeys([404, 405, HTTPException, Exception], _error_reply)
    app = FastAPI(openapi_url=None, exception_handlers=handlers)
    for path, api in APIS.items():
        app.post(path)(_endpoint(api, engine, name))

    @app.get("/v1/models")
    async def models() -> Any:
        model = {"id": name, "object": "model", "created": 0, "owned_by": "xpu-llm"}
        return {"object": "list", "data": [model]}

    @app.get("/health")
    async def health() -> Any:
        if error := engine.manager.fatal_error:
            return error_reply(503, f"The server has stopped. {error}")
        return {"status": "ok"}

    if hosts is not None:
        app.add_middleware(HostCheck, names=hosts)
    return app


class Server(uvicorn.Server):
    def __init__(self, engine: Engine, name: str, hosts: Sequence[str] | None) -> None:
        super().__init__(uvicorn.Config(app_of(engine, name, hosts)))
        self._engine = engine

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        """Until a signal, or until the scheduler fails, which raises."""
        super().run(sockets)
        if error := self._engine.manager.fatal_error:
            raise ValueError(f"The server stopped. Batching failed: {error}") from error

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._engine.manager.fatal_error is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # First, or uvicorn would wait for every answer to end.
        self._engine.stop()
        await super().shutdown(sockets)

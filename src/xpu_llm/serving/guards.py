"""Refuses a request for another host, or one that is too large, before anything parses it."""

import ipaddress
from collections.abc import Collection
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from fastapi.responses import JSONResponse

_BODY_MIB = 16


def error_reply(status: int, message: str) -> Any:
    """In OpenAI's form. Its client leaves the message out of one in Transformers' form."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    return JSONResponse({"error": {"message": message, "type": kind}}, status)


def _header(scope: Any, name: bytes) -> str:
    return dict(scope["headers"]).get(name, b"").decode("latin-1")


class HostCheck:
    """A web page can point its own name at this machine, and then read what the server says.

    Starlette's check would name neither the cause nor the remedy.
    """

    def __init__(self, app: Any, names: Collection[str]) -> None:
        self._app, self._names = app, {"localhost", *map(str.lower, names)}

    def _is_ours(self, host: str) -> bool:
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            # Only a name can be pointed elsewhere.
            return name in self._names or bool(ipaddress.ip_address(name))
        return False

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http" or self._is_ours(host := _header(scope, b"host")):
            return await self._app(scope, receive, send)
        message = (
            f"This server does not answer for the host {host!r:.80}. If that is your proxy's, "
            "name it with --allowed-host."
        )
        await error_reply(403, message)(scope, receive, send)


class BodyLimit:
    """Reads the body itself, since Transformers' middleware queues all that a client sends."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        stated, body = int(_header(scope, b"content-length") or 0), bytearray()
        has_more = True
        while max(stated, len(body)) <= _BODY_MIB << 20:
            if not has_more:
                return await self._app(scope, _replaying(body, receive), send)
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            has_more = message.get("more_body", False)
        refusal = f"The request is over the limit of {_BODY_MIB} MiB. Shorten the prompt."
        await error_reply(413, refusal)(scope, receive, send)


def _replaying(body: bytearray, receive: Any) -> Any:
    waiting = [{"type": "http.request", "body": bytes(body)}]
    body.clear()

    async def replay() -> Any:
        return waiting.pop() if waiting else await receive()

    return replay

"""Refuses a request for another host, or one that is too large, before anything parses it."""

import ipaddress
from collections.abc import Collection
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse

from .apis.base import error_of

_BODY_MIB = 16


def error_reply(status: int, message: str, headers: Any = None) -> Any:
    return JSONResponse(error_of(status, message), status, headers)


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
        host = dict(scope.get("headers", ())).get(b"host", b"").decode("latin-1")
        if scope["type"] != "http" or self._is_ours(host):
            return await self._app(scope, receive, send)
        message = (
            f"This server does not answer for the host {host!r:.80}. If that is your proxy's, "
            "name it with --allowed-host."
        )
        await error_reply(403, message)(scope, receive, send)


async def read_body(request: Request) -> bytearray:
    # A web page can post any other type without the browser asking the server first.
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind != "application/json":
        raise HTTPException(415, "Send the request as JSON, with Content-Type: application/json.")
    stated, body = int(request.headers.get("content-length", 0)), bytearray()
    has_more = True
    while max(stated, len(body)) <= _BODY_MIB << 20:
        if not has_more:
            return body
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise HTTPException(400, "The client has left.")
        body += message.get("body", b"")
        has_more = message.get("more_body", False)
    raise HTTPException(
        413, f"The request is over the limit of {_BODY_MIB} MiB. Shorten the prompt."
    )

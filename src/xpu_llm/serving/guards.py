"""Refuses a request from the wrong place, without a key, or too large, before it is parsed."""

import hmac
import ipaddress
import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from fastapi import HTTPException, Request, Response
from fastapi.middleware.cors import CORSMiddleware

from .apis.errors import anthropic_error, openai_error
from .metrics import NOTE

_BODY_MIB = 16


@dataclass(frozen=True)
class Access:
    hosts: Collection[str] | None = ()
    """Names that it answers for, besides `localhost` and addresses. With None, any."""
    origins: Collection[str] = ()
    """Of the web pages that may use it."""
    keys: Collection[str] = ()
    queue: int = 256
    """The most requests that wait for their turn."""


def json_reply(data: Any, status: int = 200, headers: Any = None) -> Any:
    return Response(json.dumps(data), status, headers, "application/json")


def error_reply(
    request: Request, status: int, message: str, headers: Any = None, is_too_long: bool = False
) -> Any:
    """In the form of the API that it was for."""
    request.scope[NOTE] = message
    is_anthropic = request.scope["path"].startswith("/v1/messages")
    form = (
        anthropic_error if is_anthropic or "anthropic-version" in request.headers else openai_error
    )
    return json_reply(form(status, message, is_too_long), status, headers)


def _host_refusal(request: Request, access: Access) -> Any:
    """A web page can point its own name at this machine, and then read what the server says."""
    host = request.headers.get("host", "")
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        if access.hosts is None or name in {"localhost", *map(str.lower, access.hosts)}:
            return None
        # Only a name can be pointed elsewhere.
        ipaddress.ip_address(name)
        return None
    remedy = "If that is your proxy's, name it with --allowed-host."
    return error_reply(
        request, 403, f"This server does not answer for the host {host!r:.80}. {remedy}"
    )


def _origin_refusal(request: Request, access: Access) -> Any:
    """A browser asks first. Other programs, which may also send an origin, do not."""
    origin = request.headers.get("origin")
    if request.method != "OPTIONS" or not origin or {origin, "*"} & set(access.origins):
        return None
    remedy = "If you trust it, name it with --allowed-origin."
    return error_reply(request, 403, f"No page of {origin!r:.80} may use this server. {remedy}")


def _key_refusal(request: Request, access: Access) -> Any:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    given = [request.headers.get("x-api-key", ""), bearer.strip() * (scheme.lower() == "bearer")]
    pairs = ((each.encode("latin-1"), key.encode()) for each in given for key in access.keys)
    if not access.keys or request.scope["path"] == "/health":
        return None
    if any(hmac.compare_digest(*each) for each in pairs):
        return None
    message = "The API key is missing or wrong. Send the one that --api-key has set."
    return error_reply(request, 401, message, {"WWW-Authenticate": "Bearer"})


def guarded(app: Any, access: Access) -> Any:
    def behind(inner: Any, refusal: Any) -> Any:
        async def check(scope: Any, receive: Any, send: Any) -> None:
            reply = refusal(Request(scope), access) if scope["type"] == "http" else None
            await (reply or inner)(scope, receive, send)

        return check

    app = behind(app, _key_refusal)
    if access.origins:
        # Around the key's check, since a browser asks without the key, and must read the refusal.
        allowed = {"allow_methods": ["*"], "allow_headers": ["*"], "allow_private_network": True}
        app = CORSMiddleware(app, list(access.origins), **allowed)
    return behind(behind(app, _origin_refusal), _host_refusal)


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
        413,
        f"The request is over the limit of {_BODY_MIB} MiB. Shorten the prompt, or shrink images.",
    )

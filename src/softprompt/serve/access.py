"""Turn a request away before its body is read, if it has no right to the model or is too large."""

import asyncio
import ipaddress
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from softprompt.serve.limits import RequestError

BODY_SECONDS = 10


def is_loopback(host: str | None) -> bool:
    """Whether only this machine can reach the host."""
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


class AccessMiddleware:
    """Checks a request's key or origin, its size, and the time that its body takes."""

    def __init__(self, app: ASGIApp, api_key: str | None, body_bytes: int) -> None:
        self.app = app
        self.api_key = api_key
        self.body_bytes = body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        deadline: float | None = asyncio.get_running_loop().time() + BODY_SECONDS

        async def receive_in_time() -> Message:
            """A client that stalls in mid-body would otherwise hold up a shutdown for ever."""
            nonlocal deadline
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"The body took over {BODY_SECONDS} seconds") from None
            if not message.get("more_body"):
                deadline = None
            return message

        error = self._check(scope)
        respond = self.app if error is None else error.response()
        await respond(scope, receive_in_time, send)

    def _check(self, scope: Scope) -> RequestError | None:
        headers = Headers(scope=scope)
        if self.api_key:
            if not _has_key(headers, self.api_key) and scope["path"] != "/health":
                return RequestError(401, "Send the server's key, as `Authorization: Bearer KEY`.")
        elif not _is_local(scope, headers):
            return RequestError(
                403, "Without an API key, only programs on this machine are answered."
            )
        if "transfer-encoding" in headers:
            return RequestError(411, "Send the body whole, with a Content-Length.")
        size = int(headers.get("content-length", 0))
        if size > self.body_bytes:
            return RequestError(
                413, f"The body has {size:,} bytes, and the limit is {self.body_bytes:,}. Split it."
            )
        return None


def _has_key(headers: Headers, api_key: str) -> bool:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    matches = secrets.compare_digest(key.encode("latin-1"), api_key.encode())
    return matches and scheme.lower() == "bearer"


def _is_local(scope: Scope, headers: Headers) -> bool:
    """A web page can make a browser call loopback, but can't hide its own host or origin."""
    with suppress(ValueError):
        urls = ["//" + headers.get("host", ""), *headers.getlist("origin")]
        client = (scope.get("client") or ["localhost"])[0]
        return all(map(is_loopback, [client, *(urlsplit(url).hostname for url in urls)]))
    return False

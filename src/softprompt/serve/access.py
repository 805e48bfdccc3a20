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
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


class AccessMiddleware:
    def __init__(self, app: ASGIApp, api_key: str | None, body_bytes: int) -> None:
        self.app, self.api_key, self.body_bytes = app, api_key, body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._check(scope) if scope["type"] == "http" else None
        deadline: float | None = asyncio.get_running_loop().time() + BODY_SECONDS

        async def promptly() -> Message:
            """Or a client that stalls in mid-body would hold up a shutdown for ever."""
            nonlocal deadline
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"The body took over {BODY_SECONDS} seconds") from None
            deadline = deadline if message.get("more_body") else None
            return message

        await (refusal.response() if refusal else self.app)(scope, promptly, send)

    def _check(self, scope: Scope) -> RequestError | None:
        headers = Headers(scope=scope)
        if self.api_key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            right = secrets.compare_digest(key.encode("latin-1"), self.api_key.encode())
            if not (right and scheme.lower() == "bearer") and scope["path"] != "/health":
                return RequestError(401, "Send the server's key, as `Authorization: Bearer KEY`.")
        elif not _is_local(scope, headers):
            return RequestError(
                403, "Without an API key, only programs on this machine are answered."
            )
        if "transfer-encoding" in headers:
            return RequestError(411, "Send the body whole, with a Content-Length.")
        if (size := int(headers.get("content-length", 0))) > self.body_bytes:
            return RequestError(
                413, f"The body has {size:,} bytes, and the limit is {self.body_bytes:,}. Split it."
            )
        return None


def _is_local(scope: Scope, headers: Headers) -> bool:
    """A web page can make a browser call loopback, but can't hide its own host or origin."""
    with suppress(ValueError):
        urls = ["//" + headers.get("host", ""), *headers.getlist("origin")]
        client = (scope.get("client") or ["localhost"])[0]
        return all(map(is_loopback, [client, *(urlsplit(url).hostname for url in urls)]))
    return False

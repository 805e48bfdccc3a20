"""The socket, and the uvicorn server that answers on it."""

import asyncio
import os
import socket
from typing import cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from softprompt.errors import SoftpromptError

STALLED_READER_SECONDS = 15.0


def bind(host: str, port: int) -> socket.socket:
    """Return a socket that is bound to the address, but doesn't listen yet."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            "127.0.0.1" if host == "localhost" else host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        # This lets a server restart at once. On Windows it would let two share one port.
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise SoftpromptError(
            f"Can't listen on {host}, port {port}: {error.strerror}. Choose another."
        ) from error
    return listener


def create_server(app: ASGIApp) -> uvicorn.Server:
    """A server that, when it is told to stop, first finishes the requests that it has accepted."""
    config = uvicorn.Config(
        app, http=_HTTPProtocol, log_level="warning", proxy_headers=False, ws="none"
    )
    return uvicorn.Server(config)


class _HTTPProtocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """Drops a client that has stopped reading, which would hold its rows and block a shutdown."""

    _stall_check: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        # Any byte that can't be sent then pauses writing, even among a response's last few.
        cast(asyncio.Transport, transport).set_write_buffer_limits(high=0)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch(self.transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall_check is not None:
            self._stall_check.cancel()

    def _watch(self, unsent_bytes: int) -> None:
        loop = asyncio.get_running_loop()
        self._stall_check = loop.call_later(STALLED_READER_SECONDS, self._check, unsent_bytes)

    def _check(self, unsent_before: int) -> None:
        unsent_bytes = self.transport.get_write_buffer_size()
        if unsent_bytes >= unsent_before:
            self.transport.abort()
        elif unsent_bytes:
            self._watch(unsent_bytes)

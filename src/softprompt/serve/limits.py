"""What a request may ask for, and the form of a refusal."""

from dataclasses import asdict, dataclass
from typing import Any

from fastapi.responses import JSONResponse

from softprompt.errors import require_count

TOO_LONG = "context_length_exceeded"
"""OpenAI's code for an input that doesn't fit."""


@dataclass(frozen=True)
class Limits:
    """The most that a server accepts.

    Attributes:
        body_bytes: The size of one request's body.
        rows: The rows in one request.
        new_tokens: The tokens generated for one row.
        beams: The beams of one row.
        queue: The rows that have been accepted and not yet answered.
    """

    body_bytes: int = 2**20
    rows: int = 256
    new_tokens: int = 512
    beams: int = 8
    queue: int = 1024

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            require_count(f"The limit on {name}", value)


class RequestError(Exception):
    """An error in the form that OpenAI's clients read."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @property
    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
        kind = kinds.get(self.status, "invalid_request_error")
        message = str(self).encode(errors="backslashreplace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return JSONResponse(self.body, self.status, headers.get(self.status))

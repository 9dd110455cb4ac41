"""Errors in OpenAI's format, and in Anthropic's on its routes."""

import json
from collections.abc import Sequence
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from snugfit.utils.errors import ContextError, InputError, SnugfitError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class APIError(SnugfitError):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @classmethod
    def of(cls, error: Exception) -> "APIError":
        if isinstance(error, APIError):
            return error
        if isinstance(error, RequestValidationError):
            return from_faults([fault | {"loc": fault["loc"][1:]} for fault in error.errors()])  # after "body"
        if isinstance(error, HTTPException):
            return cls(error.status_code, f"{error.detail}.")
        if isinstance(error, InputError):
            code = "context_length_exceeded" if isinstance(error, ContextError) else None
            return cls(400, str(error), code)
        return cls(500, str(error))

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        message = str(self)
        if self.code == "context_length_exceeded":
            message = f"prompt is too long: {message}"  # the words on which Claude Code compacts its chat
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def response(self, path: str) -> Response:
        body = self.anthropic_body if path.startswith("/v1/messages") else self.body
        return json_response(body, self.status, _HEADERS.get(self.status))


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """The JSON is escaped to ASCII, since a lone surrogate cannot be encoded as UTF-8."""
    content = json.dumps(body, separators=(",", ":"))
    return Response(content, status_code=status, headers=headers, media_type="application/json")


async def handle_error(request: Request, error: Exception) -> Response:
    response = APIError.of(error).response(request.scope["path"])
    response.headers.update(getattr(error, "headers", None) or {})
    return response


def from_faults(faults: Sequence[Any]) -> APIError:
    """`faults` are the errors that pydantic found in a body."""
    # Every branch of a union reports a fault. The one with the longest location got furthest.
    fault = max(faults, key=lambda fault: len(fault["loc"]))
    path = fault["loc"]
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "value_error" and not path:
        return APIError(400, f"{message}.")
    if fault["type"] == "json_invalid" or not path:
        return APIError(400, f"The body must be a JSON object, sent as application/json. {fault['msg']}.")
    field = ".".join(str(key) for key in path if "[" not in str(key))  # keys with brackets are pydantic's type names
    return APIError(400, f"{field:.200}: {message.rstrip('.')}.", param=str(path[0]))

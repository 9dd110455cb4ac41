"""Errors in OpenAI's shape."""

import json
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from snugfit.utils.errors import ContextError, InputError, SnugfitError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class APIError(SnugfitError):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: Exception) -> "APIError":
        if isinstance(error, APIError):
            return error
        if isinstance(error, RequestValidationError):
            return _invalid(error)
        if isinstance(error, HTTPException):
            return cls(error.status_code, f"{error.detail}.")
        if isinstance(error, InputError):
            return cls(400, str(error), "context_length_exceeded" if isinstance(error, ContextError) else None)
        return cls(500, str(error))

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, _HEADERS.get(self.status))


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, which also carries a lone surrogate."""
    return Response(json.dumps(body, separators=(",", ":")), status, headers, "application/json")


async def handle_error(request: Request, error: Exception) -> Response:
    response = APIError.of(error).response()
    response.headers.update(getattr(error, "headers", None) or {})
    return response


def _invalid(error: RequestValidationError) -> APIError:
    fault = max(error.errors(), key=lambda fault: len(fault["loc"]))  # of a union's branches, the one that got furthest
    if fault["type"] == "value_error" and len(fault["loc"]) == 1:
        return APIError(400, f"{fault['msg'].removeprefix('Value error, ')}.")
    if fault["type"] == "json_invalid" or len(fault["loc"]) == 1:
        return APIError(400, f"The body must be a JSON object, sent as application/json. {fault['msg']}.")
    place = ".".join(str(step) for step in fault["loc"][1:] if "[" not in str(step))
    return APIError(
        400, f"{place:.200}: {fault['msg'].removeprefix('Value error, ').rstrip('.')}.", param=str(fault["loc"][1])
    )

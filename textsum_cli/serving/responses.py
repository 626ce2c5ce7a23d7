"""JSON responses, and the error body of every endpoint, which is OpenAI's."""

from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.responses import Response

MAX_MESSAGE_LENGTH = 1000  # a message may quote a key or a setting of the request
CLIENT_CLOSED_REQUEST = 499  # nginx's status; it is counted in the metrics, and never received
# The `code` and the documented cause of each error status.
ERRORS = {
    400: ("bad_request", "The body is not JSON, or the Host header is not allowed."),
    401: ("invalid_api_key", "The API key is missing or incorrect."),
    403: ("origin_not_allowed", "A web page of another site sent the request."),
    404: ("not_found", "There is no such endpoint."),
    405: ("method_not_allowed", "The endpoint requires another method."),
    408: ("body_timeout", "The body did not arrive within --request-timeout."),
    413: ("request_too_large", "The body or the number of sources exceeds its limit."),
    422: ("invalid_request", "A field is invalid, or the model cannot read a source."),
    429: ("queue_full", "The queue is full. Retry later."),
    500: ("internal_error", "The server failed."),
    504: ("request_timeout", "The summary was not finished within --request-timeout."),
}
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    code: str | None
    param: str | None = None


class ErrorResponse(msgspec.Struct):
    error: ErrorDetail


def create_json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def create_error_response(
    status: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    if len(message) > MAX_MESSAGE_LENGTH:
        message = message[:MAX_MESSAGE_LENGTH] + "..."
    error_type = "server_error" if status >= 500 else "invalid_request_error"
    detail = ErrorDetail(message, error_type, ERRORS[status][0] if status in ERRORS else None)
    return create_json_response(
        ErrorResponse(detail), status, headers or _ERROR_HEADERS.get(status)
    )

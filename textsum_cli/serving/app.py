"""The ASGI application: its routes, and the access check, errors and metrics of every request."""

import logging
import time
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from textsum_cli.serving.access import AccessPolicy
from textsum_cli.serving.chat import ChatEndpoint
from textsum_cli.serving.openapi import create_openapi_description
from textsum_cli.serving.responses import create_error_response, create_json_response
from textsum_cli.serving.service import SummaryService
from textsum_cli.serving.summarize import SummarizeEndpoint

log = logging.getLogger(__name__)

type Handler = Callable[[Request], Awaitable[Response]]


def _create_constant_handler(content: Any) -> Handler:
    async def get_content(request: Request) -> Response:
        return create_json_response(content)

    return get_content


def _create_routes(
    service: SummaryService, requires_api_key: bool
) -> dict[str, tuple[str, Handler]]:
    """Map each path to its method and its handler."""
    summarize, chat = SummarizeEndpoint(service), ChatEndpoint(service)
    description = create_openapi_description(
        summarize.request_type, chat.request_type, requires_api_key
    )
    model: dict[str, Any] = {"id": service.model_name, "object": "model", "owned_by": "textsum"}
    model |= {"created": int(time.time()), "provenance": service.provenance}

    async def get_metrics(request: Request) -> Response:
        content = generate_latest(service.metrics.registry)
        return Response(content, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return {
        "/v1/summarize": ("POST", summarize.handle_request),
        "/v1/chat/completions": ("POST", chat.handle_request),
        "/v1/models": ("GET", _create_constant_handler({"object": "list", "data": [model]})),
        f"/v1/models/{service.model_name}": ("GET", _create_constant_handler(model)),
        "/health": ("GET", _create_constant_handler({"status": "ok"})),
        "/metrics": ("GET", get_metrics),
        "/openapi.json": ("GET", _create_constant_handler(description)),
    }


def create_app(service: SummaryService, access_policy: AccessPolicy) -> ASGIApp:
    routes = _create_routes(service, bool(access_policy.api_keys))

    async def dispatch_request(request: Request) -> Response:
        access_policy.check_request(request.scope)
        if (path := request.scope["path"]) not in routes:
            raise HTTPException(404, f"No such endpoint. The paths are {', '.join(routes)}.")
        method, handler = routes[path]
        if request.method.replace("HEAD", "GET") != method:
            raise HTTPException(405, f"{path} requires the method {method}.", {"allow": method})
        return await handler(request)

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()
        path = scope["path"] if scope["path"] in routes else "other"  # bounds the metric's labels
        try:
            response = await dispatch_request(Request(scope, receive))
        except HTTPException as error:
            response = create_error_response(error.status_code, error.detail, error.headers)
        except Exception as error:
            # The exception's message may quote a document.
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error(f"A request to {path} failed with {type(error).__name__}:\n{frames}")
            response = create_error_response(500, "The request failed. See the server's log.")
        service.metrics.record_request(path, response.status_code, time.perf_counter() - start_time)
        await response(scope, receive, send)

    return handle_request

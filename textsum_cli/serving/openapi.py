"""The OpenAPI description. The request schemas are derived from the types that validate them."""

from typing import Any

import msgspec

from textsum_cli.results import Provenance
from textsum_cli.serving.responses import ERRORS, ErrorResponse
from textsum_cli.version import __version__

_REFERENCE_TEMPLATE = "#/components/schemas/{name}"


class Hypothesis(msgspec.Struct):
    hypothesis: str
    score: float


class SectionSummary(msgspec.Struct):
    heading: str
    hypothesis: str


class SummaryRecord(Hypothesis):
    """The record of `textsum decode --format jsonl`."""

    id: str
    provenance: Provenance
    nbest: list[Hypothesis] = []
    sections: list[SectionSummary] = []


class SummaryBatch(msgspec.Struct):
    results: list[SummaryRecord]


def _describe_content(schema: Any, media_type: str = "application/json") -> dict[str, Any]:
    return {media_type: {"schema": schema}}


def create_openapi_description(
    summarize_request: type, chat_request: type, requires_api_key: bool
) -> dict[str, Any]:
    (summarize, chat, record, batch, error), schemas = msgspec.json.schema_components(
        (summarize_request, chat_request, SummaryRecord, SummaryBatch, ErrorResponse),
        ref_template=_REFERENCE_TEMPLATE,
    )
    errors = {
        str(status): {"description": description, "content": _describe_content(error)}
        for status, (_, description) in ERRORS.items()
        if status not in (404, 405)
    }

    def describe_operation(
        name: str, summary: str, content: dict[str, Any], request: Any = None
    ) -> dict[str, Any]:
        responses = {"200": {"description": "Success.", "content": content}}
        operation = {"operationId": name, "summary": summary, "responses": responses}
        if request is None:
            return {"get": operation | ({"security": []} if name == "get_health" else {})}
        request_body = {"required": True, "content": _describe_content(request)}
        return {"post": operation | {"requestBody": request_body, "responses": responses | errors}}

    json_object = _describe_content({"type": "object"})
    return {
        "openapi": "3.1.0",
        "info": {"title": "textsum", "version": __version__},
        "paths": {
            "/v1/summarize": describe_operation(
                "summarize_sources",
                "Summarize one document or several.",
                _describe_content({"oneOf": [record, batch]}),
                summarize,
            ),
            "/v1/chat/completions": describe_operation(
                "create_chat_completion",
                "Summarize the last user message, in the format of OpenAI's API.",
                json_object | _describe_content({"type": "string"}, "text/event-stream"),
                chat,
            ),
            "/v1/models": describe_operation("list_models", "Describe the model.", json_object),
            "/health": describe_operation("get_health", "Check that it is ready.", json_object),
            "/metrics": describe_operation(
                "get_metrics",
                "Read the Prometheus metrics.",
                _describe_content({"type": "string"}, "text/plain"),
            ),
        },
        "security": [{"api_key": []}] if requires_api_key else [],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"api_key": {"type": "http", "scheme": "bearer"}},
        },
    }

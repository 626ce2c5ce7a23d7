"""POST /v1/chat/completions, which summarizes the last user message."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.responses import Response

from textsum_cli.data.readers.fields import Record
from textsum_cli.errors import UserError
from textsum_cli.results import Result, Summary
from textsum_cli.serving.endpoint import Endpoint
from textsum_cli.serving.responses import create_json_response
from textsum_cli.serving.service import SummaryService
from textsum_cli.settings import PositiveInt, about, config

_SAMPLING_SEARCHERS = ("sample", "mbr")
_MIN_TEMPERATURE = 0.01


class ContentPart(Struct):
    type: str
    text: str = ""


class ChatMessage(Struct):
    role: str
    content: str | list[ContentPart] | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text"]


class _ChatFields(Struct):
    """Other fields are ignored, since clients send many that a summarizer has no use for."""

    messages: Annotated[list[ChatMessage], about("The last user message is the document.")]
    model: Annotated[str | None, about("Ignored: a server has one model.")] = None
    max_tokens: Annotated[PositiveInt | None, about("Lowers the server's max_length.")] = None
    max_completion_tokens: Annotated[PositiveInt | None, about("As max_tokens.")] = None
    n: Annotated[PositiveInt | None, about("The number of choices, at most the beam size.")] = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: str | Annotated[list[str], Meta(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None


class ChatEndpoint(Endpoint):
    def __init__(self, service: SummaryService) -> None:
        super().__init__(service, "ChatCompletionRequest", _ChatFields)

    def convert_request(self, body: Any) -> tuple[Sequence[str], config.Values]:
        settings, defaults = self._get_settings(body), self._service.settings_policy.default_values
        # Clients send large values to mean no limit, so max_tokens never raises max_length.
        max_tokens = body.max_completion_tokens or body.max_tokens
        if max_tokens and max_tokens < (
            settings.get("max_length", defaults.get("max_length")) or 0
        ):
            settings["max_length"] = max_tokens
        if "nbest" in defaults:
            settings["nbest"] = body.n or 1
        elif (body.n or 1) > 1:
            raise UserError("An extractive method has one summary for each document. Omit n.")
        # Many clients always send a temperature, so it does not select sampling.
        if settings.get("search", defaults.get("search")) in _SAMPLING_SEARCHERS:
            if body.temperature is not None:
                settings["temperature"] = max(body.temperature, _MIN_TEMPERATURE)
            if body.top_p is not None:
                settings["top_p"] = body.top_p
            if body.seed is not None:
                settings["seed"] = body.seed % 2**32
        return [_get_last_user_text(body.messages)], settings

    def create_response(
        self, body: Any, records: list[Record], results: list[Result], settings: config.Values
    ) -> Response:
        [result] = results
        stop_sequences = [body.stop] if isinstance(body.stop, str) else body.stop or []
        choices = [_apply_stop_sequences(summary, stop_sequences) for summary in result.nbest]
        prompt_token_count = len(result.source.ids)
        completion_token_count = sum(len(summary.ids) for summary in result.nbest)
        usage = {
            "prompt_tokens": prompt_token_count,
            "completion_tokens": completion_token_count,
            "total_tokens": prompt_token_count + completion_token_count,
        }
        completion: dict[str, Any] = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "object": "chat.completion.chunk" if body.stream else "chat.completion",
            "created": int(time.time()),
            "model": self._service.model_name,
            "system_fingerprint": result.provenance and result.provenance.fingerprint,
            "provenance": result.provenance,
        }
        if body.stream:
            include_usage = body.stream_options and body.stream_options.include_usage
            chunks = _iterate_chunks(choices, usage if include_usage else None)
            events = [*(msgspec.json.encode(completion | chunk) for chunk in chunks), b"[DONE]"]
            content = b"".join(b"data: %b\n\n" % event for event in events)
            return Response(content, media_type="text/event-stream")
        completion["choices"] = [
            {
                "index": index,
                "message": {"role": "assistant", "content": text},
                "finish_reason": finish_reason,
            }
            for index, (text, finish_reason) in enumerate(choices)
        ]
        return create_json_response(completion | {"usage": usage})


def _get_last_user_text(messages: list[ChatMessage]) -> str:
    content = next((m.content for m in reversed(messages) if m.role == "user"), None)
    if content is None:
        raise UserError('messages must have a message with "role": "user" and a "content".')
    if isinstance(content, str):
        return content
    if any(part.type != "text" for part in content):
        raise UserError('The last user message must have only content parts of type "text".')
    return "\n\n".join(part.text for part in content)


def _apply_stop_sequences(summary: Summary, stop_sequences: list[str]) -> tuple[str, str]:
    """Return the text of `summary` before the first stop sequence, and its finish_reason."""
    if offsets := [i for stop in stop_sequences if stop and (i := summary.text.find(stop)) >= 0]:
        return summary.text[: min(offsets)], "stop"
    return summary.text, "length" if summary.hit_limit else "stop"


def _iterate_chunks(
    choices: list[tuple[str, str]], usage: dict[str, int] | None
) -> Iterator[dict[str, Any]]:
    """Yield each summary whole: beam search and post-processing can change its first words."""
    for index, (text, finish_reason) in enumerate(choices):
        delta = {"role": "assistant", "content": text}
        yield {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}
        yield {"choices": [{"index": index, "delta": {}, "finish_reason": finish_reason}]}
    if usage:
        yield {"choices": [], "usage": usage}

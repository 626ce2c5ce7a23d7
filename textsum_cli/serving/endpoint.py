"""The base class of the endpoints that summarize: body limits, timeouts and disconnects."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from textsum_cli.data.readers.fields import Record
from textsum_cli.errors import UserError, create_unknown_name_error
from textsum_cli.results import Result
from textsum_cli.serving.metrics import is_truncated
from textsum_cli.serving.responses import CLIENT_CLOSED_REQUEST
from textsum_cli.serving.service import SummaryService
from textsum_cli.settings import config

TRUNCATION_HEADER = "x-truncated-sources"
_UNKNOWN_FIELD_PREFIX = "Object contains unknown field `"


class Endpoint(ABC):
    def __init__(
        self, service: SummaryService, name: str, base: type[msgspec.Struct], **options: Any
    ) -> None:
        """The request type `name` has the fields of `base`, and the model's settings."""
        self._service = service
        field_types = service.settings_policy.field_types
        self._setting_names = [key for key in field_types if key not in base.__struct_fields__]
        fields = [(key, field_types[key] | None, None) for key in self._setting_names]
        self.request_type = msgspec.defstruct(name, fields, bases=(base,), **options)
        self._decoder = msgspec.json.Decoder(self.request_type)

    @abstractmethod
    def convert_request(self, body: Any) -> tuple[Sequence[str], config.Values]:
        """Return the sources and the requested settings of `body`, or raise UserError."""

    @abstractmethod
    def create_response(
        self, body: Any, records: list[Record], results: list[Result], settings: config.Values
    ) -> Response: ...

    def _get_settings(self, body: Any) -> config.Values:
        values = ((name, getattr(body, name)) for name in self._setting_names)
        return {name: value for name, value in values if value is not None}

    async def handle_request(self, request: Request) -> Response:
        service, watcher = self._service, None
        service.check_queue_size(1)  # before the body, so that an overload costs little
        try:
            async with asyncio.timeout(service.limits.request_timeout) as timeout:
                body = self._decode_body(await self._read_body(request))
                sources, requested = self.convert_request(body)
                service.check_queue_size(len(sources))
                settings = service.settings_policy.resolve_settings(requested)
                records = [Record(str(number), text) for number, text in enumerate(sources, 1)]
                watcher = asyncio.create_task(_expire_on_disconnect(request, timeout))
                results = await service.summarize_records(records, settings)
        except UserError as error:
            raise HTTPException(422, str(error)) from None
        except ClientDisconnect:
            raise HTTPException(CLIENT_CLOSED_REQUEST, "The client disconnected.") from None
        except TimeoutError:
            if watcher and watcher.done():
                raise HTTPException(CLIENT_CLOSED_REQUEST, "The client disconnected.") from None
            raise HTTPException(
                504 if watcher else 408,
                f"The request exceeded the timeout of {service.limits.request_timeout:g} seconds. "
                "Send less text, or start the server with a higher --request-timeout.",
            ) from None
        finally:
            if watcher:
                watcher.cancel()
        response = self.create_response(body, records, results, settings)
        if ids := [str(number) for number, r in enumerate(results, 1) if is_truncated(r)]:
            response.headers[TRUNCATION_HEADER] = ",".join(ids)
        return response

    async def _read_body(self, request: Request) -> bytearray:
        # Starlette's max_body_size would replace the JSON error with plain text.
        content, limit = bytearray(), self._service.limits.max_body_size
        if int(request.headers.get("content-length", 0)) <= limit:
            async for chunk in request.stream():
                content += chunk
                if len(content) > limit:
                    break
            else:
                return content
        raise HTTPException(
            413,
            f"The body exceeds the limit of {limit:,} bytes. Send less text, or start the server "
            "with a higher --max-body-size.",
        )

    def _decode_body(self, content: bytearray) -> Any:
        try:
            return self._decoder.decode(content)
        except msgspec.ValidationError as error:
            if (message := str(error)).startswith(_UNKNOWN_FIELD_PREFIX):
                name = message.removeprefix(_UNKNOWN_FIELD_PREFIX).removesuffix("`")
                name = name if name.isidentifier() and len(name) <= 40 else "..."  # may be a text
                field_names = self.request_type.__struct_fields__
                raise create_unknown_name_error("field", name, field_names) from None
            raise UserError(f"Invalid request: {message}.") from None
        except msgspec.DecodeError as error:
            raise HTTPException(400, f"The body must be JSON in UTF-8: {error}.") from None
        except UnicodeDecodeError:
            raise HTTPException(400, "The body must be JSON in UTF-8.") from None
        except RecursionError:
            raise HTTPException(400, "The JSON of the body is nested too deeply.") from None


async def _expire_on_disconnect(request: Request, timeout: asyncio.Timeout) -> None:
    await request.receive()  # after the body, the only message is http.disconnect
    if not timeout.expired():
        timeout.reschedule(0)

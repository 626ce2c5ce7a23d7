"""POST /v1/summarize."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from starlette.responses import Response

from textsum_cli.data.readers.fields import Record
from textsum_cli.decoding.formats import build_output_record
from textsum_cli.errors import UserError
from textsum_cli.results import Result
from textsum_cli.serving.endpoint import Endpoint
from textsum_cli.serving.responses import create_json_response
from textsum_cli.serving.service import SummaryService
from textsum_cli.settings import about, config


class _Sources(msgspec.Struct):
    source: Annotated[str | None, about("The text of one document.")] = None
    sources: Annotated[list[str] | None, about("Several documents, instead of source.")] = None


class SummarizeEndpoint(Endpoint):
    def __init__(self, service: SummaryService) -> None:
        super().__init__(service, "SummarizeRequest", _Sources, forbid_unknown_fields=True)

    def convert_request(self, body: Any) -> tuple[Sequence[str], config.Values]:
        if (body.source is None) == (body.sources is None):
            raise UserError('The body must have either "source": TEXT or "sources": [TEXT, ...].')
        return [body.source] if body.sources is None else body.sources, self._get_settings(body)

    def create_response(
        self, body: Any, records: list[Record], results: list[Result], settings: config.Values
    ) -> Response:
        include_nbest = float(settings.get("nbest", 1)) > 1
        rows = [
            build_output_record(record, result, include_nbest)
            for record, result in zip(records, results, strict=True)
        ]
        return create_json_response(rows[0] if body.sources is None else {"results": rows})

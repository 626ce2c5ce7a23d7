"""The HTML report of `summarize`: each summary beside its source, linked sentence by sentence."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from textsum_cli.data.readers.fields import Record
from textsum_cli.metrics.evidence import SourceIndex
from textsum_cli.reports.rendering import render_page
from textsum_cli.results import Result, SentenceEvidence


class ReportedDocument(NamedTuple):
    name: str
    source: str
    sections: Sequence[
        tuple[str, Sequence[SentenceEvidence]]
    ]  # each heading, or "", and its summary

    @classmethod
    def from_result(cls, record: Record, result: Result, language: str | None) -> ReportedDocument:
        """Collect the evidence for each section, also if `result` was not checked."""
        index = SourceIndex(record.source, language)
        summaries = result.sections or [("", result.best.text)]
        sections = [(heading, index.collect_evidence(text)) for heading, text in summaries]
        return cls(record.id, record.source, sections)


def render_evidence_report(documents: Sequence[ReportedDocument]) -> str:
    """Return the report as a self-contained HTML page."""
    return render_page(
        "evidence.html.jinja",
        "evidence.js",
        documents=[
            (
                name,
                sections,
                _split_source(source, [s for _, evidence in sections for s in evidence]),
            )
            for name, source, sections in documents
        ],
        split_at_entities=_split_at_entities,
    )


def _split_at_entities(sentence: SentenceEvidence) -> list[str]:
    """Split the text of `sentence`, so that the odd indices are its unsupported entities."""
    entities = sorted(sentence.unsupported_entities, key=len, reverse=True)
    # 5 is not a part of 2015, nor Ann of Annie.
    pattern = rf"(?<!\d(?=\d))({'|'.join(map(re.escape, entities))})(?!(?<=\d)\d|(?<=[a-z])[a-z])"
    return re.split(pattern, sentence.text) if entities else [sentence.text]


def _split_source(
    source: str, evidence: Sequence[SentenceEvidence]
) -> Iterator[tuple[str, int | None]]:
    """Yield the segments of `source`, each with its start offset if it is evidence."""
    offset = 0
    for start, end in sorted({span for sentence in evidence for span in sentence.source_spans}):
        yield source[offset:start], None
        yield source[start:end], start
        offset = end
    yield source[offset:], None

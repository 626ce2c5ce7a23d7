"""The comparisons of summaries with their sources, with each source indexed only once."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

from textsum_cli.evaluation.examples import Example
from textsum_cli.metrics.tokens import Span, count_novel_ngrams, tokenize_without_stemming
from textsum_cli.results import SentenceEvidence
lazy from textsum_cli.metrics.evidence import SourceIndex


class SourceCheck(NamedTuple):
    """The findings for one summary. A field is None unless it was requested."""

    novel_counts: list[tuple[int, int]] | None = None  # see `count_novel_ngrams`
    unsupported_spans: list[Span] | None = None
    evidence: list[SentenceEvidence] | None = None


def check_sources(
    names: Collection[str],
    runs: Sequence[Sequence[Example]],
    language: str | None,
    evidence_count: int,
) -> list[list[SourceCheck]]:
    """Return the checks [run][example] for the metrics in `names`.

    With the metric `unsupported`, the first `evidence_count` runs also get their evidence.
    """
    checks: list[list[SourceCheck]] = [[] for _ in runs]
    for examples in zip(*runs, strict=True):
        # The runs usually have the same source.
        tokenize_source = cache(tokenize_without_stemming)
        index_source = cache(lambda source: SourceIndex(source, language))
        for run_index, example in enumerate(examples):
            text, source = example.text, example.source or ""
            novel_counts = spans = evidence = None
            if "novelty" in names:
                tokens = tokenize_without_stemming(text)
                novel_counts = count_novel_ngrams(tokens, tokenize_source(source))
            if "unsupported" in names:
                spans = index_source(source).find_unsupported_spans(text)
                if run_index < evidence_count:
                    evidence = index_source(source).collect_evidence(text)
            checks[run_index].append(SourceCheck(novel_counts, spans, evidence))
    return checks

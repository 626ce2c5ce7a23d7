"""The token sequences that a summary copies from its source."""

from collections import defaultdict
from collections.abc import Iterator

from textsum_cli.metrics.tokens import TOKEN_PATTERN, Span, normalize_text

_MAX_CANDIDATES = 50  # source indices searched per token; bounds the time on repetitive text


def find_copied_spans(summary: str, source: str) -> Iterator[tuple[Span, Span, int]]:
    """Yield (summary span, source span, token count) for each token sequence that both contain.

    Matching is greedy from the left and case-insensitive. Ties go to the first source occurrence.
    """
    summary_matches, source_matches = (
        list(TOKEN_PATTERN.finditer(text)) for text in (summary, source)
    )
    summary_tokens, source_tokens = (
        [normalize_text(match[0]) for match in matches]
        for matches in (summary_matches, source_matches)
    )
    source_indices = defaultdict(list)
    for index, token in enumerate(source_tokens):
        source_indices[token].append(index)

    def compute_match_length(i: int, j: int) -> int:
        limit = min(len(summary_tokens) - i, len(source_tokens) - j)
        return next(
            (n for n in range(limit) if summary_tokens[i + n] != source_tokens[j + n]), limit
        )

    i = 0
    while i < len(summary_tokens):
        candidates = source_indices[summary_tokens[i]][:_MAX_CANDIDATES]
        lengths = [compute_match_length(i, j) for j in candidates]
        if length := max(lengths, default=0):
            j = candidates[lengths.index(length)]
            yield (
                (summary_matches[i].start(), summary_matches[i + length - 1].end()),
                (source_matches[j].start(), source_matches[j + length - 1].end()),
                length,
            )
        i += max(length, 1)

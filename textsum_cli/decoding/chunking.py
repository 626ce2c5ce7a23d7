"""Splitting of a long document into chunks that fit a token budget."""

from collections.abc import Callable, Iterable, Iterator

from textsum_cli.sentences import split_sentences

SEPARATOR_TOKEN_COUNT = 2  # of a blank line


def _bisect_text(
    text: str, token_budget: int, count_tokens: Callable[[str], int]
) -> Iterator[tuple[str, int]]:
    """Yield segments of `text` with their token counts, halving it at spaces until each fits."""
    length = count_tokens(text)
    if length <= token_budget or len(text) < 2:
        yield text, length
        return
    middle = len(text) // 2
    offset = text.rfind(" ", middle // 2, middle) + 1 or middle
    yield from _bisect_text(text[:offset], token_budget, count_tokens)
    yield from _bisect_text(text[offset:], token_budget, count_tokens)


def split_into_chunks(
    text: str, token_budget: int, count_tokens: Callable[[str], int], language: str | None = None
) -> list[str]:
    """Split `text` into chunks of similar length, each of at most `token_budget` tokens."""
    segments = [
        segment
        for sentence in split_sentences(text, language)
        for segment in _bisect_text(sentence, token_budget, count_tokens)
    ]
    total_length = sum(length for _, length in segments)
    target_length = total_length / -(-total_length // token_budget) if total_length else 0
    groups: list[list[str]] = [[]]
    group_length = 0
    for segment, length in segments:
        if group_length and (group_length + length > token_budget or group_length >= target_length):
            groups.append([])
            group_length = 0
        groups[-1].append(segment)
        group_length += length
    # Concatenation can change the tokenization, so each chunk is measured again.
    return [
        chunk
        for group in groups
        for chunk, _ in _bisect_text("".join(group), token_budget, count_tokens)
        if chunk.strip()
    ]


def pack_chunks(
    texts: Iterable[str], token_budget: int, count_tokens: Callable[[str], int]
) -> list[str]:
    """Join consecutive `texts` as paragraphs, as far as they fit `token_budget` together."""
    groups: list[list[str]] = []
    group_length = 0
    for text in texts:
        length = count_tokens(text) + SEPARATOR_TOKEN_COUNT
        if not groups or group_length + length > token_budget:
            groups.append([])
            group_length = 0
        groups[-1].append(text)
        group_length += length
    return ["\n\n".join(group) for group in groups]

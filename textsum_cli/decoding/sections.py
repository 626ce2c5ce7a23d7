"""The parts of a document that each get a share of its summary."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np
import regex

from textsum_cli.data.readers.fields import Record, Section
from textsum_cli.data.vocab import EncodedText
from textsum_cli.errors import UserError
from textsum_cli.results import Result, Summary
from textsum_cli.sentences import has_terminal_punctuation
from textsum_cli.text import UNSPACED_CHARACTERS, count_words, truncate_bytes
lazy from textsum_cli.data.readers.documents.assembly import assemble_document
lazy from textsum_cli.data.readers.documents.markup import parse_markdown

WORDS_PER_SENTENCE = 20  # also the smallest share of a summary
CHARACTERS_PER_SENTENCE = 30  # the same, in an unspaced script
MIN_SECTION_WORDS = 40  # a shorter section is merged with a neighbor
DEFAULT_SENTENCE_COUNT = 3
MAX_DEFAULT_PART_COUNT = 10
CHUNK_LEVEL = 100  # the level of a boundary within a section, which is below every heading
_MARKDOWN_HEADING = regex.compile(r"^#{1,6} \S", regex.MULTILINE)
_UNSPACED_END = regex.compile(rf"[{UNSPACED_CHARACTERS}]”?\Z", regex.REVERSE)


class Part(NamedTuple):
    """Consecutive paragraphs of a document."""

    texts: list[str]  # the bodies of its sections, or the chunks of one
    level: int  # of the heading before it
    word_count: int

    @classmethod
    def from_text(cls, text: str, level: int) -> Part:
        return cls([text], level, count_words(text))

    @property
    def text(self) -> str:
        return "\n\n".join(self.texts)


class Share(NamedTuple):
    """The length of the summary of one part."""

    words: int | None
    sentences: int | None


def list_sections(record: Record) -> list[tuple[Section, str]]:
    """Return the sections that have a body, with it. A text without headings is one section."""
    source, sections = record.source, record.sections
    # A string from Python, from a request or from a record has not passed a document reader.
    if not sections and len(_MARKDOWN_HEADING.findall(source)) > 1:
        with suppress(UserError):  # it exceeds the parser's limits, and remains one section
            source, sections, _ = assemble_document(parse_markdown(source))
    pairs = [(section, source[section.start : section.end]) for section in sections]
    pairs = [(section, body) for section, body in pairs if body.strip()]
    return pairs or [(Section("", 0, 0, len(record.source)), record.source)]


def _is_outline(record: Record) -> bool:
    """Return whether most of the text is in headings, which then are the content."""
    sections = record.sections
    return sum(len(s.heading) for s in sections) > sum(s.end - s.start for s in sections)


def remove_headings(record: Record) -> str:
    """Return the source without the headings that its reader found, which are no sentences."""
    if not record.sections or _is_outline(record):
        return record.source
    return "\n\n".join(body for _, body in list_sections(record))


def split_into_parts(record: Record) -> list[Part]:
    """Return a part for each section, after merging those of under MIN_SECTION_WORDS words."""
    if _is_outline(record):
        return [Part.from_text(record.source, 0)]
    parts = [Part.from_text(body, section.level) for section, body in list_sections(record)]

    def compute_priority(left_size: int, right_size: int, level: int) -> tuple[int, int] | None:
        is_tiny = min(left_size, right_size) < MIN_SECTION_WORDS
        return (left_size + right_size, -level) if is_tiny else None

    return _merge_neighbors(parts, 1, compute_priority)


def _merge_neighbors(
    parts: Sequence[Part],
    max_count: int,
    compute_priority: Callable[[int, int, int], tuple[int, int] | None],
) -> list[Part]:
    """Remove boundaries, lowest priority first, until `max_count` parts remain or none has one.

    A priority is a function of the word counts on both sides, and of the boundary's level.
    """
    offsets = list(accumulate((part.word_count for part in parts), initial=0))
    # A doubly linked list of boundaries. Boundary i precedes parts[i].
    previous, following = list(range(-1, len(parts))), list(range(1, len(parts) + 2))
    boundaries = set(range(1, len(parts)))

    def get_priority(i: int) -> tuple[int, int] | None:
        if i not in boundaries:
            return None
        sizes = offsets[i] - offsets[previous[i]], offsets[following[i]] - offsets[i]
        return compute_priority(*sizes, parts[i].level)

    heap = sorted((priority, i) for i in boundaries if (priority := get_priority(i)))
    while heap and len(boundaries) >= max_count:
        priority, i = heapq.heappop(heap)
        if priority != get_priority(i):  # stale, since a neighbor has grown
            continue
        boundaries.remove(i)
        following[previous[i]], previous[following[i]] = following[i], previous[i]
        for neighbor in (previous[i], following[i]):
            if updated := get_priority(neighbor):
                heapq.heappush(heap, (updated, neighbor))
    return [
        Part(
            [text for part in parts[start:end] for text in part.texts],
            parts[start].level,
            offsets[end] - offsets[start],
        )
        for start, end in pairwise([0, *sorted(boundaries), len(parts)])
    ]


def get_min_share(text: str) -> int:
    """Return the number of words that one sentence needs, in the script of `text`."""
    sample = text[:1000]
    is_unspaced = count_words(sample) > 2 * len(sample.split())
    return CHARACTERS_PER_SENTENCE if is_unspaced else WORDS_PER_SENTENCE


def allocate_shares(parts: Sequence[Part], length: Share) -> list[tuple[Part, Share]]:
    """Merge `parts` until each can have a sentence, and divide `length` among them.

    Without a `length`, each part gets one sentence, and all get at least DEFAULT_SENTENCE_COUNT.
    """
    (words, sentences), min_share = length, get_min_share(parts[0].texts[0])
    counts = sentences, words and max(1, words // min_share)
    max_count = min(filter(None, counts), default=MAX_DEFAULT_PART_COUNT)
    # The deepest headings go first, and among those, the ones between the smallest parts.
    parts = _merge_neighbors(parts, max_count, lambda left, right, level: (-level, left + right))
    if words:  # one sentence seldom fills a share, so the chunks of a section get larger ones
        parts = _merge_neighbors(
            parts,
            max(1, words // (2 * min_share)),
            lambda left, right, level: (0, left + right) if level == CHUNK_LEVEL else None,
        )
    if not words and not sentences:
        sentences = max(DEFAULT_SENTENCE_COUNT, len(parts))
    # A section has one main point however short it is, so its share grows more slowly than it does.
    weights = [math.sqrt(max(part.word_count, 1)) for part in parts]
    columns = _divide_total(words, min_share, weights), _divide_total(sentences, 1, weights)
    return list(zip(parts, map(Share, *columns, strict=True), strict=True))


def _divide_total(total: int | None, minimum: int, weights: Sequence[float]) -> list[int | None]:
    """Return integers that sum to `total`: `minimum`, plus a fraction of the rest by weight."""
    if total is None:
        return [None] * len(weights)
    minimum = min(minimum, total // len(weights))
    scale = (total - minimum * len(weights)) / sum(weights)
    ends = [round(scale * weight) for weight in accumulate(weights, initial=0.0)]
    return [minimum + end - start for start, end in pairwise(ends)]


def create_copied_result(text: str, removed_fragment_count: int = 0) -> Result:
    """Return the result of a summary that consists of source sentences."""
    source = EncodedText(np.empty(0, dtype=np.int32), [], 0)
    return Result(
        [Summary(text, 0.0, [], False, removed_fragment_count)], source, is_blank=not text
    )


def join_sentences(texts: Iterable[str]) -> str:
    """Join with spaces, except in an unspaced script. A headline gets a line of its own."""
    pieces: list[str] = []
    for text in filter(None, texts):
        if pieces and not has_terminal_punctuation(pieces[-1]):
            pieces.append("\n")
        elif pieces and not _UNSPACED_END.search(pieces[-1]):
            pieces.append(" ")
        pieces.append(text)
    return "".join(pieces)


def join_results(
    results: Sequence[Result],
    max_bytes: int | None = None,
    join_texts: Callable[[Iterable[str]], str] = join_sentences,
) -> Result:
    """Concatenate the results of a document's parts, rank by rank. A score is their mean."""

    def join_summaries(rank: int) -> Summary:
        summaries = [result.nbest[min(rank, len(result.nbest) - 1)] for result in results]
        return Summary(
            truncate_bytes(join_texts(s.text for s in summaries), max_bytes, whole_words=True),
            fmean(summary.score for summary in summaries),
            [token for summary in summaries for token in summary.ids],
            any(summary.hit_limit for summary in summaries),
            sum(summary.removed_fragment_count for summary in summaries),
        )

    return Result(
        list(map(join_summaries, range(max(len(result.nbest) for result in results)))),
        max((result.source for result in results), key=lambda source: source.is_truncated),
        max(result.chunk_count for result in results),
        is_blank=all(result.is_blank for result in results),
        parts=tuple(part for result in results for part in result.parts or [result]),
    )


def join_sections(headings: Iterable[str], results: Sequence[Result]) -> Result:
    """Return the result for the setting `sections`, whose text has a paragraph for each section."""
    sections = zip(headings, (result.best.text for result in results), strict=True)
    return join_results(results, join_texts="\n\n".join)._replace(sections=tuple(sections))

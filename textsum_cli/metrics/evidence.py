"""The source sentences that support a summary, and the numbers, dates and names that none does."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import regex

from textsum_cli.metrics.names import NameIndex
from textsum_cli.metrics.quantity_index import QuantityIndex
from textsum_cli.metrics.tokens import Span, list_terms
from textsum_cli.results import SentenceEvidence
from textsum_cli.sentences import normalize_language, split_sentences
from textsum_cli.sentences.languages import detect_language, get_function_words

_MAX_EVIDENCE_COUNT = 3  # source sentences per summary sentence
_MAX_CANDIDATES = 200  # source sentences scored per summary sentence
# The fraction of a summary sentence's term weight that a source sentence must add to be evidence.
_MIN_COVERAGE_GAIN = 0.15
_BIGRAM_WEIGHT = 0.5
_HAN = regex.compile(r"\p{Han}")
# The number of a list item, or of a sentence in a numbered summary.
_LIST_MARKER = regex.compile(r"\(?\d{1,2}(?:[.)](?:\s|$)|[、）])")


def find_sentence_spans(text: str, language: str | None = None) -> list[Span]:
    """Return the span of each sentence of `text`, without the whitespace around it."""
    spans, offset = [], 0
    for sentence in split_sentences(text, language):
        if stripped := sentence.strip():
            start = offset + len(sentence) - len(sentence.lstrip())
            spans.append((start, start + len(stripped)))
        offset += len(sentence)
    return spans


class SourceIndex:
    """Checks summaries against one source. Each part of the index is built at its first use.

    `language` is a code or tag, such as `de` or `pt-BR`. If it is None, it is detected.
    """

    def __init__(self, source: str, language: str | None = None) -> None:
        self.source, self._requested_language = source, language
        if language:
            self._language = normalize_language(language)
        else:
            is_chinese = 5 * len(_HAN.findall(source[:500])) > len(source[:500])
            self._language = "zh" if is_chinese else detect_language(source)
        self._names = NameIndex(source, self._language)
        self._quantities = QuantityIndex(source, self._language)

    def _extract_features(self, sentence: str) -> set[str]:
        """Return the content terms and the term bigrams of `sentence`."""
        terms = list_terms(sentence)
        features = set(terms) - get_function_words(self._language)
        features.update(map(" ".join, pairwise(terms)))
        return features

    @cached_property
    def sentence_spans(self) -> list[Span]:
        return find_sentence_spans(self.source, self._requested_language)

    @cached_property
    def _sentences(self) -> list[tuple[Span, set[str]]]:
        return [(x, self._extract_features(self.source[slice(*x)])) for x in self.sentence_spans]

    @cached_property
    def _postings(self) -> dict[str, list[int]]:
        postings = defaultdict(list)
        for index, (_, features) in enumerate(self._sentences):
            for feature in features:
                postings[feature].append(index)
        return postings

    def find_source_spans(self, sentence: str, min_gain: float = _MIN_COVERAGE_GAIN) -> list[Span]:
        """Return the source sentences that cover `sentence`, greedily by IDF-weighted overlap."""
        weights, candidates = {}, set[int]()
        features = self._extract_features(sentence)
        postings = {feature: self._postings.get(feature, []) for feature in features}
        for feature in sorted(features, key=lambda feature: (len(postings[feature]), feature)):
            # A paraphrase has many new bigrams, which must not count against its evidence.
            if (indices := postings[feature]) or " " not in feature:
                idf = math.log(1 + len(self._sentences) / max(1, len(indices)))
                weights[feature] = idf * (_BIGRAM_WEIGHT if " " in feature else 1)
                candidates.update(indices[: _MAX_CANDIDATES - len(candidates)])
        min_weight, spans = min_gain * sum(weights.values()), list[Span]()
        uncovered, sentences = set(weights), self._sentences

        def compute_gain(index: int) -> float:
            return math.fsum(map(weights.__getitem__, uncovered & sentences[index][1]))

        while candidates and len(spans) < _MAX_EVIDENCE_COUNT:
            # Of equal sentences, the shortest and then the first is selected.
            best = max(candidates, key=lambda i: (compute_gain(i), -len(sentences[i][1]), -i))
            if compute_gain(best) <= min_weight:
                break
            span, covered = sentences[best]
            spans.append(span)
            uncovered -= covered
            if math.fsum(map(weights.__getitem__, uncovered)) <= min_weight:
                break  # no sentence can add enough
        return spans

    def _find_unsupported_in_sentence(self, sentence: str) -> list[Span]:
        """Return sorted, disjoint spans. Adjacent words of one name are merged."""
        marker = _LIST_MARKER.match(sentence)
        spans = self._quantities.find_unsupported_quantities(sentence)
        spans = [span for span in spans if not marker or span[1] > marker.end()]
        merged: list[Span] = []
        for start, end in sorted(spans + self._names.find_unsupported_names(sentence)):
            if merged and sentence[merged[-1][1] : start] in ("", " ", "-", "·"):
                merged[-1] = merged[-1][0], max(end, merged[-1][1])
            else:
                merged.append((start, end))
        return merged

    def _iterate_sentences(self, summary: str) -> Iterator[tuple[int, str]]:
        for start, end in find_sentence_spans(summary, self._requested_language):
            yield start, summary[start:end]

    def find_unsupported_spans(self, summary: str) -> list[Span]:
        """Return the sorted spans of the numbers, dates and names that the source lacks."""
        return [
            (offset + start, offset + end)
            for offset, sentence in self._iterate_sentences(summary)
            for start, end in self._find_unsupported_in_sentence(sentence)
        ]

    def collect_evidence(self, summary: str) -> list[SentenceEvidence]:
        """Return the evidence for each sentence of `summary`."""
        return [
            SentenceEvidence(
                sentence,
                self.find_source_spans(sentence),
                [sentence[slice(*span)] for span in self._find_unsupported_in_sentence(sentence)],
            )
            for _, sentence in self._iterate_sentences(summary)
        ]

"""Whether a source supports the numbers and dates in a summary."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache, cached_property, partial
from itertools import accumulate
from operator import attrgetter

from textsum_cli.metrics.quantities import DATE_UNITS, Quantity, find_quantities
from textsum_cli.metrics.tokens import Span, list_terms
from textsum_cli.sentences.languages import is_function_word

type Feature = tuple[int, str]  # a term, and its position relative to a number; 0 is any position

_CONTEXT_LENGTH = 80  # characters on each side of a number
_CONTEXT_TERM_COUNT = 6
_ORDERED_TERM_COUNT = 3
_MAX_POSTINGS = 100  # numbers compared per feature; bounds the time on repetitive text
# By how many context features another number must match better than the summary's own.
_MIN_CONTEXT_MARGIN = 4


def _extract_context(text: str, span: Span, language: str) -> set[Feature]:
    """Return the terms around `span`."""
    before = list_terms(text[max(0, span[0] - _CONTEXT_LENGTH) : span[0]])[::-1]
    after = list_terms(text[span[1] : span[1] + _CONTEXT_LENGTH])
    features: set[Feature] = set()
    for sign, terms in (-1, before), (1, after):
        features.update((sign * n, term) for n, term in enumerate(terms[:_ORDERED_TERM_COUNT], 1))
        nearby_terms = terms[:_CONTEXT_TERM_COUNT]
        features.update((0, term) for term in nearby_terms if not is_function_word(term, language))
    return features


class QuantityIndex:
    """The numbers and dates that `source` supports."""

    def __init__(self, source: str, language: str) -> None:
        self._source, self._language = source, language
        self._get_context = cache(partial(_extract_context, source, language=language))

    @cached_property
    def _quantities(self) -> list[Quantity]:
        return sorted(find_quantities(self._source, self._language), key=attrgetter("value"))

    @cached_property
    def _postings(self) -> dict[Feature, list[Quantity]]:
        postings = defaultdict(list)
        for quantity in {q.span: q for q in self._quantities if q.is_claim}.values():
            for feature in self._get_context(quantity.span):
                postings[feature].append(quantity)
        return postings

    def _find_matches(self, claim: Quantity) -> Iterator[Span]:
        """Yield the spans of the source's quantities that equal `claim`, or round to it."""
        below, above = claim.tolerance
        low = claim.value - below if below else claim.value
        high = claim.value + above if above else claim.value
        start = bisect_left(self._quantities, low, key=attrgetter("value"))
        end = bisect_right(self._quantities, high, key=attrgetter("value"))
        candidates = map(self._quantities.__getitem__, range(start, end))
        return (candidate.span for candidate in candidates if claim.accepts_unit(candidate))

    def _is_supported(self, sentence: str, claim: Quantity) -> bool:
        """Return whether the source has `claim`, and no other number fits its context far better.

        A small number or a weekday is often somewhere in the source, with another meaning.
        """
        context = _extract_context(sentence, claim.span, self._language)
        overlaps = (len(context & self._get_context(span)) for span in self._find_matches(claim))
        # No number matches more than all of `context`, so the others often need no comparison.
        overlap = -1
        for overlap in accumulate(overlaps, max):
            if overlap > len(context) - _MIN_CONTEXT_MARGIN:
                return True
        if overlap < 0:
            return False
        scores = Counter(
            quantity.span
            for feature in context
            for quantity in self._postings.get(feature, [])[:_MAX_POSTINGS]
            if (quantity.unit in DATE_UNITS) == (claim.unit in DATE_UNITS)
        )
        return overlap > max(scores.values(), default=0) - _MIN_CONTEXT_MARGIN

    def find_unsupported_quantities(self, sentence: str) -> list[Span]:
        """Return the spans of the numbers and dates in `sentence` that no reading supports."""
        claims = [q for q in find_quantities(sentence, self._language) if q.is_claim]
        supported_spans = {claim.span for claim in claims if self._is_supported(sentence, claim)}
        return list({claim.span for claim in claims} - supported_spans)

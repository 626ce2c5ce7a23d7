"""The task that keeps the numbers, dates and names that a source lacks out of its summary."""

import re
from bisect import bisect_left
from functools import cache, cached_property
from itertools import islice

from textsum_cli.data.vocab import Vocabulary
from textsum_cli.data.vocab.protected_terms import get_term_list
from textsum_cli.decoding.attributions import iterate_reduced_sentences
from textsum_cli.decoding.lengths import MIN_WORD_FRACTION
from textsum_cli.decoding.tasks import Generation, Task
from textsum_cli.metrics.evidence import SourceIndex, find_sentence_spans
from textsum_cli.results import Result, Summary
from textsum_cli.sentences import close_sentence, cut_sentence, has_terminal_punctuation
from textsum_cli.text import count_words

_MAX_LEADING_SENTENCES = 10  # tried in place of a sentence that has no evidence
# As in `Atlanta (CNN)The` and `PARIS (Reuters) - The`.
_DATELINE = re.compile(r"""^[\w ,.]{0,40}\([A-Z][A-Za-z]+\)(?: ?(?:--|[-–—]) )?(?=["'“A-Z])""")


def check_task(
    task: Task[Result], source: str, language: str | None, vocab: Vocabulary
) -> Task[Result]:
    """Run `task`, and repair the result of each of its generations before `task` receives it.

    `source` is the original document, so an error in a chunk's summary supports no later one.
    """
    index = SourceIndex(source, language)
    repair_count = fallback_count = 0
    results: list[Result] | None = None
    while True:
        try:
            generations = next(task) if results is None else task.send(results)
        except StopIteration as stop:
            result: Result = stop.value
            break
        unchecked = yield generations
        results = [
            _Repairer(generation, index, vocab).repair_result(result)
            for generation, result in zip(generations, unchecked, strict=True)
        ]
        repair_count += sum(result.repair_count for result in results)
        fallback_count += sum(result.fallback_count for result in results)
    evidence = tuple(index.collect_evidence(result.best.text))
    return result._replace(
        evidence=evidence, repair_count=repair_count, fallback_count=fallback_count
    )


class _Repairer:
    """Makes the summaries of one generation supported, within the limits of that generation."""

    def __init__(self, generation: Generation, index: SourceIndex, vocab: Vocabulary) -> None:
        self._source, self._settings = generation.record.source, generation.config.settings
        self._max_length, self._index, self._vocab = generation.config.max_length, index, vocab

    def _split_sentences(self, text: str) -> list[str]:
        return [text[slice(*span)] for span in find_sentence_spans(text, self._settings.language)]

    @cached_property
    def _leading_sentences(self) -> list[str]:
        """The first sentences of the generation's source, which may be a part of the document."""
        if self._source == self._index.source:
            spans = self._index.sentence_spans
        else:
            spans = find_sentence_spans(self._source, self._settings.language)
        return [self._source[slice(*span)] for span in spans[:_MAX_LEADING_SENTENCES]]

    def _is_supported(self, text: str) -> bool:
        return not self._index.find_unsupported_spans(text)

    def _is_within_limits(self, text: str) -> bool:
        settings = self._settings
        return not (
            (settings.words and count_words(text) > settings.words)
            or (settings.max_bytes and len(text.encode()) > settings.max_bytes)
            or (settings.sentences and len(self._split_sentences(text)) > settings.sentences)
            or self._vocab.encode(text).full_length > self._max_length
        )

    def _has_similar_length(self, text: str, best: str) -> bool:
        """Return whether `text` meets the requested length about as well as `best` does."""
        word_count = count_words(best)
        min_words = min(word_count, MIN_WORD_FRACTION * (self._settings.words or word_count))
        return count_words(text) >= min_words and (
            not self._settings.sentences
            or len(self._split_sentences(text)) >= len(self._split_sentences(best))
        )

    def repair_result(self, result: Result) -> Result:
        """Select supported hypotheses. If there are too few, replace sentences of the others."""
        best, count, is_supported = result.best, self._settings.nbest, cache(self._is_supported)
        supported = (summary for summary in result.nbest if is_supported(summary.text))
        if not is_supported(best.text):
            supported = (s for s in supported if self._has_similar_length(s.text, best.text))
        nbest = list(islice(supported, count))
        repair_count, fallback_count = int(bool(nbest) and nbest[0] is not best), 0
        for summary in islice((s for s in result.nbest if s not in nbest), count - len(nbest)):
            repaired, replaced_count = self._replace_sentences(summary)
            if not nbest:
                repair_count, fallback_count = int(not replaced_count), replaced_count
            nbest.append(repaired)
        return result._replace(
            nbest=nbest, repair_count=repair_count, fallback_count=fallback_count
        )

    def _replace_sentences(self, summary: Summary) -> tuple[Summary, int]:
        """Shorten each unsupported sentence, replace it by a source sentence, or remove it.

        Also returns the number of sentences that were replaced or removed.
        """
        text, replaced_count = summary.text, 0
        spans = find_sentence_spans(text, self._settings.language)
        # From the end, so that the remaining offsets stay valid.
        for start, end in reversed(spans):
            prefix, sentence, suffix = text[:start], text[start:end], text[end:]
            if self._is_supported(sentence):
                continue
            # The statement itself must be in the source, now that nobody is said to make it.
            reduced = next(filter(self._is_supported, iterate_reduced_sentences(sentence)), "")
            if reduced and self._index.find_source_spans(reduced):
                text = prefix + reduced + suffix
                continue
            replaced_count += 1
            is_only_sentence = not (prefix + suffix).strip()
            min_words = MIN_WORD_FRACTION * (self._settings.words or 0)
            is_too_short = count_words(prefix + suffix) < min_words
            is_required = is_only_sentence or is_too_short or bool(self._settings.sentences)
            candidates = self._list_candidates(sentence, is_required)
            if suffix.strip() or has_terminal_punctuation(sentence):
                candidates = list(map(close_sentence, candidates))
            texts = (prefix + c + suffix for c in candidates if c not in prefix and c not in suffix)
            text = next(filter(self._is_within_limits, texts), "")
            if not text and is_only_sentence and candidates:
                text = self._shorten_sentence(candidates[0])
            text = text or prefix + suffix.lstrip()
        # Joined anew, the text may split into other sentences, which the check must see too.
        text = text.strip()
        while not self._is_supported(text):
            text = text[: find_sentence_spans(text, self._settings.language)[-1][0]].strip()
        return summary._replace(text=text), replaced_count

    def _shorten_sentence(self, sentence: str) -> str:
        """Return the longest prefix that fits, with an ellipsis, and splits no number or term."""
        word_counts = range(1, count_words(sentence))
        max_words = bisect_left(
            word_counts, True, key=lambda n: not self._is_within_limits(cut_sentence(sentence, n))
        )
        prefixes = (cut_sentence(sentence, n) for n in range(max_words, 0, -1))
        protected_terms = self._settings.protected_terms
        if protected_terms and (terms := get_term_list(protected_terms).select_terms(sentence)):
            prefixes = (p for p in prefixes if terms.repair_summary(p[:-1], True)[0] == p[:-1])
        return next(filter(self._is_supported, prefixes), "")

    def _list_candidates(self, sentence: str, is_required: bool) -> list[str]:
        """Return the evidence for `sentence`. If `is_required`, add weak matches and the lead."""
        spans = self._index.find_source_spans(sentence)
        if is_required:
            spans += self._index.find_source_spans(sentence, min_gain=0)
        candidates = [self._index.source[slice(*span)] for span in spans]
        if is_required:
            candidates += self._leading_sentences
        candidates = [_DATELINE.sub("", " ".join(candidate.split())) for candidate in candidates]
        # A sentence that introduces a list is incomplete without it, so it comes last.
        return sorted(candidates, key=lambda text: text.rstrip(" .").endswith((":", "：")))

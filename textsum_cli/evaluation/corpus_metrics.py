"""Corpus-level BLEU, chrF and summary statistics, aggregated from per-summary counts.

BLEU and chrF call the two private methods that sacrebleu's own significance tests use, because
chrF has no public equivalent of them.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import batched, zip_longest
from typing import Any

import numpy as np
import regex
lazy from sacrebleu.metrics import BLEU, CHRF

from textsum_cli.errors import UserError
from textsum_cli.evaluation.examples import Example
from textsum_cli.evaluation.significance import CorpusMetric
from textsum_cli.evaluation.source_checks import SourceCheck
from textsum_cli.metrics.tokens import (
    NGRAM_ORDERS,
    count_repeated_ngrams,
    tokenize_without_stemming,
)
from textsum_cli.text import UNSPACED_SCRIPTS

_LANGUAGE_TOKENIZERS = {"zh": "zh", "ja": "ja-mecab", "ko": "ko-mecab"}
_BATCH_SIZE = 500  # sacrebleu keeps the n-grams of a whole batch in memory


def _select_tokenizer(text: str, language: str | None) -> str:
    """Return sacrebleu's tokenizer for `language` if it has one, else for the script of `text`."""
    if language in _LANGUAGE_TOKENIZERS:
        return _LANGUAGE_TOKENIZERS[language]
    scripts = r"\p{L}", UNSPACED_SCRIPTS, r"\p{Han}", r"\p{Hiragana}\p{Katakana}", r"\p{Hangul}"
    letter_count, unspaced_count, han_count, kana_count, hangul_count = (
        sum(map(len, regex.findall(f"[{character_class}]+", text))) for character_class in scripts
    )
    if 10 * (unspaced_count + hangul_count) <= letter_count:
        return "13a"
    if 2 * (han_count + kana_count + hangul_count) < unspaced_count + hangul_count:
        return "char"  # sacrebleu has no tokenizer for Thai, Lao, Khmer, Burmese or Tibetan
    # Japanese and Korean headlines can consist mostly of Han characters.
    if 20 * max(kana_count, hangul_count) <= han_count:
        return "zh"
    return _LANGUAGE_TOKENIZERS["ja" if kana_count > hangul_count else "ko"]


def _create_scorers(name: str, references: Iterable[str], language: str | None) -> tuple[Any, Any]:
    """Return sacrebleu's corpus-level and sentence-level scorers for `name`, "bleu" or "chrf".

    The tokenizer does not depend on the hypotheses, so that all systems use the same one.
    """
    if name == "chrf":
        return CHRF(), CHRF()
    tokenizer = _select_tokenizer(" ".join(references), language)
    try:
        return BLEU(tokenize=tokenizer, force=True), BLEU(effective_order=True)
    except RuntimeError:  # sacrebleu's error for a missing MeCab package
        raise UserError(
            f"BLEU for these references requires sacrebleu's {tokenizer} tokenizer. Install it "
            f"with pip install 'sacrebleu[{tokenizer[:2]}]', or use --metrics rouge,chrf."
        ) from None


def _compute_sacrebleu_statistics(
    scorer: Any, pairs: Iterable[tuple[str, Sequence[str]]]
) -> np.ndarray:
    """Return the sufficient statistics [pair, statistic] of each (hypothesis, references) pair."""
    # Normalize whitespace, because the 13a tokenizer treats "-\n" as a hyphenated word.
    rows = ([" ".join(text.split()) for text in (first, *rest)] for first, rest in pairs)
    statistics = []
    for batch in batched(rows, _BATCH_SIZE, strict=False):
        hypotheses, *references = zip_longest(*batch)
        statistics += scorer._extract_corpus_statistics(hypotheses, references)
    return np.array(statistics)


def _compute_sacrebleu_scores(scorer: Any, statistics: np.ndarray) -> np.ndarray:
    """Return the score of each row of `statistics` [row, statistic]."""
    rows = statistics.round().astype(int).tolist()
    return np.array([scorer._compute_score_from_stats(row).score for row in rows])


def compute_sacrebleu_metric(
    name: str, examples: Sequence[Example], language: str | None
) -> tuple[CorpusMetric, str]:
    """Return the metric `name`, "bleu" or "chrf", and sacrebleu's signature for it."""
    scorer, sentence_scorer = _create_scorers(name, (e.references[0] for e in examples), language)
    metric = CorpusMetric(
        _compute_sacrebleu_statistics(scorer, ((e.text, e.references) for e in examples)),
        partial(_compute_sacrebleu_scores, scorer),
        partial(_compute_sacrebleu_scores, sentence_scorer),
    )
    reference_counts = {len(example.references) for example in examples}
    # -1 is sacrebleu's value for a variable number of references.
    scorer.num_refs = reference_counts.pop() if len(reference_counts) == 1 else -1
    return metric, str(scorer.get_signature())


def _create_rate_metrics(
    prefix: str, counts: list[list[tuple[int, int]]]
) -> dict[str, CorpusMetric]:
    """Return a percentage for each n-gram order, from `counts` [example, order, (count, total)]."""
    table = np.array(counts) * [100, 1]
    return {f"{prefix}{order}": CorpusMetric(table[:, i]) for i, order in enumerate(NGRAM_ORDERS)}


def compute_summary_statistics(
    names: Collection[str], examples: Sequence[Example], checks: Sequence[SourceCheck]
) -> dict[str, CorpusMetric]:
    """Return the reference-free metrics in `names`, by their JSON keys.

    Novelty and repetition are percentages of n-grams; `unsupported` is a percentage of summaries.
    """
    metrics = {}
    summary_tokens = [tokenize_without_stemming(example.text) for example in examples]
    if "length" in names:
        metrics["length"] = CorpusMetric.from_values(list(map(len, summary_tokens)))
    if "novelty" in names:
        metrics |= _create_rate_metrics("novel", [check.novel_counts or [] for check in checks])
    if "repetition" in names:
        metrics |= _create_rate_metrics(
            "repeated", list(map(count_repeated_ngrams, summary_tokens))
        )
    if "unsupported" in names:
        values = [100 if check.unsupported_spans else 0 for check in checks]
        metrics["unsupported"] = CorpusMetric.from_values(values)
    return metrics

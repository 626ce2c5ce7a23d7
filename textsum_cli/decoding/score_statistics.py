"""The totals of scored summaries, and the warnings about what was truncated or left out."""

import logging
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from textsum_cli.data.vocab import UNK
from textsum_cli.errors import MAX_LISTED_NAMES, format_names
from textsum_cli.results import Result, SummaryScore, compute_perplexity

log = logging.getLogger(__name__)


@dataclass
class CorpusScore:
    """The totals of one summary for each source."""

    count: int = 0
    token_count: int = 0
    log_probability: float = 0.0
    score_sum: float = 0.0
    unknown_token_count: int = 0
    truncated_count: int = 0
    unreachable_count: int = 0

    @property
    def perplexity(self) -> float:
        return compute_perplexity(self.log_probability, self.token_count)

    @property
    def mean_score(self) -> float:
        return self.score_sum / self.count if self.count else math.nan

    def add_score(self, score: SummaryScore) -> None:
        self.count += 1
        self.token_count += len(score.ids)
        self.log_probability += score.log_probability
        self.score_sum += score.score
        self.unknown_token_count += score.ids.count(UNK)
        self.truncated_count += score.is_truncated
        self.unreachable_count += not score.is_reachable

    def to_json(self) -> dict[str, Any]:
        values = {name: value for name, value in vars(self).items() if name != "score_sum"}
        return values | {"perplexity": self.perplexity, "mean_score": self.mean_score}

    def log_warnings(self, label: str) -> None:
        """`label` is a plural noun for the summaries."""
        if self.truncated_count:
            log.warning(
                f"{self.truncated_count:,} of {self.count:,} {label} exceed the model's positions. "
                "They were truncated, and scored without an end token."
            )
        if self.unknown_token_count:
            log.warning(
                f"{self.unknown_token_count:,} of {self.token_count:,} tokens of the {label} are "
                "unknown to the model, and were scored as <unk>."
            )


class Scores(NamedTuple):
    """The return value of `Summarizer.score_summaries`."""

    examples: list[SummaryScore | None]  # None for a blank source
    corpus: CorpusScore


@dataclass
class SourceStatistics:
    count: int = 0
    blank_count: int = 0
    truncated_count: int = 0
    truncated_names: tuple[str, ...] = ()

    def add_result(self, name: str, result: Result) -> None:
        self.count += 1
        self.blank_count += result.is_blank
        if result.source.is_truncated or result.source.is_sentence_truncated:
            self.truncated_count += 1
            self.truncated_names = (*self.truncated_names, name)[:MAX_LISTED_NAMES]

    def log_warnings(self) -> None:
        if count := self.truncated_count:
            log.warning(
                f"{count:,} of {self.count:,} sources were truncated at the model's limit, as in "
                f"decode: {format_names(self.truncated_names, count)}."
            )
        if count := self.blank_count:
            log.warning(f"{count:,} of {self.count:,} sources were blank, and have no score.")

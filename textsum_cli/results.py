"""The return types of a summarizer."""

import math
import sys
from typing import Any, NamedTuple

import msgspec
import numpy as np

from textsum_cli.data.vocab import EncodedText
from textsum_cli.version import __version__


class Provenance(msgspec.Struct, frozen=True):
    """What determines a summary, besides its source."""

    fingerprint: str  # of the model's weights, or the name of an extractive method
    settings: dict[str, Any]  # the enabled settings that affect the text, and the precision
    textsum_version: str = __version__


class Summary(NamedTuple):
    """One detokenized hypothesis."""

    text: str
    score: float  # log-probability / length ** length_penalty
    ids: list[int]
    hit_limit: bool  # whether generation stopped at max_length
    removed_fragment_count: int = 0  # fragments of protected terms that `text` omits from `ids`


def compute_perplexity(log_probability: float, token_count: int) -> float:
    """Return infinity after an overflow, and NaN without tokens."""
    loss = -log_probability / token_count if token_count else math.nan
    return math.inf if loss > math.log(sys.float_info.max) else math.exp(loss)


class SummaryScore(NamedTuple):
    """The probability of a given summary under a model."""

    text: str
    ids: list[int]  # the scored tokens, including the start and end tokens
    token_log_probabilities: list[float]  # natural logarithms
    score: float  # the `Summary.score` that a search with the same settings gives these tokens
    is_reachable: bool  # whether that search's length limits and token bans allow the summary
    is_truncated: bool  # at the model's position limit; it then has no end token

    @property
    def log_probability(self) -> float:
        return sum(self.token_log_probabilities)

    @property
    def perplexity(self) -> float:
        return compute_perplexity(self.log_probability, len(self.ids))


class SentenceEvidence(NamedTuple):
    """One summary sentence, and what its source has for it."""

    text: str
    source_spans: list[tuple[int, int]]  # the offsets of supporting source sentences, best first
    unsupported_entities: list[str]  # the numbers, dates and names that the source lacks


class Result(NamedTuple):
    """The summaries of one document."""

    nbest: list[Summary]  # best first; a blank source has one blank summary
    source: EncodedText  # for a chunked document, the concatenated summaries of its chunks
    chunk_count: int = 1  # the number of chunks that the document was split into
    is_blank: bool = False  # whether the source was blank
    provenance: Provenance | None = None  # None only inside a task
    sections: tuple[tuple[str, str], ...] = ()  # (heading, summary), with the setting `sections`
    # The next three are set by the setting `check_faithfulness`.
    evidence: tuple[SentenceEvidence, ...] | None = None  # for each sentence of `best`
    repair_count: int = 0  # searches that were repaired without source text
    fallback_count: int = 0  # generated sentences that were replaced by source text, or removed
    parts: tuple[Result, ...] = ()  # the results that it concatenates; `source` is one of theirs
    scores: tuple[SummaryScore, ...] = ()  # only from scoring: one for each given summary

    @property
    def best(self) -> Summary:
        return self.nbest[0]


class Attention(NamedTuple):
    """The cross-attention weights of one summary, with token labels for both axes."""

    source: list[str]
    summary: list[str]
    weights: np.ndarray  # [summary, source]
    copy_probabilities: np.ndarray | None  # [summary]: the copy probability, 1 - p_gen

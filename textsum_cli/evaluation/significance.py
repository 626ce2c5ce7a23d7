"""Confidence intervals and paired tests, for metrics with additive sufficient statistics."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from textsum_cli.settings import ScoreSettings

type ScoreFunction = Callable[[np.ndarray], np.ndarray]  # [row, statistic] -> [row]
type RunMetrics = Sequence[CorpusMetric]  # one metric, for each run of a system

SIGNIFICANCE_LEVEL = 0.05
_MIN_RESAMPLES_PER_TEST = 200  # makes the smallest adjusted p-value 0.005
_MAX_BLOCK_ELEMENTS = 4_000_000  # random numbers in memory at a time


def _compute_ratio(sums: np.ndarray) -> np.ndarray:
    return sums[:, 0] / np.where(sums[:, 1] > 0, sums[:, 1], 1)


class CorpusMetric(NamedTuple):
    """Per-example statistics, and the function that maps their sums to a score."""

    statistics: np.ndarray  # [example, statistic]
    compute_scores: ScoreFunction = _compute_ratio
    compute_example_scores: ScoreFunction | None = None  # defaults to compute_scores

    @classmethod
    def from_values(cls, values: Sequence[float] | np.ndarray) -> CorpusMetric:
        """Return the metric whose corpus score is the mean of `values`."""
        return cls(np.stack([np.asarray(values, dtype=float), np.ones(len(values))], 1))

    @property
    def example_scores(self) -> np.ndarray:
        return (self.compute_example_scores or self.compute_scores)(self.statistics)

    @property
    def corpus_score(self) -> float:
        return float(self.compute_scores(self.statistics.sum(0, keepdims=True))[0])


def _compute_weighted_sums(
    tables: Sequence[np.ndarray], weight_blocks: Iterator[np.ndarray]
) -> list[np.ndarray]:
    """Return each table's sums [resample, statistic] under the same weights [resample, example]."""
    statistics = np.hstack(tables).astype(float)
    sums = np.vstack([weights @ statistics for weights in weight_blocks])
    return np.hsplit(sums, np.cumsum([table.shape[1] for table in tables])[:-1])


def _draw_integer_blocks(
    upper_bound: int, example_count: int, settings: ScoreSettings
) -> Iterator[np.ndarray]:
    """Yield random integers [resample, example] below `upper_bound`, in blocks of resamples."""
    rng, size = np.random.default_rng(settings.seed), max(1, _MAX_BLOCK_ELEMENTS // example_count)
    for start in range(0, settings.resamples, size):
        yield rng.integers(upper_bound, size=(min(size, settings.resamples - start), example_count))


def draw_bootstrap_scores(
    metrics: Sequence[CorpusMetric], settings: ScoreSettings
) -> list[np.ndarray]:
    """Return each metric's scores [resample] on the same bootstrap resamples of the examples."""
    example_count = len(metrics[0].statistics)
    weight_blocks = (
        np.array([np.bincount(indices, minlength=example_count) for indices in block])
        for block in _draw_integer_blocks(example_count, example_count, settings)
    )
    metric_sums = _compute_weighted_sums([metric.statistics for metric in metrics], weight_blocks)
    return [metric.compute_scores(sums) for metric, sums in zip(metrics, metric_sums, strict=True)]


def compute_interval(bootstrap_scores: np.ndarray) -> tuple[float, float]:
    """Return the 95% percentile interval."""
    low, high = np.quantile(bootstrap_scores, [0.025, 0.975]).tolist()
    return low, high


def compute_mean_score(runs: RunMetrics) -> float:
    return float(np.mean([run.corpus_score for run in runs]))


def compute_score_deviation(runs: RunMetrics) -> float | None:
    """Return the sample standard deviation of the runs' scores, or None for one run."""
    return float(np.std([run.corpus_score for run in runs], ddof=1)) if len(runs) > 1 else None


def draw_seed_errors(systems: Sequence[RunMetrics], settings: ScoreSettings) -> np.ndarray:
    """Return draws [resample] of the error that training seeds cause in a mean or a difference.

    Each system with several runs adds its standard error times Student's t, which for two systems
    is the Behrens-Fisher distribution. Bootstrapping 2 or 3 runs, or Welch's approximation, would
    treat a deviation that is small by chance as known, and exceed the significance level.
    """
    rng, errors = np.random.default_rng([settings.seed, 1]), np.zeros(settings.resamples)
    for runs in systems:
        if deviation := compute_score_deviation(runs):
            errors += deviation / len(runs) ** 0.5 * rng.standard_t(len(runs) - 1, len(errors))
    return errors


def _average_statistics(runs: RunMetrics) -> CorpusMetric:
    return runs[0]._replace(statistics=np.mean([run.statistics for run in runs], 0))


def compute_p_values(
    pairs: Sequence[tuple[RunMetrics, RunMetrics]], settings: ScoreSettings
) -> list[float]:
    """Return a two-sided p-value for each pair of systems, by approximate randomization.

    It is the fraction of random swaps of the two systems' summaries whose absolute score
    difference is at least the observed one. Unlike a bootstrap test, it is valid on small samples.
    An example's runs are swapped together, and `draw_seed_errors` is added to the differences.
    """
    if not pairs:
        return []
    averages = [(_average_statistics(a), _average_statistics(b)) for a, b in pairs]
    swap_masks = _draw_integer_blocks(2, len(averages[0][0].statistics), settings)
    deltas = _compute_weighted_sums([b.statistics - a.statistics for a, b in averages], swap_masks)
    p_values = []
    for pair, (a, b), delta in zip(pairs, averages, deltas, strict=True):
        scores_a = a.compute_scores(a.statistics.sum(0) + delta)
        scores_b = b.compute_scores(b.statistics.sum(0) - delta)
        null_differences = scores_a - scores_b + draw_seed_errors(pair, settings)
        is_extreme = np.abs(null_differences) >= abs(a.corpus_score - b.corpus_score) - 1e-9
        p_values.append((int(is_extreme.sum()) + 1) / (len(is_extreme) + 1))
    return p_values


def select_resample_count(test_count: int, settings: ScoreSettings) -> int:
    """Return the resample count for a family of tests. With too few, none could be significant."""
    return max(settings.resamples, _MIN_RESAMPLES_PER_TEST * test_count)


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Apply Holm's correction, which bounds the family-wise error rate under any dependence."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(p_values), 0, -1))
    return adjusted.clip(max=1).tolist()

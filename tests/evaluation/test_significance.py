"""Bootstrap confidence intervals and the paired significance test."""

import math

import numpy as np
import pytest

from textsum_cli.evaluation.significance import (
    SIGNIFICANCE_LEVEL,
    CorpusMetric,
    adjust_p_values,
    compute_interval,
    compute_p_values,
    draw_bootstrap_scores,
)
from textsum_cli.settings import ScoreSettings


def test_interval_matches_the_normal_approximation_and_depends_on_the_seed():
    values = np.random.default_rng(0).normal(40, 10, 400)
    metrics = [CorpusMetric.from_values(values)]
    interval, same_seed_interval, other_seed_interval = (
        compute_interval(draw_bootstrap_scores(metrics, ScoreSettings(seed=seed))[0])
        for seed in (1, 1, 2)
    )
    margin = 1.96 * values.std() / math.sqrt(400)
    assert interval == same_seed_interval != other_seed_interval
    assert interval == pytest.approx((values.mean() - margin, values.mean() + margin), abs=0.15)


def test_p_value_matches_the_exact_permutation_test_on_a_small_sample():
    system, baseline = map(CorpusMetric.from_values, ([3, 4, 5, 9], [1, 2, 4, 2]))
    pairs = [([system], [baseline]), ([system], [system])]
    p_values = compute_p_values(pairs, ScoreSettings(resamples=20_000))
    assert p_values == [pytest.approx(2 / 2**4, abs=0.01), 1]


def test_holm_correction_matches_known_values():
    adjusted_p_values = adjust_p_values([0.04, 0.01, 0.03, 0.005, 0.6, 0.9])
    assert adjusted_p_values == pytest.approx([0.12, 0.05, 0.12, 0.03, 1, 1])


def test_p_value_is_that_of_a_t_test_if_seed_variance_dominates():
    runs = [CorpusMetric.from_values(np.full(400, score)) for score in (1.0, 2.0, 3.0)]
    baseline = [CorpusMetric.from_values(np.zeros(400))]
    (p_value,) = compute_p_values([(runs, baseline)], ScoreSettings(resamples=10_000))
    t_statistic = 2 * math.sqrt(3)
    expected = 1 - t_statistic / math.sqrt(2 + t_statistic**2)  # with 2 degrees of freedom
    assert p_value == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("run_counts", [(1, 1, 1, 1, 1), (1, 2, 3, 3, 5)])
def test_five_equal_systems_have_a_false_mark_in_at_most_5_percent_of_tables(run_counts):
    rng, table_count, example_count = np.random.default_rng(0), 400, 30

    def simulate_runs(run_count):
        seed_effects = rng.normal(0, 5 if run_count > 1 else 0, (run_count, 1))
        scores = seed_effects + rng.normal(40, 10, (run_count, example_count))
        return list(map(CorpusMetric.from_values, scores))

    false_mark_count = 0
    for seed in range(table_count):
        baseline, *systems = map(simulate_runs, run_counts)
        p_values = compute_p_values(
            [(runs, baseline) for runs in systems], ScoreSettings(seed=seed)
        )
        false_mark_count += min(adjust_p_values(p_values)) <= SIGNIFICANCE_LEVEL
    assert 0 < false_mark_count / table_count <= 0.05 + 2 * math.sqrt(0.05 * 0.95 / table_count)

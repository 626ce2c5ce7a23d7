"""Simulate tables of five systems, and count those that have a significance mark.

A simulated run takes each summary from one of two real systems, the pointer-generator or lead-3.
A summary is empty with a probability that is drawn once for each run, which is the seed variance.
Under the null hypothesis, all systems have the same expected probability.
"""

import argparse

import numpy as np
from common import DATA_DIRECTORY, print_markdown_table, read_jsonl

from textsum_cli.evaluation.significance import (
    SIGNIFICANCE_LEVEL,
    CorpusMetric,
    adjust_p_values,
    compute_p_values,
    select_resample_count,
)
from textsum_cli.metrics.rouge import Rouge
from textsum_cli.sentences import split_sentences
from textsum_cli.settings import ScoreSettings

MEAN_EMPTY_PROBABILITY = 0.2
# The number of runs of each system, and the seeds' standard deviation in ROUGE-1 points.
SCENARIOS = [
    ([1, 1, 1, 1, 1], 0),
    ([3, 3, 3, 3, 3], 0),
    ([3, 3, 3, 3, 3], 2),
    ([1, 2, 3, 3, 5], 2),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tables", type=int, default=1000)
parser.add_argument("--examples", type=int, default=200)
args = parser.parse_args()

directory = DATA_DIRECTORY / "cnndm_system_outputs"
articles = read_jsonl(directory / "test.jsonl.gz")
outputs = {row["id"]: row for row in read_jsonl(directory / "pointer_gen_cov.jsonl.gz")}
rouge = Rouge()
real_scores = (
    100
    * np.array(  # [example, real system, ROUGE type]
        [
            [
                rouge.score_example(text, [outputs[row["id"]]["summary"]])[:, 2]
                for text in (
                    outputs[row["id"]]["hypothesis"],
                    "\n".join(split_sentences(row["source"], None)[:3]),
                )
            ]
            for row in articles
        ]
    )
)
rng = np.random.default_rng(1)


def simulate_system(indices: np.ndarray, run_count: int, deviation: float) -> np.ndarray:
    """Return scores [ROUGE type, run, example]. A system with one run has no seed variance."""
    shape = run_count, len(indices)
    probability_deviation = deviation / real_scores[..., 0].mean() * (run_count > 1)
    probabilities = rng.normal(MEAN_EMPTY_PROBABILITY, probability_deviation, (run_count, 1))
    # The runs of a system share the choice of the real system, so their errors are correlated.
    scores = real_scores[indices, rng.integers(2, size=len(indices))]
    return scores.T[:, None] * (rng.random(shape) >= probabilities)


def compute_table_p_values(systems: list[np.ndarray], seed: int) -> list[float]:
    baseline, *others = (
        [list(map(CorpusMetric.from_values, runs)) for runs in system] for system in systems
    )
    pairs = [pair for system in others for pair in zip(system, baseline, strict=True)]
    resample_count = select_resample_count(len(pairs), ScoreSettings())
    return compute_p_values(pairs, ScoreSettings(resamples=resample_count, seed=seed))


def simulate_scenario(run_counts: list[int], deviation: float) -> list[str]:
    min_p_values = []
    for seed in range(args.tables):
        indices = rng.integers(len(real_scores), size=args.examples)
        systems = [simulate_system(indices, count, deviation) for count in run_counts]
        p_values = fixed_run_p_values = compute_table_p_values(systems, seed)
        if max(run_counts) > 1:
            averages = [system.mean(1, keepdims=True) for system in systems]
            fixed_run_p_values = compute_table_p_values(averages, seed)
        variants = adjust_p_values(p_values), p_values, adjust_p_values(fixed_run_p_values)
        min_p_values.append(list(map(min, variants)))
    rates = (np.array(min_p_values) <= SIGNIFICANCE_LEVEL).mean(0)
    return [", ".join(map(str, run_counts)), str(deviation), *(f"{rate:.1%}" for rate in rates)]


print_markdown_table(
    ["Runs", "Seed deviation", "False marks", "Without the correction", "Ignoring seeds"],
    (simulate_scenario(*scenario) for scenario in SCENARIOS),
)

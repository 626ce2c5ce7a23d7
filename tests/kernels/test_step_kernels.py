"""The CPU kernels of a search step, compared with their reference implementations."""

from types import SimpleNamespace

import pytest
import torch
from helpers import create_runtime
from hypothesis import given
from hypothesis import strategies as st

from textsum_cli.data.vocab import PAD
from textsum_cli.kernels.pointer import CUE_COUNT, WeightedCues
from textsum_cli.kernels.reference import Kernels
from textsum_cli.models.copy import CopyHead

LENGTHS = torch.tensor([1, 16, 37])
CAPACITY, MAX_LENGTH = 64, 37


@pytest.fixture(autouse=True)
def seed_and_disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_kernels_agree(compute, tolerance=2e-5):
    actual, expected = compute(create_runtime().kernels), compute(Kernels())
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=1e-5)


def generate_sources():
    return torch.randint(4, 20, (3, CAPACITY)) * (torch.arange(CAPACITY) < LENGTHS[:, None])


@pytest.mark.parametrize("query_count", [1, 4, 7])
@pytest.mark.parametrize(
    ("is_additive", "key_scale", "query_scale"),
    [(False, 1, 0.5), (True, 1, 1), (True, 50, 1), (True, 50, 50)],
)
def test_fused_attention_matches_reference(is_additive, key_scale, query_scale, query_count):
    keys, values = torch.randn(3, CAPACITY, 32) * key_scale, torch.randn(3, CAPACITY, 64)
    queries, key_bias = torch.randn(3, query_count, 32) * query_scale, torch.randn(3, CAPACITY)
    flags = torch.rand(3, query_count, CUE_COUNT, CAPACITY) < 0.3
    flags[:, :, 1] &= flags[:, :, 0]
    cues, v = WeightedCues(torch.randn(flags.shape[:3]), flags), torch.randn(32)

    def attend(kernels):
        memory = kernels.create_memory(
            keys, values, LENGTHS, v if is_additive else None, MAX_LENGTH
        )
        outputs = memory.attend(queries), memory.attend(queries, cues, key_bias)
        return outputs, memory.read_continuation(flags)

    assert_kernels_agree(attend)


def test_cue_update_matches_reference():
    folded_ids = torch.arange(16) // 2 * 2  # ids from 16 on are out of the vocabulary
    source, steps = generate_sources() // 4 * 4, torch.randint(4, 20, (6, 3, 5))

    def update_cues(kernels):
        cues, history = torch.zeros(3, 5, CUE_COUNT, CAPACITY, dtype=torch.bool), []
        for tokens in steps:
            kernels.update_cues(cues, source, tokens, folded_ids, MAX_LENGTH)
            history.append(cues.clone())
        assert torch.stack(history).any((0, 1, 2, 4)).all()
        return history

    assert_kernels_agree(update_cues, tolerance=0)


@pytest.mark.parametrize("shift", [-200.0, 0.0, 200.0])
def test_copy_mixture_matches_reference(shift):
    sources, logits = generate_sources(), torch.randn(3, 2, 24) * 5
    logits[..., 16:] = -torch.inf  # out-of-vocabulary tokens, which can only be copied
    scores = torch.randn(3, 2, MAX_LENGTH) * 9
    attention = scores.masked_fill(sources[:, None, :MAX_LENGTH] == PAD, -torch.inf).softmax(-1)
    shifts, index = shift + torch.randn(3, 2), CopyHead.build_index(sources)

    def mix_distributions(kernels):
        kernels.add_copy_probabilities(output := logits.clone(), shifts, attention, *index.values())
        return output[..., PAD + 1 :]

    assert_kernels_agree(mix_distributions)


@pytest.mark.parametrize("window", [1, 2])
def test_viterbi_transitions_match_reference(window):
    logits, normalizer = torch.randn(3, 5**window, 5).round(), torch.randn(3, 5**window).round()
    logits[0], logits[1, :, 2], normalizer[:, 1] = -torch.inf, -torch.inf, torch.nan
    state = SimpleNamespace(cumulative_log_probs=torch.randn(normalizer.shape).round())
    assert_kernels_agree(lambda kernels: kernels.select_transitions(logits, normalizer, state), 0)


def test_lstm_cell_matches_reference():
    gates, cell = torch.randn(3, 2, 128) * 5, torch.randn(3, 2, 32)
    assert_kernels_agree(lambda kernels: kernels.apply_lstm_cell(gates, cell), tolerance=1e-6)


@given(
    vocab_size=st.integers(1, 1500),
    k=st.integers(1, 70),
    level_count=st.sampled_from([1, 3, 10**6]),
    masked_fraction=st.sampled_from([0, 0.3, 0.99]),
)
def test_top_k_equals_a_stable_sort(vocab_size, k, level_count, masked_fraction):
    scores, k = torch.randint(level_count, (2, 3, vocab_size)).float(), min(k, vocab_size)
    scores[torch.rand(scores.shape) < masked_fraction] = -torch.inf
    values, indices = (x[..., :k] for x in scores.sort(descending=True, stable=True))
    expected = values, indices * values.isfinite()
    torch.testing.assert_close(create_runtime().kernels.select_top_k(scores, k), expected)

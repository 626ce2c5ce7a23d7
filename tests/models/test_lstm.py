"""The copy head and the span cues. test_classic.py has the network's equations."""

import pytest
import torch
from helpers import VOCAB, create_random_model

from textsum_cli.data.vocab import UNK
from textsum_cli.kernels.pointer import CUE_COUNT
from textsum_cli.models.copy import compute_mixed_log_probs


@pytest.mark.parametrize("gate", [-1e4, 1e4])
def test_a_saturated_gate_stays_finite(gate):
    gates = torch.full((3,), gate, requires_grad=True)
    attention = torch.tensor([[1.0, 0.0]] * 3, requires_grad=True)
    source, targets = torch.tensor([[5, 10]] * 3), torch.tensor([5, 10, UNK])
    log_probs = compute_mixed_log_probs(
        torch.full((3,), -2.0), gates, attention, source, targets, 10
    )
    log_probs.sum().backward()
    assert all(tensor.isfinite().all() for tensor in (log_probs, gates.grad, attention.grad))


def test_cues_mark_source_tokens_that_continue_the_summary():
    span_cues = create_random_model().cues
    fixed = span_cues.build_index(torch.tensor(VOCAB.encode("w0 w1 w2 w9 w1 w3").ids)[None].long())
    running = {"cues": torch.zeros(1, 1, CUE_COUNT, 6, dtype=torch.bool)}
    for token in VOCAB.encode("W0 W1").ids.tolist():
        cues = span_cues.step(fixed, running, torch.tensor([[token]]), 6)
    assert cues[0, 0].int().tolist() == [[0, 0, 1, 0, 0, 1], [0, 0, 1, 0, 0, 0], [1, 1, 0, 0, 1, 0]]

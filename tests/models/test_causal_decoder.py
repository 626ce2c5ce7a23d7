"""Decoder-only models: shared prefixes, attention windows, drafts and chunked packing."""

import copy

import numpy as np
import pytest
import torch
from helpers import VOCAB, create_random_model, create_runtime
from model_helpers import CPU, compute_teacher_forced_log_probs

from textsum_cli.data.vocab import BOS
from textsum_cli.kernels.reference import Kernels
from textsum_cli.models.base import Sources
from textsum_cli.models.transformer import causal_decoder
from textsum_cli.slots import Capacity

PREFIX = np.arange(5, 16)
PROMPTS = [
    np.append(PREFIX, np.arange(60) % 17 + 4),
    np.array([9]),
    np.append(PREFIX, 7),
    PREFIX,
    np.arange(30, 4, -1) % 20 + 4,
]
TARGET = [8, 5, 12, 6, 9, 4, 11]


@torch.inference_mode()
def admit_prompts(model, kernels, prefix=PREFIX[:0], precision="fp32", batch_size=5):
    decoder = copy.copy(model.create_decoder(create_runtime(kernels=kernels, precision=precision)))
    decoder.shared_prefix = prefix
    decoder.allocate(Capacity.from_lengths(len(PROMPTS), 1, 71, len(TARGET), 0))
    for slots in torch.arange(len(PROMPTS)).split(batch_size):
        decoder.admit(slots, decoder.encode(Sources.from_rows([PROMPTS[i] for i in slots], CPU)))
    return decoder


@torch.inference_mode()
def score_target(decoder, draft_length):
    """Return the log-probabilities [prompt, position] of TARGET. Drafts end in a wrong token."""
    inputs, log_probs = [BOS, *TARGET[:-1]], []
    for start in range(0, len(TARGET), draft_length):
        tokens = inputs[start : start + draft_length]
        rejected = [13] if draft_length > 1 and start + draft_length < len(TARGET) else []
        score = decoder.step if draft_length == 1 else decoder.score_draft
        rows = torch.tensor(tokens + rejected).repeat(len(PROMPTS), 1)
        scores = score(rows, torch.full((len(PROMPTS),), start), 71)
        log_probs.append((scores.logits - scores.normalizer[..., None])[:, : len(tokens)])
    return torch.cat(log_probs, 1)[:, range(len(TARGET)), TARGET]


def score_with_teacher_forcing(model):
    model.move_to_runtime(create_runtime(kernels="plain"))
    return torch.stack([compute_teacher_forced_log_probs(model, ids, TARGET) for ids in PROMPTS])


@pytest.mark.parametrize("kernels", ["plain", "tuned"])
@pytest.mark.parametrize("window", [None, 3, 40])
def test_steps_and_drafts_equal_teacher_forcing_with_a_shared_prefix(kernels, window):
    model = create_random_model("transformer", "decoder-only", attention_window=window)
    expected = score_with_teacher_forcing(model)
    for prefix, draft_length in [(PREFIX[:0], 1), (PREFIX, 1), (PREFIX, 3)]:
        actual = score_target(admit_prompts(model, kernels, prefix), draft_length)
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)


def test_a_window_hides_earlier_tokens():
    model = create_random_model("transformer", "decoder-only", attention_window=3)
    # Two layers reach 4 tokens back.
    first, second, third = (
        compute_teacher_forced_log_probs(model, np.array([*start, 6, 7, 8, 9]), [5])
        for start in ([10, 11], [12, 11], [10, 12])
    )
    assert first == pytest.approx(second, abs=1e-6) and first != pytest.approx(third, abs=1e-4)


@pytest.mark.parametrize("kernels", ["plain", "tuned"])
@pytest.mark.parametrize(
    ("variant", "options"),
    [("bart", {}), ("flan", {}), ("bart", {"position_encoding": "sinusoidal"})],
)
def test_encoder_decoder_drafts_equal_teacher_forcing(kernels, variant, options):
    model = create_random_model("transformer", variant, **options)
    actual = score_target(admit_prompts(model, kernels), 3)
    torch.testing.assert_close(actual, score_with_teacher_forcing(model), rtol=0, atol=2e-4)


def test_the_shared_prefix_is_embedded_once(monkeypatch):
    model, token_counts = create_random_model("transformer", "decoder-only"), []
    embed = type(model).embed
    monkeypatch.setattr(
        type(model), "embed", lambda self, ids: token_counts.append(len(ids)) or embed(self, ids)
    )
    admit_prompts(model, "plain", PREFIX)
    assert sum(token_counts) == sum(map(len, PROMPTS)) - len(PREFIX)  # two prompts reuse it


@pytest.mark.parametrize("kernels", ["plain", "tuned"])
@pytest.mark.parametrize("window", [None, 3])
def test_a_chunked_prompt_gives_the_same_scores(monkeypatch, kernels, window):
    model = create_random_model("transformer", "decoder-only", attention_window=window)
    expected = score_with_teacher_forcing(model)
    monkeypatch.setattr(causal_decoder, "PREFILL_CHUNK_SIZE", 5)  # 11, 26 and 71 leave one token
    for prefix in PREFIX[:0], PREFIX:
        actual = score_target(admit_prompts(model, kernels, prefix, batch_size=1), 1)
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)


def test_a_chunked_feed_forward_gives_the_same_scores(monkeypatch):
    model = create_random_model("transformer", "decoder-only")
    expected = score_with_teacher_forcing(model)
    monkeypatch.setattr(Kernels, "max_feed_forward_elements", 2 * 64 * 7)
    actual = score_target(admit_prompts(model, "tuned"), 1)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
@torch.inference_mode()
def test_a_16_bit_table_is_packed_like_its_float_copy(precision):
    kernels = create_runtime(precision=precision).kernels
    weight, bias = torch.randn(12_345, 64).bfloat16(), torch.randn(12_345)
    x = torch.randn(len(VOCAB), 64)
    assert torch.equal(kernels.linear(weight, bias)(x), kernels.linear(weight.float(), bias)(x))

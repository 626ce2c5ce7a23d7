"""Decoding with several models."""

import numpy as np
import pytest
import torch
from graph_helpers import META, NoHostTransferMode
from helpers import (
    TINY_OPTIONS,
    VOCAB,
    create_random_model,
    create_runtime,
    create_summarizer,
    generate_texts,
    parse_jsonl,
    write_jsonl,
)
from model_helpers import assert_same_summaries, compute_teacher_forced_log_probs, decode_best

from textsum_cli import Summarizer, UserError
from textsum_cli.checkpoints.checkpoint import Checkpoint, ModelMetadata
from textsum_cli.checkpoints.headers import CheckpointHeader, DataReference
from textsum_cli.data.vocab import EOS, ListVocabulary
from textsum_cli.decoding import writers
from textsum_cli.kernels.reference import Kernels
from textsum_cli.kernels.runtime import Runtime
from textsum_cli.models.ensemble import EnsembleDecoder
from textsum_cli.slots import Capacity

TEXTS = generate_texts(6)
PLAIN_FLAGS = "--set", "kernels=plain", "--precision", "fp32"


def create_ensemble(*models, kernels="plain"):
    runtime = create_runtime(kernels=kernels)
    decoder = EnsembleDecoder([model.create_decoder(runtime) for model in models])
    return Summarizer(decoder, ModelMetadata(VOCAB, 300, {"max_length": 8}), runtime)


def save_model(directory, arch="lstm-attn", variant="default", vocab=VOCAB, source_limit=300):
    header = CheckpointHeader(
        arch=arch,
        options=TINY_OPTIONS[arch][variant],
        decode={"max_length": 8},
        max_source_length=source_limit,
        vocab_fingerprint=vocab.fingerprint,
        data=DataReference("", "", ""),
        step=0,
    )
    directory.mkdir()
    checkpoint = Checkpoint(directory, header, vocab)
    checkpoint.write(create_random_model(arch, variant, vocab).state_dict())
    return checkpoint


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        (("lstm-attn", "default"), {"batch_size": 4}),
        (("abs", "attention"), {"recombine": True}),
        (("transformer", "bart"), {"search": "greedy", "repetition_penalty": 1.5, "batch_size": 1}),
        (("transformer", "decoder-only"), {}),
    ],
    ids=str,
)
def test_an_ensemble_of_a_model_with_itself_equals_that_model(variant, settings):
    model, settings = create_random_model(*variant), settings | {"max_length": 8}
    assert_same_summaries(
        decode_best(create_ensemble(model, model), TEXTS, **settings),
        decode_best(create_summarizer(model, kernels="plain"), TEXTS, **settings),
    )


@pytest.mark.parametrize("kernels", ["plain", "tuned"])
def test_a_score_is_the_logarithm_of_the_mean_probabilities(kernels):
    variants = [("lstm-attn", name) for name in ("classic", "default", "additive")]
    models = [create_random_model(*variant) for variant in [*variants, ("transformer", "default")]]
    texts = [*TEXTS, "rare1 rare2 rare1"]
    results = list(
        create_ensemble(*models, kernels=kernels).stream(texts, nbest=4, min_length=2, batch_size=3)
    )
    assert any(max(summary.ids) >= len(VOCAB) for summary in results[-1].nbest)
    for result in results:
        for summary in result.nbest[::3]:
            target = np.array(summary.ids if summary.hit_limit else [*summary.ids, EOS])
            probabilities = torch.stack(
                [compute_teacher_forced_log_probs(m, result.source.ids, target) for m in models]
            ).exp()
            probabilities[0, target >= len(VOCAB)] = 0  # it has no copy head
            expected = float(probabilities.mean(0).log().mean())
            assert summary.score == pytest.approx(expected, abs=1e-4)


def test_concurrent_engines_do_not_share_the_buffers_of_members():
    with create_ensemble(create_random_model(), create_random_model("abs", "conv")) as ensemble:
        expected = [decode_best(ensemble, TEXTS[:1], beam=beam, min_length=8)[0] for beam in (2, 3)]
        futures = [ensemble.submit(TEXTS[0], beam=beam, min_length=8) for beam in (2, 3)]
        assert_same_summaries([future.result().best for future in futures], expected)


def test_attention_and_copy_probabilities_are_means():
    models = create_random_model(), create_random_model(variant="classic")
    ensemble = create_ensemble(*models)
    [result] = ensemble.stream(["w1 w2 w3 w4"], min_length=3)
    actual = ensemble.compute_attention(result)
    first, second = (
        create_summarizer(m, kernels="plain").compute_attention(result) for m in models
    )
    assert actual.weights == pytest.approx((first.weights + second.weights) / 2, abs=1e-6)
    assert actual.copy_probabilities == pytest.approx(first.copy_probabilities / 2, abs=1e-6)


@torch.inference_mode()
def test_an_ensemble_step_never_synchronizes_with_the_host():
    models = create_random_model("abs", "bag"), create_random_model()
    decoder = EnsembleDecoder([m.create_decoder(Runtime(META, "fp32", Kernels())) for m in models])
    decoder.allocate(Capacity(slots=3, beam=2, source=32, summary=4, unknown=32))
    tokens = torch.zeros(3, 2, dtype=torch.long, device=META)
    with NoHostTransferMode():
        assert decoder.step(tokens, tokens[:, 0], 32).logits.shape == (3, 2, len(VOCAB) + 32)


def test_the_log_the_provenance_and_the_resume_marker_name_all_members(
    textsum, tmp_path, monkeypatch
):
    first = save_model(tmp_path / "first")
    second = save_model(tmp_path / "second", "abs", "conv", source_limit=20)
    save_model(tmp_path / "third", "abs", "bag")
    write_jsonl(tmp_path / "in.jsonl", [{"source": text} for text in TEXTS])
    arguments = "decode", "in.jsonl", *PLAIN_FLAGS, "--out", "out.jsonl", "--model", "first"

    def interrupt_job(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(writers._ResumableFileWriter, "finalize_output", interrupt_job)
        textsum(*arguments, "--model", "second", code=130)
    assert "another model" in textsum(*arguments, "--model", "third", code=1).stderr
    log = textsum(*arguments, "--model", "second").stderr
    assert all(text in log for text in ("ensemble of first, second", "Resuming", "limit of 20"))
    rows = parse_jsonl((tmp_path / "out.jsonl").read_text())
    assert rows[0]["provenance"]["fingerprint"] == f"{first.fingerprint},{second.fingerprint}"
    summarizer = Summarizer.load(["first", tmp_path / "second"], kernels="plain", precision="fp32")
    assert summarizer.summarize(TEXTS) == [row["hypothesis"] for row in rows]


def test_incompatible_members_are_refused(textsum, tmp_path):
    save_model(tmp_path / "first")
    swapped_vocab = ListVocabulary(VOCAB.tokens[:3:-1], "spaces")
    save_model(tmp_path / "swapped", vocab=swapped_vocab)

    def get_error(*flags):
        return textsum("decode", "--model", "first", *flags, code=1).stderr

    message = get_error("--model", "swapped")
    assert VOCAB.fingerprint in message and swapped_vocab.fingerprint in message
    assert "cannot be in an ensemble" in get_error("--model", "lead")
    assert "follows one run" in get_error("--model", "swapped", "--watch")
    with pytest.raises(UserError, match="empty"):
        Summarizer.load([])

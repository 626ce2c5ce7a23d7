"""Extending a model's vocabulary with the tokens of the training summaries."""

import pickle

import pytest
import torch
from helpers import SMALL_MODEL_FLAGS, VARIANTS, VOCAB, create_random_model, write_pairs
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle_client import TEXTS

from textsum_cli.checkpoints.checkpoint import Checkpoint, ModelSource
from textsum_cli.checkpoints.loading import open_model
from textsum_cli.checkpoints.resizing import ResizedModelSource
from textsum_cli.data.shards import PreprocessedDataset
from textsum_cli.data.vocab import EOS
from textsum_cli.data.vocab.extension import extend_vocabulary
from textsum_cli.data.vocab.loading import load_vocabulary

SUMMARIES = [
    "Inés Rodríguez of Łódź wins",
    "effect with p < 0.05",
    "鲲鹏快讯:iPhone 15 售价7999.5元，“很贵”。",
    'He said, "no" , batted .300 and uses .NET \'s C++ {x^2} ~ `a\\b`',
    "x² … ½ ™ ﬁ ＡＢ 5 µm e\u0301 👩‍👩‍👧 a\u200bb",
    "a </s> <pad> <unk> <extra_id_0> [SEP] ##ing ▁ <no-space>",
    "ทำ 한국어 Ελλάδα " + "y" * 120,
]
PRETRAINED_VARIANTS = ["t5", "bart", "bart-bert"]


def copy_vocabulary(vocab):
    return pickle.loads(pickle.dumps(vocab))


def assert_lossless(vocab, text):
    ids = vocab.encode(text).ids.tolist()
    assert all(EOS < i < len(vocab) for i in ids)
    assert vocab.decode(ids) == " ".join(text.split())


@pytest.mark.parametrize("variant", PRETRAINED_VARIANTS)
def test_an_extended_pretrained_vocabulary_represents_its_summaries(
    get_pretrained_directory, tmp_path, variant
):
    base = open_model(get_pretrained_directory(variant)).vocab
    vocab = copy_vocabulary(base)
    extend_vocabulary(vocab, SUMMARIES, None)
    vocab.save(tmp_path)
    for restored in (vocab, load_vocabulary(tmp_path), copy_vocabulary(vocab)):
        assert restored.fingerprint == vocab.fingerprint and restored.has_same_base(base)
        for summary in SUMMARIES:
            assert_lossless(restored, summary)
    text = "the rain in the north"
    assert vocab.encode(text).ids.tolist() == base.encode(text).ids.tolist()


@pytest.mark.parametrize("variant", PRETRAINED_VARIANTS)
@settings(max_examples=25)
@given(summaries=st.lists(st.text(st.characters(codec="utf-8") | st.sampled_from("a1 .'\""))))
def test_arbitrary_summaries_become_lossless(get_pretrained_directory, variant, summaries):
    vocab = open_model(get_pretrained_directory(variant)).vocab
    extend_vocabulary(vocab, summaries, None)
    for summary in summaries:
        assert_lossless(vocab, summary)


def test_a_sufficient_vocabulary_keeps_its_fingerprint(get_pretrained_directory):
    vocab = open_model(get_pretrained_directory("t5")).vocab
    fingerprint = vocab.fingerprint
    extend_vocabulary(vocab, ["the rain  in\nthe north."], None)
    assert vocab.fingerprint == fingerprint and vocab.added_tokens is None


@pytest.mark.parametrize(
    "text",
    [
        "售价7999.5元",
        "2010年gdp增长3.5%,共1,200家(c++)",
        "iphone 15发布",
        'he said, "no".',
        '"yes," she said, "it\'s (almost) $7,999.50 at 12:30."',
        "the players' union didn't say so",
        "he said 'sorry' in the u.s. in 2010, 15 times",
        'a 27" screen',
        "a well-known and/or o'brien",
    ],
)
def test_wordpiece_decoding_restores_conventional_spacing(get_pretrained_directory, text):
    vocab = open_model(get_pretrained_directory("bart-bert")).vocab
    assert not {"<space>", "<no-space>"} & set(vocab.find_missing_tokens(text))
    extend_vocabulary(vocab, [text], None)
    assert_lossless(vocab, text)


@pytest.mark.parametrize("kind", ["bpe", "unigram", "word", "char"])
def test_preprocess_extends_the_vocabulary_of_a_checkpoint(textsum, tmp_path, kind):
    write_pairs(tmp_path / "old.jsonl", [(text, text[:20]) for text in TEXTS[:20]])
    textsum("preprocess", "old.jsonl", "--vocab-kind", kind, "--out", "old")
    textsum("train", "old", *SMALL_MODEL_FLAGS, "--max-steps", 1, "--out", "model")
    summaries = [summary.replace("<unk> ", "") for summary in SUMMARIES]
    write_pairs(tmp_path / "new.jsonl", zip(TEXTS, summaries, strict=False))
    assert "Added" in textsum("preprocess", "new.jsonl", "--vocab", "model").stderr
    for summary in summaries:
        assert_lossless(PreprocessedDataset(tmp_path / "bin").vocab, summary)
    assert len(textsum("decode", "bin", "--split", "train", "--model", "model").lines) == 7
    max_size = len(PreprocessedDataset(tmp_path / "old").vocab) + 3
    result = textsum("preprocess", "new.jsonl", "--vocab", "model", "--vocab-size", max_size)
    assert len(PreprocessedDataset(tmp_path / "bin").vocab) == max_size
    assert "because of --vocab-size" in result.stderr


@pytest.mark.parametrize("variant", [None, "t5"])
def test_fine_tuning_learns_to_write_added_tokens(
    textsum, tmp_path, news_directory, get_pretrained_directory, variant
):
    model = get_pretrained_directory(variant) if variant else news_directory / "checkpoints"
    summary = "鲲鹏快讯:Łódź p < 0.05"
    for split in ("train", "valid", "test"):
        write_pairs(tmp_path / f"raw/{split}.jsonl", [(text[:30], summary) for text in TEXTS[:4]])
    textsum("preprocess", "raw", "--vocab", model)
    flags = ("--max-steps", 100, "--lr", 0.01, "--set", "averaging=0", "--precision", "fp32")
    textsum("train", "bin", "--init", model, "--device", "cpu", *flags)
    assert textsum("decode", "--model", "checkpoints/last").lines == [summary] * 4
    assert Checkpoint.open(tmp_path / "checkpoints").vocab.added_tokens
    assert "Resuming" in textsum("train", "bin", "--max-steps", 101).stderr


class InMemoryModel(ModelSource):
    name, arch, options = "model", "", None

    def __init__(self, model, vocab):
        super().__init__(vocab, 100, {})
        self.weights = model.state_dict()

    def read_tensor(self, name):
        return self.weights[name]

    def read_weights(self):
        return dict(self.weights)


@pytest.mark.parametrize(("arch", "variant"), VARIANTS)
@pytest.mark.parametrize("new_tokens", [[" c", " b"], [" c", " b", " d"]])
def test_resizing_keeps_the_rows_of_existing_tokens(arch, variant, new_tokens):
    old_vocab, new_vocab = copy_vocabulary(VOCAB), copy_vocabulary(VOCAB)
    old_vocab.add_tokens([" b", " a"])
    new_vocab.add_tokens(new_tokens)
    source = InMemoryModel(create_random_model(arch, variant, old_vocab), old_vocab)
    model = create_random_model(arch, variant, new_vocab)
    ResizedModelSource(source, model, new_vocab).load_into(model)
    size = len(VOCAB)
    for name, actual in model.state_dict().items():
        expected = source.weights[name]
        if len(expected) != len(old_vocab):
            assert torch.equal(actual, expected)
        elif expected.is_floating_point():
            assert torch.equal(actual[[*range(size), size + 1]], expected[: size + 1])
        else:
            assert actual.tolist() == [*expected[:size].tolist(), *range(size, len(new_vocab))]

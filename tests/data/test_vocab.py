"""Learning, saving, importing and applying vocabularies."""

import io
import random
from functools import cache
from unittest.mock import Mock

import pytest
import sentencepiece
from helpers import write_pairs
from hypothesis import example, given
from hypothesis import strategies as st

from textsum_cli import UserError
from textsum_cli.data.readers.fields import Record
from textsum_cli.data.vocab import SPECIAL_TOKENS
from textsum_cli.data.vocab.extension import extend_vocabulary
from textsum_cli.data.vocab.learning import learn_vocabulary
from textsum_cli.data.vocab.loading import import_vocabulary, load_vocabulary
from textsum_cli.data.vocab.subword import SubwordVocabulary
from textsum_cli.settings import PreprocessSettings

VOCAB_KINDS = ["bpe", "unigram", "word", "char"]
TEXTS = (
    "The café in São Paulo opened on Friday, the mayor said.",
    "本文提出了一种基于BERT的文本摘要方法，并在ＬＣＳＴＳ上进行了实验。",
    "A literal </s> or <unk> or <s> stays text; so does ▁ and ▅.",
) * 5


class StubCorpus:
    """The subset of `Corpus` that `learn_vocabulary` uses."""

    name = "raw"

    def __init__(self, texts):
        self.texts = texts

    def iterate_training_records(self):
        return (Record("", text, (text,)) for text in self.texts)


@cache
def learn_test_vocab(kind, size=300, texts=TEXTS):
    return learn_vocabulary(StubCorpus(texts), PreprocessSettings(vocab_kind=kind, vocab_size=size))


def tokenize_text(vocab, text):
    return [vocab.tokens[i] for i in vocab.encode(text).ids]


TEXT_FRAGMENTS = st.sampled_from([*" ".join(TEXTS[:3]).split(), *"▁▅ \u2028\n文", "<pad>"])


@pytest.mark.parametrize("kind", VOCAB_KINDS)
@given(text=st.lists(st.one_of(TEXT_FRAGMENTS, st.text(max_size=4))).map("".join))
@example(text=" ".join(TEXTS[:3]))
@example(text="中 文 ，a，龘龘 x\0y ⁇ 👩‍👩‍👧")
def test_decode_inverts_encode_except_for_whitespace(kind, text):
    vocab = learn_test_vocab(kind)
    encoded = vocab.encode(text)
    assert all(encoded.ids >= len(SPECIAL_TOKENS))
    assert vocab.decode(encoded.ids.tolist(), encoded.unknown_tokens) == " ".join(text.split())


@pytest.mark.parametrize("kind", VOCAB_KINDS)
@pytest.mark.parametrize("size", [8, 40, 100_000])
def test_vocab_size_is_an_upper_bound(kind, size):
    vocab = learn_test_vocab(kind, size)
    assert len(SPECIAL_TOKENS) < len(vocab) <= size
    assert size < 1000 or not any(vocab.encode(text).unknown_tokens for text in TEXTS[:2])


@pytest.mark.parametrize("kind", VOCAB_KINDS)
def test_loading_preserves_the_vocabulary_and_learning_is_deterministic(kind, tmp_path):
    learn_test_vocab(kind).save(tmp_path)
    loaded_vocab = load_vocabulary(tmp_path)
    assert (
        loaded_vocab.fingerprint
        == learn_test_vocab.__wrapped__(kind).fingerprint
        != learn_test_vocab(kind, 40).fingerprint
    )
    assert tokenize_text(loaded_vocab, TEXTS[1]) == tokenize_text(learn_test_vocab(kind), TEXTS[1])


def test_chinese_is_split_into_characters_unless_presegmented():
    assert tokenize_text(learn_test_vocab("word"), "基于BERT的，") == [
        "基",
        "于",
        "BERT",
        "的",
        "，",
    ]
    segmented_vocab = learn_test_vocab("word", texts=("本文 提出 一种 摘要 方法 。",))
    assert tokenize_text(segmented_vocab, "摘要 方法") == [" 摘要", " 方法"]


def test_a_summary_shares_the_unknown_ids_of_its_source():
    vocab = learn_test_vocab("word")
    source = vocab.encode("The Zed met Yew the Zed Xu", max_length=6)
    assert source.unknown_tokens == [" Zed", " met", " Yew"] and source.is_truncated
    summary = vocab.encode("Yew Xu", unknown_tokens=source.unknown_tokens)
    assert (summary.ids - len(vocab)).tolist() == [2, 3]


def test_very_long_lines_are_included_in_training():
    vocab = learn_test_vocab("bpe", texts=("长" * 30_000 + "尾", "word " * 9000 + "quiz"))
    assert not vocab.encode("长尾 quiz").unknown_tokens


@pytest.mark.parametrize("remove_extra_whitespaces", [True, False])
def test_imported_sentencepiece_model_matches_the_library(tmp_path, remove_extra_whitespaces):
    model_buffer = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=model_buffer,
        vocab_size=400,
        hard_vocab_limit=False,
        byte_fallback=True,
        remove_extra_whitespaces=remove_extra_whitespaces,
        minloglevel=2,
    )
    (tmp_path / "external.model").write_bytes(model_buffer.getvalue())
    vocab = import_vocabulary(tmp_path / "external.model", "utf-8")
    assert vocab.decode(vocab.encode("The café 龘").ids.tolist()) == "The café 龘"
    reference = sentencepiece.SentencePieceProcessor(model_proto=model_buffer.getvalue())
    assert tokenize_text(vocab, "The mayor") == reference.encode("The mayor", out_type=str)

    summary = "x² … ＬＣ，ﬁ ▁ 龘"  # the model's normalization changes these
    extend_vocabulary(vocab, [summary], None)
    vocab.save(tmp_path)
    vocab = load_vocabulary(tmp_path)
    assert vocab.decode(vocab.encode(summary).ids.tolist()) == summary


def test_modified_vocabulary_fails_the_fingerprint_check(tmp_path):
    learn_test_vocab("word").save(tmp_path)
    path = tmp_path / "vocab.json"
    path.write_text(path.read_text("utf-8").replace("mayor", "major"), "utf-8")
    with pytest.raises(UserError, match="was changed"):
        load_vocabulary(tmp_path)


def test_vocabulary_is_learned_only_from_the_train_split(textsum, tmp_path):
    write_pairs(tmp_path / "raw/train.jsonl", [("seen words", "seen")])
    write_pairs(tmp_path / "raw/valid.jsonl", [("secret", "secret")])
    write_pairs(tmp_path / "raw/test.jsonl", [("hidden", "hidden")])
    textsum("build-vocab", "raw", "--kind", "word", "--out", "vocab")
    assert load_vocabulary(tmp_path / "vocab").tokens == [*SPECIAL_TOKENS, " seen", " words"]


@given(text=st.lists(TEXT_FRAGMENTS).map("".join))
def test_word_cache_gives_the_same_ids_as_sentencepiece(text):
    vocab = learn_test_vocab("bpe")
    uncached_vocab = SubwordVocabulary(vocab._model_proto, "sentencepiece")
    assert vocab.encode(text).ids.tolist() == uncached_vocab.encode(text).ids.tolist()


def test_batched_merges_give_the_same_ids_as_sentencepiece(monkeypatch):
    """The small alphabet gives overlapping merges, equal merges, and segments of every length."""
    rng = random.Random(0)

    def generate_texts(alphabet):
        return ["".join(rng.choices(alphabet, k=rng.randrange(80))) for _ in range(150)]

    vocab = learn_test_vocab("bpe", texts=tuple(generate_texts("的" * 9 + "文本摘要" * 4 + "a, ")))
    sources = [*generate_texts("的文本摘要" * 4 + "a, ▁\n龘𠀀"), "的" * 31, "的" * 200]
    summaries = [*generate_texts("的文本摘要龘"), "", "plain text"]
    expected = vocab.encode_pairs(sources, summaries, 40, 20)
    monkeypatch.setattr(vocab, "_tokenize_text", fallback := Mock(wraps=vocab._tokenize_text))
    actual = vocab.encode_pairs(sources, summaries, 40, 20, uses_kernel=True)
    assert 0 < fallback.call_count < len(sources)
    assert [(text.ids.tolist(), *text[1:]) for pair in actual for text in pair] == [
        (text.ids.tolist(), *text[1:]) for pair in expected for text in pair
    ]


def test_gigaword_placeholders_are_out_of_vocabulary():
    vocab = learn_test_vocab("word", texts=("a <unk> UNK",))
    assert vocab.encode("UNK a <unk>").unknown_tokens == [" UNK", " <unk>"]

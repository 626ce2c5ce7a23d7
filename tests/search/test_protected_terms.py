"""Protected terms: their definition on text, and the search that enforces it on tokens."""

import random
import string

import pytest
import torch
from graph_helpers import META, NoHostTransferMode
from helpers import create_random_model, create_runtime, create_summarizer, parse_jsonl
from scripted_search import ScriptedDecoder

from textsum_cli import Summarizer
from textsum_cli.checkpoints.checkpoint import ModelMetadata
from textsum_cli.data.vocab import EOS, ListVocabulary, Vocabulary, protected_terms
from textsum_cli.data.vocab.casing import Casing
from textsum_cli.data.vocab.protected_terms import TermList, read_terms_file
from textsum_cli.errors import UserError
from textsum_cli.kernels.reference import Kernels
from textsum_cli.slots import Capacity, StepScores

PRODUCTS = ["小米14 Ultra", "STM32F407"]
PRODUCT_SOURCE = "小米14 Ultra发布,采用STM32F407芯片"


class ByteVocabulary(ListVocabulary):
    """Single bytes and `merges`, like byte-level BPE. Latin-1 characters stand for the bytes."""

    def __init__(self, merges=()):
        texts = [bytes([i]) for i in range(32, 256)] + [merge.encode() for merge in merges]
        super().__init__(dict.fromkeys(text.decode("latin-1") for text in texts), "characters")

    def get_token_bytes(self):
        return [b""] * 4 + [token.encode("latin-1") for token in self.tokens[4:]]

    def _tokenize_text(self, text):
        return super()._tokenize_text("x" * len(text))  # the scripted models ignore the source

    def _detokenize_ids(self, ids, unknown_tokens):
        texts = self.get_token_bytes()
        return b"".join(texts[i] for i in ids).decode(errors="ignore")


def create_scripted_summarizer(vocab: Vocabulary, script, kernels="tuned"):
    metadata = ModelMetadata(vocab, 300, {"max_length": 60})
    return Summarizer(ScriptedDecoder(script), metadata, create_runtime(kernels=kernels))


def summarize_with_preferences(preferences, source, terms, merges=(), **settings):
    """Decode with a model that writes the first of `preferences` that the search permits."""
    vocab = ByteVocabulary(merges)
    texts = vocab.get_token_bytes()

    def script(_, history):
        prefix, scores = b"".join(texts[i] for i in history), [-1000.0] * len(vocab)
        scores[EOS] = -500.0
        for rank, preference in reversed(list(enumerate(map(str.encode, preferences)))):
            for i, text in enumerate(texts):
                if (text and preference.startswith(prefix + text)) or (
                    i == EOS and preference == prefix
                ):
                    scores[i] = -10.0 * rank - 0.1 / (1 + len(text))
        return scores

    settings = {"search": "greedy", "protected_terms": terms} | settings
    return next(create_scripted_summarizer(vocab, script).stream([source], **settings)).best


@pytest.mark.parametrize(
    ("terms", "source", "summary", "expected"),
    [
        (PRODUCTS, PRODUCT_SOURCE, "小米STM32F407 Ultra", "STM32F407"),
        (PRODUCTS, PRODUCT_SOURCE, "小幅升级的小米14 Ultra", None),
        (PRODUCTS, PRODUCT_SOURCE + ",小米称", "小米发布", None),
        (PRODUCTS, PRODUCT_SOURCE, "a STM32F405 or STM32F4077 chip", "a or chip"),
        (PRODUCTS, "另一篇文章", "小米 Ultra", None),
        (["New York"], "In New York", "New law for New Yorkers in Yorkshire", None),
        (["New York"], "In New York", "A law in York, today", "A law in, today"),
        (["New York"], "In New\nYork and York", "A law in York", None),
        (["Bank of the West"], "Bank of the West", "Bank one of the best", None),
        (["Pembrolizumab"], "Pembrolizumab", "Pembrolumab or Pembrolizumabs", "or Pembrolizumabs"),
        (["Galaxy S23", "Galaxy S24"], "Galaxy S23, Galaxy S24", "Galaxy S25 out", "out"),
        (["iPad 2", "iPad 2 Pro"], "iPad 2, iPad 2 Pro", "iPad 2 or Pro", "iPad 2 or"),
        (["神经网络"], "神经网络,神经,经网", "神经和神经网", "神经和"),
        (["삼성전자"], "삼성전자는 발표", "삼성전자가 삼성은", "삼성전자가 은"),
        (["サーバー管理"], "サーバー管理", "サービスとサーバー", "サービスと"),
    ],
)
def test_only_parts_that_the_source_lacks_outside_its_terms_are_fragments(
    terms, source, summary, expected
):
    source_terms = TermList(terms).select_terms(source)
    actual = source_terms.repair_summary(summary, False)[0] if source_terms else summary
    assert actual == (expected or summary)


@pytest.mark.parametrize(
    "merges", [(), ("小米", "小", "米14", " Ultra", "STM", "32F", "407 Ultra")]
)
@pytest.mark.parametrize(
    ("preferences", "expected"),
    [
        (["小米STM32F407 Ultra", "小米14 Ultra用STM32F407"], "小米14 Ultra用STM32F407"),
        (["STM32F4077", "STM32F407芯片"], "STM32F407芯片"),
        (["小幅升级", "小米14 Ultra"], "小幅升级"),
        (["看STM32", "看STM32F407"], "看STM32F407"),
    ],
)
def test_the_search_completes_a_term_in_any_tokenization(preferences, expected, merges):
    summary = summarize_with_preferences(preferences, PRODUCT_SOURCE, PRODUCTS, merges)
    assert (summary.text, summary.removed_fragment_count) == (expected, 0)


def test_the_search_bans_the_end_of_a_term_without_its_start():
    preferences, merges = ["New law in York", "New law in New York"], [" York", " New"]
    arguments = "It passed in New York.", ["New York"], merges
    assert summarize_with_preferences(preferences, *arguments, beam=2, search="beam").text == (
        "New law in New York"
    )
    assert summarize_with_preferences(preferences, "York", ["New York"]).text == preferences[0]


@pytest.mark.parametrize("expected", ["iPad 2 Plus", "iPad 2 Pro", "iPad 25", "Old iPad 2"])
def test_a_term_that_starts_a_longer_one_is_whole_by_itself(expected):
    terms = ["iPad 2", "iPad 2 Pro", "iPad 25", "Old iPad 2", "iPad 2 Max"]
    assert summarize_with_preferences([expected], ", ".join(terms), terms).text == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"max_length": 4}, "a STM32F407"),
        ({"max_length": 3}, "a"),
        ({"max_length": 3, "force_end": True}, "a"),
    ],
)
def test_a_term_is_started_only_if_it_fits_in_max_length(settings, expected):
    preferences, merges = ["a STM32F407", "a chip"], [" STM", "32F", "407", " chip"]
    summary = summarize_with_preferences(
        preferences,
        PRODUCT_SOURCE,
        PRODUCTS,
        merges,
        search="beam",
        beam=3,
        length_penalty=0,
        **settings,
    )
    assert (summary.text, summary.removed_fragment_count) == (expected, 0)


def test_a_repeated_term_is_completed_despite_ngram_blocking():
    expected = "1STM32F407,-STM32F407"
    terms, merges = ["STM32F407"], ["STM"]
    summary = summarize_with_preferences(
        [expected], PRODUCT_SOURCE, terms, merges, no_repeat_ngram=3
    )
    assert (summary.text, summary.removed_fragment_count) == (expected, 0)


@pytest.mark.parametrize(
    ("max_bytes", "expected"), [(6, "In"), (11, "In"), (17, "In New York Times")]
)
def test_max_bytes_never_ends_a_summary_within_a_term(max_bytes, expected):
    text, terms = "In New York Times today", ["New York Times"]
    summary = summarize_with_preferences([text], text, terms, max_bytes=max_bytes)
    extractor = Summarizer.load("lead")
    assert [summary.text] == extractor.summarize([text], max_bytes=max_bytes, protected_terms=terms)
    assert summary.text == expected


def test_a_word_limit_never_ends_a_summary_within_a_term():
    text, terms = "Read it in New York Times today", ["New York Times"]
    assert "New" in summarize_with_preferences([text], text, [], words=5).text
    assert "New" not in summarize_with_preferences([text], text, terms, words=5).text


def test_a_truncated_term_is_dropped_before_an_ellipsis():
    terms = TermList(["New York"]).select_terms("In New York")
    assert terms.repair_summary("In New…", True) == ("In…", 0)


def test_a_case_folded_vocabulary_matches_any_case_and_restores_the_listed_one():
    vocab = ListVocabulary([" iphone", " 15", " pro", " sells"], "spaces")
    vocab.casing = Casing({"": "lower"})

    def script(_, history):  # prefers "iphone sells"
        scores = [-9.0] * len(vocab)
        scores[EOS if 7 in history else 7 if history else 4] = 0.0
        return scores

    summarizer, sources = create_scripted_summarizer(vocab, script), ["IPHONE 15 PRO SELLS"]
    assert summarizer.summarize(sources, search="greedy") == ["iphone sells"]
    assert summarizer.summarize(sources, search="greedy", protected_terms=["iPhone 15 Pro"]) == [
        "iPhone 15 Pro sells"
    ]


def generate_case(rng):
    """Return terms that share words, sources that have them, and tokens that span their ends."""
    words = ["Ab", "Abc", "Bca", "ABC", "ab", "12", "121", "小", "米", "机", "Abcabcab", "Жук"]
    terms = [
        "".join(
            word + rng.choice(["", " ", " "]) for word in rng.choices(words, k=rng.randint(1, 4))
        )
        for _ in range(5)
    ]
    sources = [" , ".join(rng.sample(terms, 3) + rng.sample(words, 1)) for _ in range(3)]
    text = " ".join(terms + words)
    starts = rng.choices(range(len(text)), k=30)
    return terms, sources, [text[start : start + rng.randint(1, 4)] for start in starts] + words


def count_fragments(terms, source, summary):
    return (
        TermList([" ".join(t.split()) for t in terms])
        .select_terms(source)
        .repair_summary(summary, False)[1]
    )


def test_random_searches_break_no_term_and_agree_with_the_reference_kernel():
    counts = {"unprotected": 0, "repaired": 0, "whole": 0}
    for seed in range(12):
        terms, sources, merges = generate_case(rng := random.Random(seed))
        vocab = ListVocabulary(dict.fromkeys([*merges, *"".join(sources)]), "characters")

        def script(_, history, vocab=vocab, seed=seed):
            generator = random.Random(hash((seed, history)))
            return [-generator.random() * 5 for _ in vocab.tokens]

        settings = rng.choice([{"beam": 2, "nbest": 2}, {"search": "sample", "nbest": 2}])
        settings |= {"min_length": 8, "max_length": 12, "no_repeat_ngram": rng.choice([0, 2])}
        tuned, plain, unprotected = (
            [
                (source, summary)
                for source, result in zip(
                    sources,
                    create_scripted_summarizer(vocab, script, kernels).stream(
                        sources, protected_terms=listed, **settings
                    ),
                    strict=True,
                )
                for summary in result.nbest
            ]
            for kernels, listed in [("tuned", terms), ("plain", terms), ("tuned", [])]
        )
        assert [s.ids for _, s in tuned] == [s.ids for _, s in plain]
        assert not any(count_fragments(terms, source, s.text) for source, s in tuned)
        counts["unprotected"] += sum(count_fragments(terms, t, s.text) > 0 for t, s in unprotected)
        counts["repaired"] += sum(s.removed_fragment_count > 0 for _, s in tuned)
        counts["whole"] += sum(
            any(len(t) > 5 and t.strip() in s.text for t in terms) for _, s in tuned
        )
    assert counts["unprotected"] >= 15 and counts["whole"] >= 10 and counts["repaired"] == 0


@pytest.mark.parametrize("kernels", ["tuned", "plain"])
@pytest.mark.parametrize("has_copy_head", [True, False])
def test_a_term_with_unknown_tokens_is_written_only_by_copying(has_copy_head, kernels):
    model = create_random_model(copy=has_copy_head)
    summarizer = create_summarizer(model, kernels=kernels)
    sources = [f"w{i} Rare7 w9 Odd88, w{i + 1}" for i in range(10, 18)]
    settings = {"search": "sample", "min_length": 6, "unigram_bonus": 3}
    term = "Rare7 w9 Odd88"

    def count_broken(texts):
        return sum(
            word in text.replace(term, "") for text in texts for word in ("Rare", "Odd", "w9")
        )

    results = list(summarizer.stream(sources, protected_terms=[term], **settings))
    texts = [result.best.text for result in results]
    assert count_broken(summarizer.summarize(sources, **settings)) > 0 == count_broken(texts)
    assert not any(result.best.removed_fragment_count for result in results)
    assert any(term in text for text in texts) == has_copy_head


def test_speculative_decoding_gives_the_same_protected_summaries():
    summarizer = create_summarizer(create_random_model("transformer", "bart"))
    sources = ["w1 w2 w3 w4 w5 w6 w7 w8", "w8 w4 w5 w6 w7 w9"]
    settings = {"search": "greedy", "min_length": 8, "unigram_bonus": 5, "no_repeat_ngram": 2}
    unprotected = summarizer.summarize(sources, **settings)
    settings["protected_terms"] = ["w4 w5 w6 w7"]
    expected = summarizer.summarize(sources, speculative_decoding=False, **settings)
    assert summarizer.summarize(sources, **settings) == expected != unprotected
    assert "w4 w5 w6 w7" in expected[0]


def test_a_step_with_terms_never_synchronizes_with_the_host():
    summarizer = create_summarizer(create_random_model())
    searcher = summarizer.create_generation_config({"protected_terms": ["w1 w2"]}).copy_searcher(
        Kernels()
    )
    searcher.allocate(Capacity(2, searcher.beam, 32, 8, 32), META)
    logits = torch.empty(2, searcher.beam, len(summarizer.vocab) + 32, device=META)
    with NoHostTransferMode():
        searcher.advance(StepScores(logits, logits[..., 0]))


def test_terms_beyond_the_capacity_of_a_slot_are_repaired_and_counted(caplog):
    rng = random.Random(0)
    terms = [f"Item {''.join(rng.choices(string.ascii_uppercase, k=7))} X{i}" for i in range(200)]
    word = terms[-1].split()[1]
    summary = summarize_with_preferences([f"See {word} now"], ", ".join(terms), terms)
    assert (summary.text, summary.removed_fragment_count) == ("See now", 1)


def test_viterbi_search_refuses_terms():
    summarizer = create_summarizer(create_random_model("abs", "bag"))
    with pytest.raises(UserError, match="viterbi cannot protect terms"):
        summarizer.summarize(["w1"], search="viterbi", protected_terms=["w1 w2"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gb18030"])
def test_a_terms_file_is_read_as_editors_save_it(tmp_path, encoding):
    path = tmp_path / "terms.txt"
    path.write_bytes("小米14  Ultra \r\n\r\nSTM32F407\r\n小米14 Ultra".encode(encoding))
    assert read_terms_file(path, "gb18030") == ("STM32F407", "小米14 Ultra")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n \n", "has no protected terms"),
        ("a\n" + "b" * 101, "line 2 has 101 characters"),
        ("a\x1bb", r"line 1 contains the invalid character U\+001B"),
        ("a\nb\na\nc", "line 4 exceeds the limit of 2 protected terms"),
    ],
)
def test_an_invalid_terms_file_is_refused(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(protected_terms, "MAX_TERM_COUNT", 2)
    (tmp_path / "terms.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        read_terms_file(tmp_path / "terms.txt", "utf-8")


def test_decode_identifies_the_terms_by_content_and_never_overwrites_them(textsum, tmp_path):
    (tmp_path / "in.txt").write_text("It opens in New York today.\n")
    command = "decode", "in.txt", "--model", "lead", "--words", 4, "--protected-terms", "terms.txt"
    identities = []
    for text in ("New York\nRome", "Rome\r\nNew York\r\nRome", "New York\nOslo"):
        (tmp_path / "terms.txt").write_text(text)
        result = textsum(*command, "--format", "jsonl")
        assert parse_jsonl(result.stdout)[0]["hypothesis"] == "It opens in"
        assert "York" not in result.stdout + result.stderr
        identities.append(result.stderr.partition("protected_terms=")[2].split()[0])
    assert identities[0] == identities[1] != identities[2]
    assert "input" in textsum(*command, "--out", "terms.txt", "--overwrite", code=1).stderr
    assert (tmp_path / "terms.txt").read_text() == "New York\nOslo"

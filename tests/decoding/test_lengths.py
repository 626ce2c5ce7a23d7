"""Lengths in words and sentences, for every searcher."""

import math

import pytest
from helpers import create_random_model, create_runtime, create_summarizer, generate_texts
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_search import (
    C,
    ScriptedDecoder,
    compute_random_log_probs,
    create_request,
    decode_requests,
)

from textsum_cli import Summarizer
from textsum_cli.checkpoints.checkpoint import ModelMetadata
from textsum_cli.data.vocab import EOS, ListVocabulary
from textsum_cli.data.vocab.token_table import TokenTable
from textsum_cli.registry import SEARCHERS
from textsum_cli.search.engine import Engine
from textsum_cli.sentences import close_sentence, cut_sentence, fit_sentences, split_sentences
from textsum_cli.settings import DecodeSettings
from textsum_cli.text import count_words

TOKENS = [" The", " word", " and", " U", "S", " Mr", " Li", " 4", "5", ".", ",", "好", "。"]
VOCAB = ListVocabulary(TOKENS, "spaces")
SOURCE = "The word and word . " * 60
SEARCHES = [{"search": "greedy"}, {"beam": 3}, {"search": "sample"}, {"search": "mbr", "beam": 3}]


def create_sentence(word_count):
    return [" The", *[" word"] * (word_count - 1), "."]


def create_scripted_summarizer(*steps, **stored):
    """Each step is a token, or maps tokens to probabilities. None is the end token.

    The steps repeat, and every other token is improbable.
    """
    ids = {token: i for i, token in enumerate(VOCAB.tokens)} | {None: EOS}

    def compute_log_probs(_, history):
        step = steps[len(history) % len(steps)]
        log_probs = [-15.0] * len(VOCAB)
        for token, probability in (step if isinstance(step, dict) else {step: 1}).items():
            log_probs[ids[token]] = math.log(probability)
        return log_probs

    metadata = ModelMetadata(VOCAB, 999, {"max_length": 30, "beam": 1} | stored)
    return Summarizer(ScriptedDecoder(compute_log_probs), metadata, create_runtime())


def get_sentence_lengths(text):
    return list(map(count_words, split_sentences(text)))


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_the_search_continues_to_the_requested_length(search):
    summarizer = create_scripted_summarizer({None: 0.999, " The": 0.001}, *create_sentence(6)[1:])
    assert summarizer.summarize([SOURCE], **search) == [""]
    [by_words] = summarizer.summarize([SOURCE], words=40, **search)
    assert get_sentence_lengths(by_words) == [6] * 5  # also more than the stored max_length
    [by_sentences] = summarizer.summarize([SOURCE], sentences=2, **search)
    assert get_sentence_lengths(by_sentences) == [6, 6]


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_the_search_stops_just_past_the_limit(search):
    summarizer = create_scripted_summarizer(*create_sentence(6), min_length=25)
    assert get_sentence_lengths(summarizer.summarize([SOURCE], words=15, **search)[0]) == [6, 6]
    assert len(summarizer._decoder.slot_counts) == 19  # 16 words, 2 periods and the end token
    assert get_sentence_lengths(summarizer.summarize([SOURCE], sentences=3, **search)[0]) == [6] * 3
    both = summarizer.summarize([SOURCE], sentences=1, words=40, **search)
    assert get_sentence_lengths(both[0]) == [6]


@pytest.mark.parametrize("search", [{}, {"search": "sample", "top_k": 1}], ids=str)
@pytest.mark.parametrize("length", [{"words": 10}, {"whole_sentences": True, "max_length": 10}])
def test_an_overlong_sentence_is_closed_where_a_full_stop_is_most_probable(length, search):
    steps = [" The", *[" word"] * 6, {" and": 0.9, ".": 0.1}, " word", {" and": 0.99, ".": 0.01}]
    summarizer = create_scripted_summarizer(*steps, *[" word"] * 30)
    assert summarizer.summarize([SOURCE], **length, **search) == ["The" + " word" * 6 + "."]


@pytest.mark.parametrize("search", ["beam", "sample"])
def test_each_hypothesis_has_the_end_probabilities_of_its_own_prefixes(search):
    decoder = ScriptedDecoder(compute_random_log_probs)
    runtime, decode_settings = create_runtime(), DecodeSettings(search=search, beam=4, words=9)
    searcher_class = SEARCHERS[search]
    searcher = searcher_class(decode_settings, searcher_class.Options(), runtime.kernels)
    searcher.token_table = TokenTable.from_vocab(ListVocabulary([" A", " B", "."], "spaces"))
    engine = Engine(decoder, searcher, runtime, 2)
    requests = [create_request(document, min_length=4) for document in range(5)]
    for request, hypotheses in zip(requests, decode_requests(engine, requests), strict=True):
        for hypothesis in hypotheses:
            ids, end_log_probs = hypothesis.ids, hypothesis.end_log_probs
            prefixes = [ids[:length] for length in range(min(len(ids) + 1, 8))]
            expected = [compute_random_log_probs(request.source[0], tuple(p))[C] for p in prefixes]
            assert end_log_probs[:, 0].tolist() == pytest.approx(expected, abs=1e-5)


def test_a_sentence_without_a_probable_end_is_dropped():
    summarizer = create_scripted_summarizer(*create_sentence(5), *create_sentence(30))
    assert get_sentence_lengths(summarizer.summarize([SOURCE], words=12)[0]) == [5]


def test_periods_of_abbreviations_and_numbers_end_no_sentence():
    first = [" The", " U", ".", "S", ".", " and", " Mr", ".", " Li", " 4", ".", "5", " word", "."]
    steps = [{None: 0.9, " The": 0.1}, *first[1:]]
    [summary] = create_scripted_summarizer(*steps).summarize([SOURCE], sentences=2)
    assert summary == " ".join(["The U.S. and Mr. Li 4.5 word."] * 2)


def test_a_sentence_is_not_closed_inside_a_number():
    steps = [" The", " word", " word", {" 4": 0.99, ".": 0.01}, ".", "5", *[" word"] * 9]
    assert create_scripted_summarizer(*steps).summarize([SOURCE], words=4) == ["The word word."]


def test_chinese_lengths_count_characters():
    summarizer = create_scripted_summarizer(*["好"] * 5, "。")
    assert summarizer.summarize(["好好好。" * 30], words=20) == ["好好好好好。" * 3]
    assert summarizer.summarize(["好好好。" * 30], sentences=2) == ["好好好好好。" * 2]


@pytest.mark.parametrize("length", [{"words": 100}, {"sentences": 5}])
def test_a_short_source_is_not_padded(length):
    summarizer = create_scripted_summarizer(*create_sentence(6))
    assert get_sentence_lengths(summarizer.summarize(["The word and word."], **length)[0]) == [6]


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        ({"whole_sentences": True}, 5),
        ({"sentences": 2}, 5),
        ({"words": 6}, 5),
        ({"words": 40}, 5),
        ({"words": 4}, 3),
    ],
)
def test_a_headline_gets_no_full_stop_and_no_padding(length, expected):
    steps = [" word", " word", " word", {" word": 0.8, None: 0.2}, " word", None]
    summaries = create_scripted_summarizer(*steps).summarize([SOURCE], **length)
    assert summaries == [" ".join(["word"] * expected)]


def test_a_token_limit_still_cuts_exactly():
    summarizer = create_scripted_summarizer(*create_sentence(6))
    assert get_sentence_lengths(summarizer.summarize([SOURCE], max_length=10)[0]) == [6, 3]
    [result] = summarizer.stream([SOURCE], max_length=10, words=40)
    assert get_sentence_lengths(result.best.text) == [6] and result.best.hit_limit


@settings(max_examples=8)
@given(
    words=st.integers(1, 12),
    variant=st.sampled_from([("lstm-attn", "default"), ("transformer", "bart")]),
    search=st.sampled_from(SEARCHES),
)
def test_a_summary_fits_the_limit_in_any_batch(words, variant, search):
    summarizer = create_summarizer(create_random_model(*variant), kernels="plain")
    texts = generate_texts(5, seed=words)
    summaries = summarizer.summarize(texts, words=words, **search)
    assert all(1 <= count_words(summary) <= words for summary in summaries)
    assert summaries == summarizer.summarize(texts, words=words, batch_size=1, **search)


def test_viterbi_search_follows_the_limit():
    summarizer = create_summarizer(create_random_model("abs", "bag"), kernels="plain")
    [summary] = summarizer.summarize(["w1 w2 w3 " * 9], words=4, search="viterbi")
    assert 3 <= count_words(summary) <= 4


def test_the_token_table_counts_the_words_that_a_token_starts():
    table = TokenTable.from_vocab(VOCAB)
    assert table.word_counts[EOS + 1 :].tolist() == [1, 1, 1, 1, 0, 1, 1, 1, 0, 0, 0, 1, 0]
    assert [VOCAB.tokens[i] for i in table.full_stop_ids] == [".", "。"]


@pytest.mark.parametrize(
    ("text", "max_words", "max_sentences", "expected"),
    [
        ("One is done. Two is", None, None, ("One is done.", 1)),
        ("One is done. They met Mr.", None, None, ("One is done.", 1)),
        ("One is done. Two is done.", 5, None, ("One is done.", 1)),
        ("Notes\n\nOne is done. Two is done.", None, 1, ("Notes\n\nOne is done.", 1)),
        ("One is done.", 2, None, ("", 0)),
    ],
)
def test_only_complete_sentences_fit(text, max_words, max_sentences, expected):
    assert fit_sentences(text, max_words, max_sentences) == expected


def test_a_sentence_is_closed_in_its_script_and_with_its_quotation():
    texts = ['He said "no more', 'It is 27" wide', "他说“不行", "यह घर है", "Why?"]
    expected = ['He said "no more."', 'It is 27" wide.', "他说“不行。”", "यह घर है।", "Why?"]
    assert list(map(close_sentence, texts)) == expected
    assert cut_sentence("One, two, three.", 2) == "One, two…"
    assert cut_sentence("今天天气很好。", 4) == "今天天…"

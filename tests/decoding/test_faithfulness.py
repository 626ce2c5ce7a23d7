"""The repair of summaries that have a number or name which their source lacks."""

import pytest
from helpers import VOCAB, create_random_model, create_summarizer, parse_jsonl, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

from textsum_cli.data.readers.fields import Record
from textsum_cli.data.vocab import ListVocabulary
from textsum_cli.decoding.faithfulness import check_task
from textsum_cli.decoding.generation_config import GenerationConfig
from textsum_cli.decoding.tasks import Generation
from textsum_cli.metrics.evidence import SourceIndex
from textsum_cli.results import Result, Summary
from textsum_cli.sentences import split_sentences
from textsum_cli.text import count_words

RAIN, OPENING = "Rain fell all day.", "Mayor Lopez opened the bridge on Friday."
COST = "The bridge cost $4.5 million to build, the council said."
SOURCE = f"{RAIN} {OPENING}\n\n{COST}"
WRONG_COST = "The bridge cost $5.4 billion."


def run_checked_task(*rounds, source=SOURCE, **overrides):
    """Check a task that summarizes its own summary, given each search's hypotheses in `rounds`."""
    stored = {"max_length": 100, "check_faithfulness": True}
    config = GenerationConfig.from_overrides(stored, overrides, None)

    def summarize_repeatedly():
        text = source
        for _ in rounds:
            [result] = yield [Generation(Record("1", text), config)]
            text = result.best.text
        return result

    task = check_task(summarize_repeatedly(), source, None, VOCAB)
    [generation] = next(task)
    with pytest.raises(StopIteration) as stop:
        for texts in rounds:
            nbest = [Summary(text, -rank, [], False) for rank, text in enumerate(texts)]
            result = Result(nbest[: generation.config.settings.candidate_count], VOCAB.encode(""))
            [generation] = task.send([result])
    return stop.value.value


@pytest.mark.parametrize(
    ("hypotheses", "overrides", "expected"),
    [
        (["Rain fell.", "It rained."], {}, ("Rain fell.", 0, 0)),
        (
            [WRONG_COST, "It cost $4.5 billion.", "It cost $4.5 million."],
            {},
            ("It cost $4.5 million.", 1, 0),
        ),
        ([WRONG_COST, "Rain."], {}, (COST, 0, 1)),
        ([f"It rained.\n{WRONG_COST} It opened."], {}, (f"It rained.\n{COST} It opened.", 0, 1)),
        (["Mayor Smith opened the bridge. " + WRONG_COST], {}, (f"{OPENING} {COST}", 0, 2)),
        ([f"{COST} {WRONG_COST}"], {}, (COST, 0, 1)),
        (["It rained. Obama has 7 cats. It opened."], {}, ("It rained. It opened.", 0, 1)),
        (["Ann Smith: The bridge opened on Friday."], {}, ("The bridge opened on Friday.", 1, 0)),
        (["Ann Smith says that rain fell all day."], {}, (RAIN, 1, 0)),
        (["The bridge opened, says Ann Smith."], {}, ("The bridge opened.", 1, 0)),
        (["Lopez, 65, opened the bridge."], {}, ("Lopez opened the bridge.", 1, 0)),
        (["Ann Smith says she opened the bridge."], {}, (OPENING, 0, 1)),
        (["It rained. Ann Smith: Cats purr."], {}, ("It rained.", 0, 1)),
        (["Obama has 7 cats."], {}, (RAIN, 0, 1)),
        (["It rained. Obama has 7 cats."], {"sentences": 2}, (f"It rained. {RAIN}", 0, 1)),
        ([f"It rained. {WRONG_COST}", OPENING], {"sentences": 2}, (f"It rained. {COST}", 0, 1)),
        ([f"It rained. {WRONG_COST}"], {"words": 12}, (f"It rained. {COST}", 0, 1)),
        ([f"It rained. {WRONG_COST}"], {"words": 11}, (f"It rained. {RAIN}", 0, 1)),
        ([f"It rained. {WRONG_COST}"], {"max_bytes": 45}, ("It rained.", 0, 1)),
        ([f"It rained. {WRONG_COST}"], {"max_length": 11}, ("It rained.", 0, 1)),
    ],
)
def test_an_unsupported_summary_is_repaired_within_its_limits(hypotheses, overrides, expected):
    result = run_checked_task(hypotheses, **overrides)
    assert (result.best.text, result.repair_count, result.fallback_count) == expected
    assert len(result.nbest) == 1


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (f"Atlanta (CNN){COST}", COST),
        (f"PARIS (Reuters) - {COST}", COST),
        ("The bridge (Pont) Neuf cost $4.5 million.", "The bridge (Pont) Neuf cost $4.5 million."),
        (f"The bridge cost:\n\n{COST}", COST),
    ],
)
def test_a_fallback_is_a_complete_sentence_without_a_dateline(source, expected):
    assert run_checked_task([WRONG_COST], source=source).best.text == expected


@pytest.mark.parametrize(
    ("words", "expected"), [(5, "The bridge cost $4.5 million…"), (4, "The bridge cost…")]
)
def test_an_overlong_source_sentence_is_not_cut_inside_a_number(words, expected):
    assert run_checked_task(["It cost $9."], source=COST, words=words).best.text == expected


def test_an_overlong_source_sentence_is_not_cut_inside_a_protected_term():
    source, terms = "The bridge in New York cost little to build.", ("New York",)
    result = run_checked_task(["It cost $9."], source=source, words=4, protected_terms=terms)
    assert result.best.text == "The bridge in…"


def test_a_chinese_sentence_falls_back_on_its_evidence():
    result = run_checked_task(
        ["下雨了。大桥耗资450亿元。"], source="今天下雨。这座大桥耗资450万元。"
    )
    assert result.best.text == "下雨了。这座大桥耗资450万元。"


def test_every_summary_of_an_nbest_list_is_supported():
    result = run_checked_task([WRONG_COST, "It cost $4.5 million.", "It cost $6."], nbest=2)
    assert [summary.text for summary in result.nbest] == ["It cost $4.5 million.", COST]


def test_every_round_is_checked_against_the_original_source():
    result = run_checked_task([WRONG_COST], [f"It opened on Friday. {WRONG_COST}"])
    assert (result.best.text, result.fallback_count) == (f"It opened on Friday. {COST}", 2)
    actual = [SOURCE[slice(*sentence.source_spans[0])] for sentence in result.evidence]
    assert actual == [OPENING, COST]


WORD_TEXT = "the bridge cost $4.5 million billion 7 Lopez Obama Mr. on Friday Monday rain . 北京 。"


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(WORD_TEXT.split()), min_size=1, max_size=15), st.integers(0, 12))
def test_a_repaired_summary_is_supported_and_within_its_limits(words, extra_word_count):
    text = " ".join(words)
    max_words, max_sentences = count_words(text) + extra_word_count, len(split_sentences(text))
    actual = run_checked_task([text], words=max_words, sentences=max_sentences).best.text
    assert not SourceIndex(SOURCE).find_unsupported_spans(actual)
    assert 0 < count_words(actual) <= max_words
    assert len(split_sentences(actual)) <= max_sentences


@pytest.mark.parametrize("long", ["truncate", "chunk"])
def test_a_model_that_writes_only_wrong_numbers_returns_source_text(long, caplog):
    vocab = ListVocabulary([f" {number}" for number in range(100, 120)], "spaces")
    summarizer = create_summarizer(create_random_model("abs", "bag", vocab), vocab, limit=16)
    options = {"long": long, "min_length": 2, "max_length": 8}
    assert summarizer.summarize([SOURCE], **options)[0][:3].isdigit()
    assert summarizer.summarize([SOURCE, ""], check_faithfulness=True, **options) == [RAIN, ""]
    assert "In 1 of 2 summaries" in caplog.text


def test_decode_writes_the_evidence_only_with_the_check(textsum, tmp_path, news_directory):
    source = "A fire swept Kelby on Monday. It destroyed 40 homes."
    write_jsonl(tmp_path / "in.jsonl", [{"source": source}])
    for model in "lead", news_directory / "checkpoints":
        command = "decode", "in.jsonl", "--model", model, "--format", "jsonl"
        assert "evidence" not in textsum(*command).json
        (row,) = parse_jsonl(textsum(*command, "--check-faithfulness").stdout)
        assert " ".join(sentence["text"] for sentence in row["evidence"]) == row["hypothesis"]
        assert not any(sentence["unsupported_entities"] for sentence in row["evidence"])
        if model == "lead":
            assert [s["source_spans"] for s in row["evidence"]] == [[[0, 29]], [[30, 52]]]

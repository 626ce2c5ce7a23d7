"""Each section's share of a summary, and summaries under headings."""

import pytest
from helpers import create_runtime
from hypothesis import given
from hypothesis import strategies as st
from scripted_search import ScriptedDecoder

from textsum_cli import Summarizer
from textsum_cli.checkpoints.checkpoint import ModelMetadata
from textsum_cli.data.readers.fields import Record, Section
from textsum_cli.data.vocab import ListVocabulary
from textsum_cli.decoding.sections import Part, Share, allocate_shares, split_into_parts
from textsum_cli.sentences import split_sentences
from textsum_cli.text import count_words

TOPICS = [f"Topic{letter}" for letter in "abcdefghijkl"]
VOCAB = ListVocabulary([" word", ".", *(f" {topic}" for topic in TOPICS)], "spaces")
WORD_ID, PERIOD_ID = 4, 5
SUMMARIZE_SETTINGS = {"long": "chunk", "whole_sentences": True}


def create_summarizer(max_source_length=999):
    """The model repeats a sentence of five words, which starts with the source's first word."""

    def compute_log_probs(first_id, history):
        token = [first_id, *[WORD_ID] * 4, PERIOD_ID][len(history) % 6]
        return [0.0 if i == token else -15.0 for i in range(len(VOCAB))]

    metadata = ModelMetadata(VOCAB, max_source_length, {"max_length": 30, "beam": 1})
    return Summarizer(ScriptedDecoder(compute_log_probs), metadata, create_runtime())


def create_body(topic, sentence_count=12):
    return " ".join(f"{topic} has the number {number}." for number in range(sentence_count))


def create_report(bodies, levels=None):
    source, sections = "", []
    for index, body in enumerate(bodies):
        source += f"Heading {index}\n\n"
        level = levels[index] if levels else 1
        sections.append(Section(f"Heading {index}", level, len(source), len(source) + len(body)))
        source += f"{body}\n\n"
    return Record("report", source, sections=tuple(sections))


def list_topics(summary):
    return [sentence.split()[0] for sentence in split_sentences(summary)]


@pytest.fixture(params=["model", "textrank", "lead"])
def summarizer(request):
    return create_summarizer() if request.param == "model" else Summarizer.load(request.param)


@pytest.mark.parametrize("length", [{}, {"words": 120}, {"sentences": 8}], ids=str)
def test_each_section_is_represented(summarizer, length):
    report = create_report(list(map(create_body, TOPICS[:6])))
    [summary] = summarizer.summarize([report], **SUMMARIZE_SETTINGS, **length)
    assert list(dict.fromkeys(list_topics(summary))) == TOPICS[:6]
    assert count_words(summary) == length.get("words", 5 * length.get("sentences", 6))


def test_sections_gives_a_summary_under_each_heading_with_a_body(summarizer):
    report = create_report(["", create_body("Topica"), "To be decided", create_body("Topicb")])
    [result] = summarizer.stream([report], sections=True, sentences=2, **SUMMARIZE_SETTINGS)
    assert [(heading, list_topics(text)) for heading, text in result.sections] == [
        ("Heading 1", ["Topica"] * 2),
        ("Heading 2", ["To"]),
        ("Heading 3", ["Topicb"] * 2),
    ]
    assert result.best.text == "\n\n".join(text for _, text in result.sections)


def test_the_markdown_headings_of_a_string_are_sections(summarizer):
    text = f"# First\n{create_body('Topica')}\n\n## Second\n{create_body('Topicb')}"
    [summary] = summarizer.summarize([text], sentences=2, **SUMMARIZE_SETTINGS)
    assert list_topics(summary) == ["Topica", "Topicb"]


def test_a_heading_is_not_part_of_the_text_to_summarize(summarizer):
    report = create_report([create_body("Topica")])
    [summary] = summarizer.summarize([report], sentences=1, whole_sentences=True)
    assert list_topics(summary) == ["Topica"]


@pytest.mark.parametrize("long", ["truncate", "chunk"])
def test_a_model_reads_the_title_unless_a_length_is_controlled(summarizer, long):
    source = f"Topicb\n\n{create_body('Topica')}"
    report = Record("report", source, sections=(Section("Topicb", 1, 8, len(source)),))
    assert summarizer.summarize([report], long=long) == summarizer.summarize([source], long=long)


def test_the_headings_of_an_outline_are_its_content():
    outline, lead = create_report(["", "", "Draft."]), Summarizer.load("lead")
    expected = "Heading 0. Heading 1. Heading 2."
    assert lead.summarize([outline], whole_sentences=True) == [expected]


def test_whole_sentences_have_no_bullets():
    lead = Summarizer.load("lead")
    assert lead.summarize(["- Buy milk\n- Call Ann"], whole_sentences=True) == [
        "Buy milk. Call Ann."
    ]


def test_sections_that_outnumber_the_sentences_are_reduced_hierarchically(caplog):
    report = create_report(
        list(map(create_body, TOPICS)), levels=[1, 2, 2, 2, 2, 2, 2, 2, 2, 1, 2, 2]
    )
    [summary] = create_summarizer(50).summarize([report], sentences=2, long="chunk")
    assert list_topics(summary) == ["Topica", "Topicj"]
    assert "truncated" not in caplog.text


def test_the_chunks_of_all_documents_share_a_batch():
    summarizer = create_summarizer()
    reports = [create_report(list(map(create_body, TOPICS[:count]))) for count in (2, 3)]
    summarizer.summarize(reports, words=60, long="chunk")
    assert summarizer._decoder.slot_counts[0] == 5


def test_the_work_is_linear_in_the_length_of_the_document():
    row_counts = []
    for sentence_count in (100, 1000):
        summarizer = create_summarizer(100)
        summarizer.summarize([create_body("Topica", sentence_count)], words=40, long="chunk")
        row_counts.append(sum(summarizer._decoder.slot_counts))
    assert row_counts[0] < row_counts[1] <= 10 * row_counts[0]


def test_tiny_sections_are_merged():
    report = create_report([create_body("Topica"), *[create_body("Topicb", 2)] * 8])
    assert [part.word_count for part in split_into_parts(report)] == [60, 40, 40]


def test_lead_stays_an_exact_prefix_unless_whole_sentences_are_requested():
    lead, report = Summarizer.load("lead"), create_report([create_body("Topica")] * 2)
    assert lead.summarize([report], words=9) == ["Heading 0 Topica has the number 0. Topica has"]
    assert lead.summarize([report], words=9, whole_sentences=True) == ["Topica has the number 0."]
    assert lead.summarize([report], words=3, whole_sentences=True) == ["Topica has the…"]


@given(
    shapes=st.lists(st.tuples(st.integers(1, 3), st.integers(1, 900)), min_size=1, max_size=40),
    words=st.none() | st.integers(1, 500),
    sentences=st.none() | st.integers(1, 20),
)
def test_shares_cover_the_document_and_sum_to_the_length(shapes, words, sentences):
    parts = [Part([str(index)], *shape) for index, shape in enumerate(shapes)]
    merged, shares = zip(*allocate_shares(parts, Share(words, sentences)), strict=True)
    assert [text for part in merged for text in part.texts] == [part.text for part in parts]
    for total, column in zip((words, sentences), zip(*shares, strict=True), strict=True):
        assert not total or (sum(column) == total and min(column) >= 1)

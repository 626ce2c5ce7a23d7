"""Decoding and preprocessing with prompts, on tiny random pretrained models."""

import shutil
from functools import cache

import pytest
from helpers import edit_json, parse_jsonl, write_jsonl
from oracle_client import TEXTS

from textsum_cli import Summarizer
from textsum_cli.data.shards import PreprocessedDataset
from textsum_cli.data.vocab import EOS
from textsum_cli.decoding import writers
from textsum_cli.errors import UserError

CPU_FP32 = {"device": "cpu", "precision": "fp32"}
CPU_FLAGS = ("--device", "cpu", "--precision", "fp32", "--max-length", 8)
PROMPT = "On {topic}: {source} Sum up."
ROWS = [
    {"topic": f"topic {i}", "source": text[:90], "summary": text[:20]}
    for i, text in enumerate(TEXTS[:6])
]
LONG_TEXT = " ".join(TEXTS[:8])


@pytest.fixture(scope="module")
def get_summarizer(get_pretrained_directory):
    return cache(lambda variant: Summarizer.load(get_pretrained_directory(variant), **CPU_FP32))


@pytest.fixture
def decode(textsum, tmp_path, get_pretrained_directory):
    write_jsonl(tmp_path / "in.jsonl", ROWS)

    def run_decode(*arguments, variant="llama", **options):
        model = get_pretrained_directory(variant)
        return textsum("decode", *arguments, "--model", model, *CPU_FLAGS, **options)

    return run_decode


def generate_ids(summarizer, texts, **settings):
    results = summarizer.stream(texts, min_length=4, max_length=16, **settings)
    return [result.best.ids for result in results]


@pytest.mark.parametrize("beam", [1, 3])
def test_batched_equals_alone(get_summarizer, beam):
    summarizer, texts = get_summarizer("qwen2"), ["A.", TEXTS[0], "", TEXTS[1][:50]]
    alone = [generate_ids(summarizer, [text], beam=beam)[0] for text in texts]
    assert generate_ids(summarizer, texts, beam=beam) == alone
    assert [bool(ids) for ids in alone] == [True, True, False, True]


def test_every_end_token_ends_the_summary(get_summarizer, get_pretrained_directory, tmp_path):
    summarizer = get_summarizer("llama")
    [ids] = generate_ids(summarizer, TEXTS[:1])
    directory = shutil.copytree(get_pretrained_directory("llama"), tmp_path / "model")
    end_ids = summarizer.vocab.native_ids[[EOS, ids[5]]].tolist()
    edit_json(directory / "generation_config.json", eos_token_id=end_ids)
    [result] = Summarizer.load(directory, **CPU_FP32).stream(TEXTS[:1])
    assert result.best.ids == ids[: ids.index(ids[5])]


def test_stored_sampling_settings_apply_only_on_request(get_summarizer):
    summarizer = get_summarizer("qwen2")
    greedy_ids = generate_ids(summarizer, TEXTS[:2], search="greedy")
    assert generate_ids(summarizer, TEXTS[:2]) == greedy_ids
    options = summarizer.create_generation_config({"search": "sample", "top_k": 5}).options
    assert (options.temperature, options.top_p, options.top_k) == (0.7, 0.8, 5)


def test_stored_lengths_that_include_the_prompt_are_ignored(get_pretrained_directory, tmp_path):
    directory = shutil.copytree(get_pretrained_directory("llama"), tmp_path / "model")
    stored = {"max_length": 20, "min_length": 9, "repetition_penalty": 1.1}
    edit_json(directory / "generation_config.json", **stored)
    settings = Summarizer.load(directory, **CPU_FP32).create_generation_config({}).settings
    assert (settings.min_length, settings.max_length, settings.repetition_penalty) == (0, 256, 1.1)


def test_ngram_blocking_allows_copying_from_the_prompt(get_summarizer):
    [result] = get_summarizer("llama").stream(
        TEXTS[:1], no_repeat_ngram=1, min_length=30, max_length=30
    )
    assert len(set(result.best.ids)) == 30
    assert set(result.best.ids) & set(result.source.ids.tolist())


def test_a_long_document_is_truncated_to_leave_positions_for_the_summary(get_summarizer, caplog):
    summarizer = get_summarizer("llama")
    [result] = summarizer.stream([LONG_TEXT], min_length=40, max_length=40)
    assert 505 < len(result.source.ids) + len(result.best.ids) <= 512
    assert summarizer.vocab.decode(result.source.ids.tolist()).endswith("\nassistant")
    summarizer.summarize(["Short.", LONG_TEXT], max_length=4)
    assert "1 of 2 sources were truncated at the model's limit of 508 tokens" in caplog.text


def test_a_source_of_16000_tokens_is_not_truncated(get_pretrained_directory, tmp_path):
    directory = shutil.copytree(get_pretrained_directory("mistral"), tmp_path / "model")
    edit_json(directory / "config.json", max_position_embeddings=16_384)
    [result] = Summarizer.load(directory, **CPU_FP32).stream(["\n".join("a" * 8000)], max_length=2)
    assert result.source.full_length == len(result.source.ids) > 16_000


def test_each_chunk_of_a_long_document_has_the_whole_prompt(get_summarizer, monkeypatch):
    summarizer, sources = get_summarizer("llama"), []
    create_request = summarizer._codec._create_request

    def record_source(source, *arguments):
        sources.append(source)
        return create_request(source, *arguments)

    monkeypatch.setattr(summarizer._codec, "_create_request", record_source)
    document = {"source": LONG_TEXT, "topic": "sport " * 20}
    [result] = summarizer.stream([document], prompt=PROMPT, long="chunk", max_length=8)
    assert result.chunk_count == len(sources) - 1 > 1
    assert "".join(source.document for source in sources[:-1]) == LONG_TEXT
    for source in sources:
        assert not source.is_truncated
        assert f"sport : {source.document} Sum up." in summarizer.vocab.decode(source.ids.tolist())


def test_extractive_search_selects_words_of_the_document_only(get_summarizer):
    summaries = get_summarizer("llama").summarize(
        ["one two\nthree", "four five"], extractive=True, min_length=12, max_length=30
    )
    assert {*summaries[0].split()} <= {"one", "two", "three"} and summaries[0]
    assert {*summaries[1].split()} <= {"four", "five"} and summaries[1]


def test_fields_give_the_same_summaries_as_a_filled_prompt(decode, get_summarizer, tmp_path):
    (tmp_path / "prompt.txt").write_text(PROMPT + "\n", "utf-8-sig")
    result = decode("in.jsonl", "--prompt-file", "prompt.txt", "--format", "jsonl")
    summarizer = get_summarizer("llama")
    messages = [PROMPT.format(**row) for row in ROWS]
    expected = summarizer.summarize(messages, prompt="{source}", max_length=8)
    assert [row["hypothesis"] for row in parse_jsonl(result.stdout)] == expected
    assert summarizer.summarize(ROWS, prompt=PROMPT, max_length=8) == expected
    assert f'prompt="{PROMPT}"' in result.stderr


def test_the_text_format_joins_the_lines_of_a_summary(decode, get_summarizer, monkeypatch):
    vocab_class = type(get_summarizer("llama").vocab)
    monkeypatch.setattr(vocab_class, "_detokenize_ids", lambda *_: "- a\r\n\n- b\u2028c")
    assert decode("in.jsonl").lines == ["- a - b c"] * len(ROWS)


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        (None, "**Summary:**\n\nA summary: b", "A summary: b"),
        ("{source}", "Summary: b", "Summary: b"),
        (None, "今天\ufffd", "今天"),
    ],
)
def test_an_unrequested_label_and_a_partial_character_are_removed(
    get_summarizer, monkeypatch, prompt, reply, expected
):
    summarizer = get_summarizer("llama")
    monkeypatch.setattr(summarizer.vocab, "_detokenize_ids", lambda *_: reply)
    assert summarizer.summarize(["A."], prompt=prompt, min_length=2, max_length=2) == [expected]


def test_a_prompt_replaces_the_task_prefix_of_an_encoder_decoder(get_summarizer):
    summarizer = get_summarizer("t5")
    assert generate_ids(summarizer, TEXTS[:2], prompt="summarize: {source}") == generate_ids(
        summarizer, TEXTS[:2]
    )
    [result] = summarizer.stream([LONG_TEXT * 2], prompt="read {source} the end", max_length=2)
    text = summarizer.vocab.decode(result.source.ids.tolist())
    assert result.source.is_truncated and result.source.ids[-1] == EOS
    assert text.startswith(f"read {TEXTS[0][:9]}") and text.endswith(" the end")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--prompt", "Summarize."), "The prompt has no {source}"),
        (("--prompt", ""), "The prompt has no {source}"),
        (("--prompt", "{title} {source}"), "no field 'title' for the prompt, only id, topic"),
        (("--prompt", "a b " * 400 + "{source}"), "tokens without the document"),
        (("--prompt", "{source}", "--prompt-file", "in.jsonl"), "cannot be combined"),
        (("--prompt-file", "missing.txt"), "Cannot read --prompt-file missing.txt"),
        (("--attention", "maps"), "no cross-attention to plot"),
    ],
)
def test_an_invalid_option_gets_one_error(decode, arguments, message):
    result = decode("in.jsonl", *arguments, code=1)
    assert message in result.stderr and not result.stdout


def test_skip_bad_skips_a_record_whose_fields_do_not_fit_the_prompt(decode, tmp_path):
    rows = [ROWS[0], {"source": "No topic."}, ROWS[1] | {"topic": LONG_TEXT}]
    result = decode(write_jsonl(tmp_path / "a.jsonl", rows), "--prompt", PROMPT, "--skip-bad")
    assert [bool(line) for line in result.lines] == [True, False, False]
    assert "2 of 3 records were invalid" in result.stderr


def test_a_reference_in_the_prompt_is_reported(decode):
    assert "{summary} equals" in decode("in.jsonl", "--prompt", "{summary}{source}").stderr


def test_a_model_that_is_not_pretrained_rejects_a_prompt(news_directory):
    for model in (news_directory / "checkpoints", "lead"):
        with pytest.raises(UserError, match="follows no instructions"):
            Summarizer.load(model).summarize(["A."], prompt="{source}")


def test_a_decode_resumes_only_with_the_same_prompt(decode, monkeypatch, tmp_path):
    write_row = writers._ResumableFileWriter.write_row

    def write_or_interrupt(self, text, record, statistics):
        if statistics.document_count == 4:
            raise KeyboardInterrupt
        write_row(self, text, record, statistics)

    arguments = "in.jsonl", "--out", "out.txt", "--prompt"
    with monkeypatch.context() as patch:
        patch.setattr(writers._ResumableFileWriter, "write_row", write_or_interrupt)
        decode(*arguments, PROMPT, code=130)
    assert "--overwrite" in decode(*arguments, PROMPT + "!", code=1).stderr
    assert "after 3 summaries" in decode(*arguments, PROMPT).stderr
    assert (tmp_path / "out.txt").read_text("utf-8") == decode(
        "in.jsonl", "--prompt", PROMPT
    ).stdout


@pytest.fixture
def preprocess(textsum, tmp_path, get_pretrained_directory):
    for split in ("train", "valid", "test"):
        write_jsonl(tmp_path / f"raw/{split}.jsonl", [*ROWS, ROWS[0] | {"source": LONG_TEXT}])
    model = get_pretrained_directory("llama3")
    return lambda *flags, **options: textsum(
        "preprocess", "raw", "--vocab", model, *flags, **options
    )


def test_preprocess_writes_the_sources_that_decoding_uses(preprocess, get_summarizer, tmp_path):
    preprocess("--prompt", PROMPT)
    data = PreprocessedDataset(tmp_path / "bin")
    train, settings = data.get_split("train"), data.manifest.settings
    assert settings.max_source_length + settings.max_summary_length + 1 == 512
    assert data.manifest.splits["train"].source.truncated_count == 1
    results = get_summarizer("llama3").stream(ROWS, prompt=PROMPT, max_length=1)
    for index, (row, result) in enumerate(zip(ROWS, results, strict=True)):
        assert list(train.sources[index]) == list(result.source.ids)
        assert train.summaries[index][-1] == EOS
        assert data.vocab.decode(train.summaries[index].tolist()) == row["summary"].strip()
        assert train.get_record(index).source == row["source"]


def test_a_fine_tuned_model_defaults_to_its_prompt(
    preprocess, textsum, get_pretrained_directory, tmp_path
):
    preprocess("--prompt", PROMPT)
    textsum(
        "train",
        "bin",
        "--init",
        get_pretrained_directory("llama3"),
        "--max-steps",
        1,
        *CPU_FLAGS[:4],
    )
    result = textsum("decode", *CPU_FLAGS)
    assert f'prompt="{PROMPT}"' in result.stderr
    assert result.stdout == textsum("decode", "raw/test.jsonl", *CPU_FLAGS).stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--prompt", "{title} {source}"), "no field 'title'"),
        (("--max-source-length", 500), "The model has 512 positions"),
        (("--max-source-length", 9), "tokens without the document"),
    ],
)
def test_preprocess_rejects_a_prompt_that_does_not_fit(preprocess, tmp_path, flags, message):
    assert message in preprocess(*flags, code=1).stderr
    assert not (tmp_path / "bin").exists()


def test_only_the_default_prompt_names_the_requested_length(get_summarizer):
    summarizer = get_summarizer("qwen2")

    def get_prompt(**settings):
        [result] = summarizer.stream(["A b c d e f."], max_length=4, **settings)
        return summarizer.vocab.decode(result.source.ids.tolist())

    assert "text in 9 words, in" in get_prompt(words=9)
    assert "text in one sentence, in" in get_prompt(sentences=1)
    assert "9" not in get_prompt(words=9, prompt="Shorten: {source}")

"""The scores that the `evaluate` command prints and writes."""

import math
import random
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import sacrebleu
from helpers import generate_texts, parse_jsonl, write_jsonl
from sacrebleu.tokenizers import tokenizer_ja_mecab, tokenizer_ko_mecab
from shell_helpers import ROOT

from textsum_cli.metrics.rouge import ROUGE_TYPES

REFERENCES = generate_texts(60, seed=1, max_length=12)


def corrupt_references(probability, seed):
    """Return `REFERENCES` with each word replaced by "x" with the given probability."""
    rng = random.Random(seed)
    return [
        " ".join("x" if rng.random() < probability else word for word in text.split())
        for text in REFERENCES
    ]


@pytest.fixture
def write_files(tmp_path):
    def write_lines(**lines_by_file_name):
        for file_name, lines in lines_by_file_name.items():
            (tmp_path / file_name).write_text("".join(f"{line}\n" for line in lines), "utf-8")

    return write_lines


@pytest.fixture
def evaluate_texts(textsum, tmp_path):
    def run_evaluate(hypothesis_text, reference_text, *arguments):
        (tmp_path / "hyp").write_text(hypothesis_text, "utf-8")
        (tmp_path / "ref").write_text(reference_text, "utf-8")
        return textsum("evaluate", "hyp", "--ref", "ref", *arguments)

    return run_evaluate


@pytest.mark.parametrize("text", ["кошка спит дома", "बिल्ली घर में है", "猫在家里睡觉"])
def test_non_ascii_text_scores_100_against_itself_except_with_compat(evaluate_texts, text):
    scores = evaluate_texts(text, text, "--json").json
    assert [scores[name]["f1"] for name in ROUGE_TYPES] == [100] * 4
    result = evaluate_texts(text, text, "--json", "--compat", "rouge-score")
    assert result.json["rouge1"]["f1"] == 0 and "discards" in result.stderr
    assert result.json["signature"] != scores["signature"]


def test_sentence_order_affects_rouge_l_but_not_rouge_lsum(evaluate_texts):
    texts = "the dog ran. the cat sat.", "the cat sat. the dog ran."
    scores = evaluate_texts(*texts, "--json").json
    assert (scores["rougeL"]["f1"], scores["rougeLsum"]["f1"]) == (50, 100)
    assert "splits sentences" in evaluate_texts(*texts).stdout and "sent:" in scores["signature"]


def test_scores_are_deterministic_without_torch_jinja2_perl_or_network(tmp_path, write_files):
    hypotheses, references = (
        [f"{text} flies. Go." for text in generate_texts(100, seed)] for seed in (1, 2)
    )
    write_files(hyp=hypotheses, ref=references)
    script = (
        "import socket, sys; sys.modules['torch'] = sys.modules['jinja2'] = None;"
        "socket.socket.connect = None; from textsum_cli.cli.main import main; main()"
    )
    command = [sys.executable, "-c", script, "evaluate", "hyp", "--ref", "ref", "--json"]
    environment = {"PATH": "", "HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    outputs = [
        subprocess.check_output(command, cwd=tmp_path, env=environment | {"PYTHONHASHSEED": seed})
        for seed in "12"
    ]
    assert outputs[0] == outputs[1] and b'"count": 100' in outputs[0] and b"porter" in outputs[0]


def test_empty_hypotheses_score_zero_and_are_included_in_the_mean(evaluate_texts):
    scores = evaluate_texts(".\n\nthe cat\n", "the cat\n" * 3, "--json").json
    assert [scores[name]["f1"] for name in ROUGE_TYPES] == pytest.approx([100 / 3] * 4)
    assert evaluate_texts("the cat\n\n", "the cat\n" * 2, "--json").json["rouge1"]["f1"] == 50


def test_stemming_is_enabled_by_default(evaluate_texts):
    assert evaluate_texts("cats", "cat", "--json").json["rouge1"]["f1"] == 100
    assert evaluate_texts("cats", "cat", "--json", "--no-stem").json["rouge1"]["f1"] == 0


def test_bleu_and_chrf_equal_sacrebleu(textsum, write_files):
    hypotheses, references = corrupt_references(0.2, 1), [REFERENCES, corrupt_references(0.3, 2)]
    write_files(hyp=hypotheses, ref=references[0], ref2=references[1])
    command = "evaluate", "hyp", "--ref", "ref", "--ref", "ref2"
    scores = textsum(*command, "--metrics", "BLEU, chrf", "--json").json
    assert scores["bleu"] == sacrebleu.corpus_bleu(hypotheses, references).score
    assert scores["chrf"] == sacrebleu.corpus_chrf(hypotheses, references).score
    assert "nrefs:2" in scores["bleu_signature"] and "rouge1" not in scores
    assert scores["intervals"]["bleu"][0] < scores["bleu"] < scores["intervals"]["bleu"][1]


@pytest.mark.parametrize(
    ("reference", "tokenizer"),
    [("今天天气很好我们去公园", "zh"), ("ครอบครองตลอดระยะเวลา", "char")],
)
def test_bleu_tokenizes_unspaced_scripts(evaluate_texts, reference, tokenizer):
    scores = evaluate_texts(reference[:-1] + "x", reference, "--metrics", "bleu", "--json").json
    assert 80 < scores["bleu"] < 95 and f"tok:{tokenizer}" in scores["bleu_signature"]


def test_per_example_bleu_uses_the_effective_order(evaluate_texts, tmp_path):
    flags = "--metrics", "bleu", "--compare", "hyp", "--per-example", "scores.jsonl"
    evaluate_texts("cat sat", "cat sat", *flags)
    (row,) = parse_jsonl((tmp_path / "scores.jsonl").read_text())
    assert row["bleu"] == row["compared"]["bleu"] == pytest.approx(100)


def test_compare_distinguishes_an_improvement_from_noise(textsum, write_files):
    write_files(
        system=corrupt_references(0.1, 1),
        similar=corrupt_references(0.1, 2),
        worse=corrupt_references(0.4, 3),
        ref=REFERENCES,
    )
    command = "evaluate", "system", "--ref", "ref", "--compare"
    scores = textsum(*command, "worse", "--json").json
    improvement = scores["differences"]["rouge1"]
    expected_difference = scores["rouge1"]["f1"] - scores["compared"]["rouge1"]["f1"]
    assert improvement["difference"] == pytest.approx(expected_difference)
    assert improvement["p"] < 0.002 and 0 < improvement["interval"][0] < improvement["difference"]
    noise = textsum(*command, "similar", "--json").json["differences"]["rouge1"]
    assert noise["p"] > 0.05 and math.prod(noise["interval"]) < 0
    output = textsum(*command, "worse").stdout
    assert f"{improvement['difference']:+.2f}" in output and "seed 1" in output


def test_summary_statistics_match_known_values(textsum, write_files):
    write_files(
        hyp=["a b a b z", "Prices rose 7%"], ref=["a b", "c"], src=["a b c", "prices rose 5%"]
    )
    scores = textsum("evaluate", "hyp", "--ref", "ref", "--source", "src", "--json").json
    expected = {"length": 4, "novel1": 100 * 2 / 8, "novel2": 100 * 3 / 6, "novel3": 100}
    expected |= {"repeated1": 100 * 2 / 8, "repeated2": 100 / 6, "repeated3": 0, "unsupported": 50}
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert (scores["references"]["length"], scores["references"]["novel2"]) == (1.5, 0)


@pytest.mark.parametrize(("metric", "message"), [("novelty", "--source"), ("blue", "'bleu'?")])
def test_unavailable_or_unknown_metric_is_an_error(textsum, write_files, metric, message):
    write_files(hyp=["a"], ref=["a"])
    assert message in textsum("evaluate", "hyp", "--ref", "ref", "--metrics", metric, code=1).stderr


def test_per_example_scores_average_to_the_corpus_score(textsum, tmp_path, news_directory):
    textsum("decode", news_directory / "bin", "--model", "lead", "--words", 6, "--out", "lead.txt")
    command = (
        "evaluate",
        "lead.txt",
        "--ref",
        news_directory / "bin",
        "--metrics",
        "all",
        "--per-example",
    )
    for _ in range(2):  # the second run overwrites the first run's file
        scores = textsum(*command, "scores.jsonl", "--json").json
    rows = parse_jsonl((tmp_path / "scores.jsonl").read_text("utf-8"))
    assert [row["id"] for row in rows] == [f"synthetic-test-{i}" for i in range(30)]
    assert np.mean([row["rougeL"]["f1"] for row in rows]) == pytest.approx(scores["rougeL"]["f1"])
    assert scores["novel3"] == scores["unsupported"] == 0 < scores["references"]["novel3"]
    assert all(row["evidence"][0]["source_spans"][0][0] == 0 for row in rows)  # lead's sentence
    assert "input of this command" in textsum(*command, "lead.txt", code=1).stderr
    (tmp_path / "notes.txt").write_text('{"example": 1, "id": "a", "label": 0}')
    assert "did not write it" in textsum(*command, "notes.txt", code=1).stderr


@pytest.mark.parametrize(
    ("reference", "flags", "language"),
    [
        ("きょうはとてもいい天気です", (), "ja"),
        ("東京都知事選挙の投票率過去最低更新", (), "ja"),
        ("東京都知事選挙", ("--language", "ja-JP"), "ja"),
        ("오늘은 날씨가 아주 좋다", (), "ko"),
        ("韓美 頂上會談 내일 開催", (), "ko"),
    ],
)
def test_bleu_uses_mecab_or_names_its_extra(
    textsum, write_files, monkeypatch, reference, flags, language
):
    write_files(hyp=[reference], ref=[reference])
    command = "evaluate", "hyp", "--ref", "ref", "--metrics", "bleu", "--json", *flags
    module = {"ja": tokenizer_ja_mecab, "ko": tokenizer_ko_mecab}[language]
    monkeypatch.setattr(module, "MeCab", None)
    assert f"sacrebleu[{language}]" in textsum(*command, code=1).stderr
    tagger = SimpleNamespace(parse=" ".join, version=lambda: "0")
    monkeypatch.setattr(
        getattr(module, f"Tokenizer{language.title()}Mecab"),
        "__init__",
        lambda self: setattr(self, "tagger", tagger),
    )
    scores = textsum(*command).json
    assert scores["bleu"] == pytest.approx(100)
    assert f"tok:{language}-mecab" in scores["bleu_signature"]


def test_each_compared_system_is_scored_as_if_it_were_the_only_one(textsum, write_files, tmp_path):
    texts = {name: corrupt_references(0.1 * i, i) for i, name in enumerate("abc", 1)}
    write_files(ref=REFERENCES, **texts)
    command = "evaluate", "a", "--ref", "ref", "--metrics", "rouge,bleu"
    flags = "--compare", "b", "--compare", "c"
    scores = textsum(*command, *flags, "--json", "--per-example", "out", "--report", "page").json
    for name, comparison in zip("bc", scores["comparisons"], strict=True):
        expected = textsum(*command, "--compare", name, "--json").json
        assert "comparisons" not in expected and comparison["name"] == name
        assert comparison["compared"] == expected["compared"]
        for key, value in expected["differences"]["rouge1"].items():
            assert comparison["differences"]["rouge1"][key] == pytest.approx(value)
    assert scores["compared"] == scores["comparisons"][0]["compared"]
    row = parse_jsonl((tmp_path / "out").read_text())[0]
    assert [c["compared"]["hypothesis"] for c in row["comparisons"]] == [
        texts["b"][0],
        texts["c"][0],
    ]
    assert textsum(*command, *flags).stdout.count("difference") == 2
    assert "a against b against c" in (tmp_path / "page").read_text()


def test_separators_are_not_words_in_any_metric(evaluate_texts):
    texts = "<t> the cat sat </t> <t> a dog ran </t>", "the cat sat<q>a dog ran"
    scores = evaluate_texts(*texts, "--metrics", "all", "--json").json
    assert [scores["bleu"], scores["chrf"], scores["rouge2"]["f1"]] == pytest.approx([100] * 3)
    assert scores["length"] == scores["references"]["length"] == 6
    assert scores["bleu_signature"].endswith("|tags:removed")


def test_compat_keeps_separators_unless_sentences_are_split(evaluate_texts):
    arguments = "a b<q>c d", "c d<q>a b", "--compat", "rouge-score", "--json"
    result = evaluate_texts(*arguments)
    assert result.json["rougeLsum"]["f1"] == pytest.approx(40)
    assert "--split-sentences" in result.stderr
    assert evaluate_texts(*arguments, "--split-sentences").json["rougeLsum"]["f1"] == 100


def test_split_sentences_gives_the_published_lsum_of_one_line_summaries(textsum, corpora_directory):
    path = corpora_directory / "cnndm_cased" / "test.jsonl.gz"
    textsum("decode", path, "--model", "lead", "--sentences", 3, "--out", "lead.txt")
    command = "evaluate", "lead.txt", "--ref", path, "--compat", "rouge-score", "--json"
    verbatim, split = textsum(*command), textsum(*command, "--split-sentences")
    assert "rougeLsum is understated" in verbatim.stderr and "Warning" not in split.stderr
    assert verbatim.json["rougeLsum"]["f1"] == pytest.approx(24.6, abs=0.4)
    assert split.json["rougeLsum"]["f1"] == pytest.approx(26.9, abs=0.4)
    assert verbatim.json["rouge1"] == split.json["rouge1"]


def test_each_scoring_option_changes_the_signature(evaluate_texts):
    options = "", "--no-stem", "--split-sentences", "--language de", "--limit-words 9"
    options += "--compat rouge-score", "--compat rouge-score --split-sentences"
    options += "--compat rouge-score --split-sentences --language de", "--multi-ref pooled"
    signatures = {evaluate_texts("a", "a", "--json", *o.split()).json["signature"] for o in options}
    assert len(signatures) == len(options)


def test_language_selects_the_sentence_splitter(evaluate_texts):
    texts = "Oktober am 3. gilt", "gilt am 3. Oktober"
    assert evaluate_texts(*texts, "--language", "de", "--json").json["rougeLsum"]["f1"] == 50
    assert evaluate_texts(*texts, "--language", "en", "--json").json["rougeLsum"]["f1"] == 75


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no /dev/stdout")
def test_per_example_scores_can_be_written_to_standard_output(textsum, write_files, tmp_path):
    write_files(hyp=["a b"], ref=["a b"], log=["earlier line"])
    arguments = "evaluate", "hyp", "--ref", "ref", "--no-stem", "--per-example"
    (expected,) = textsum(*arguments, "-").stdout.splitlines()
    assert parse_jsonl(expected)[0]["rouge1"]["f1"] == 100
    command = [sys.executable, "-m", "textsum_cli", *arguments, "/dev/stdout"]
    with (tmp_path / "log").open("a") as file:
        subprocess.run(command, stdout=file, env={"PYTHONPATH": str(ROOT)}, check=True)
    assert (tmp_path / "log").read_text().splitlines() == ["earlier line", expected]
    assert "rouge1" in textsum(*arguments, "/dev/null").stdout


def test_pairs_that_the_model_was_trained_on_are_counted(textsum, tmp_path, news_directory):
    rows = [
        row
        for split, count in (("train", 3), ("test", 7))
        for row in parse_jsonl(
            textsum("inspect", news_directory / "bin", "--dump", "--split", split).stdout
        )[:count]
    ]
    write_jsonl(tmp_path / "in.jsonl", rows)
    run_directory = news_directory / "checkpoints"
    for name in "out.jsonl", "out.txt":
        textsum("decode", "in.jsonl", "--model", run_directory, "--out", name)
    assert "trained on 3 of 10 test pairs" in textsum("evaluate", "out.jsonl").stdout
    command = "evaluate", "out.txt", "--ref", "in.jsonl", "--json"
    assert textsum(*command, "--model", run_directory).json["trained_on"] == 3
    assert "trained_on" not in textsum(*command).json
    (tmp_path / "checkpoints").symlink_to(run_directory)
    assert textsum(*command).json["trained_on"] == 3
    textsum("decode", "in.jsonl", "--model", "lead", "--out", "lead.jsonl")
    scores = textsum("evaluate", "lead.jsonl", *command[2:], "--compare", "out.jsonl").json
    assert "trained_on" not in scores and scores["compared"]["trained_on"] == 3
    # In a table, the first system is usually a baseline that is not from the default run.
    table_command = "evaluate", "out.txt", "out.jsonl", "--ref", "in.jsonl"
    output = textsum(*table_command).stdout
    assert "of out.jsonl was trained on 3" in output and "of out.txt" not in output
    assert "of out.txt was trained on 3" in textsum(*table_command, "--model", run_directory).stdout

"""End-to-end tests of the `textsum` command."""

import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
from helpers import SMALL_MODEL_FLAGS, parse_jsonl
from shell_helpers import ROOT, run_shell

from textsum_cli.registry import SEARCHERS


def test_readme_commands_reach_expected_rouge_on_chinese(corpora_directory, textsum, tmp_path):
    """Uses the valid split as test data: the test split is reserved for published results."""
    (tmp_path / "raw").mkdir()
    shutil.copy(corpora_directory / "csl_3k/train.jsonl.gz", tmp_path / "raw")
    shutil.copy(corpora_directory / "csl_3k/valid.jsonl.gz", tmp_path / "raw/test.jsonl.gz")
    textsum("preprocess", "raw/", "--out", "bin/")
    textsum("train", "bin/", "--arch", "lstm-attn", "--max-steps", 150)
    (tmp_path / "test.hyp").write_text(textsum("decode", "--beam", 4).stdout, "utf-8")
    scores = textsum("evaluate", "test.hyp", "--ref", "bin/", "--json").json
    # The first 30 characters of each source score about 37 and 25.
    assert scores["count"] == 350 and scores["rouge1"]["f1"] > 45 and scores["rouge2"]["f1"] > 31


def test_the_quickstart(tmp_path):
    result = run_shell(str(ROOT / "recipes/quickstart.sh"), tmp_path, MINUTES="0.03")
    for fragment in ("SYNTHETIC", "The first test examples", "rougeLsum"):
        assert fragment in result.stdout
    assert "\x1b" not in result.stderr


def test_help_does_not_import_slow_libraries():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'numpy', 'numba', 'nltk']));"
        "from textsum_cli.cli.main import main; main()"
    )
    for command in ([], ["train"], ["decode"]):
        text = subprocess.check_output([sys.executable, "-c", script, *command, "--help"])
        assert text.startswith(b"Usage: textsum")


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is published for Linux only")
def test_garbage_collector_settings_print_nothing_at_exit():
    script = (
        "import triton; from textsum_cli.cli.process import configure_garbage_collector;"
        "configure_garbage_collector()"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stderr == b""


def test_broken_pipe_prints_no_error(news_directory):
    result = run_shell("textsum inspect bin --dump | head -1", news_directory)
    assert result.stderr == "" and "synthetic-train-0" in result.stdout


def test_list_shows_registry_entries_with_their_options(textsum):
    stdout = textsum("list").stdout
    assert all(
        fragment in stdout
        for fragment in ("lstm-attn", "input_feeding", "greedy", "eole-rnn", "stop")
    )


def test_inspect_describes_each_path_type(textsum, news_directory):
    expected = {
        "raw": "600 records",
        "raw/test.jsonl": "30 records",
        "bin": "source unknown rate",
        "bin/vocab": "bpe, 400 entries",
        "checkpoints": "finished: 300 steps",
        "checkpoints/last": "lstm-attn",
    }
    for path, fragment in expected.items():
        assert fragment in textsum("inspect", news_directory / path).stdout
    raw, stored = (
        textsum("inspect", news_directory / name, "--dump").stdout for name in ("raw", "bin")
    )
    assert parse_jsonl(raw) == parse_jsonl(stored)


def test_markup_and_escape_sequences_in_input_are_not_interpreted(textsum):
    stdout = textsum("inspect", "-", stdin="[/bold] :smile: \x1b[2J\n").stdout
    assert "[/bold] :smile:" in stdout and "\x1b" not in stdout


def test_user_dir_registers_a_searcher(textsum, tmp_path, news_directory, monkeypatch):
    monkeypatch.setattr(SEARCHERS, "_entries", dict(SEARCHERS._entries))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "plugins").mkdir()
    (tmp_path / "plugins/first_word.py").write_text(
        "from textsum_cli.registry import SEARCHERS\n"
        "from textsum_cli.search.beam import Beam\n"
        "@SEARCHERS.register('first-token')\n"
        "class FirstToken(Beam):\n"
        "    def admit(self, slots, limits):\n"
        "        super().admit(slots, limits | {'max_length': limits['max_length'].clamp_max(1)})\n"
    )
    model = ["--model", news_directory / "checkpoints", *SMALL_MODEL_FLAGS[-4:]]
    result = textsum("decode", *model, "--user-dir", "plugins", "--search", "first-token")
    assert {len(line.split()) for line in result.lines} <= {0, 1} and len(result.lines) == 30


def test_each_suggested_command_runs_as_printed(textsum, tmp_path):
    rows = "".join(f"第{i}篇文章的内容,标题{i}\n" for i in range(60))
    (tmp_path / "my data.csv").write_text(f"甲,乙\n{rows}", "gb18030")
    read_flags = "--encoding gb18030 --source-key 甲 --summary-key 乙"
    line, subcommands = f"build-vocab 'my data.csv' {read_flags}", []
    while line:
        command, _, output_name = line.partition(" > ")
        subcommands.append(command.split()[0])
        extra_flags = [*SMALL_MODEL_FLAGS, "--max-steps", 1] if subcommands[-1] == "train" else []
        result = textsum(*shlex.split(command), *extra_flags)
        (tmp_path / (output_name or "unused")).write_text(result.stdout, "utf-8")
        line = result.stderr.splitlines()[-1].partition("Next: textsum ")[2]
    assert subcommands == ["build-vocab", "preprocess", "train", "decode", "evaluate"]

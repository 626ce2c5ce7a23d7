"""Tests of the `serve` command: its start-up checks, its records and its signals."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from helpers import parse_jsonl, write_jsonl
from serving_helpers import TIMEOUT_SECONDS, Client, read_response, run_server

from textsum_cli import Summarizer
from textsum_cli.cli import serve
from textsum_cli.errors import UserError
from textsum_cli.serving.access import read_api_keys


@pytest.fixture
def bind_socket(monkeypatch):
    """A mock that ends the command where it would open its socket."""
    monkeypatch.setattr(serve, "bind_socket", mock.Mock(side_effect=UserError("Not bound.")))
    return serve.bind_socket


@pytest.mark.parametrize(
    ("flags", "is_allowed"),
    [([], False), (["--api-key-file", "keys"], True), (["--allow-unauthenticated"], True)],
)
def test_another_address_requires_a_key_or_the_flag(textsum, bind_socket, flags, is_allowed):
    Path("keys").write_text("key\n")
    result = textsum("serve", "--model", "lead", "--host", "0.0.0.0", *flags, code=1)
    assert bind_socket.called == is_allowed
    assert ("Add --api-key-file" in result.stderr) != is_allowed


def test_the_default_address_is_loopback(textsum, bind_socket):
    textsum("serve", "--model", "lead", code=1)
    assert bind_socket.call_args.args[0].socket_address == ("127.0.0.1", 8000)


def test_a_key_file_has_one_key_per_line(tmp_path):
    (path := tmp_path / "keys").write_bytes(b"\xef\xbb\xbfold\r\n\n# rotated in May\n new \n")
    assert read_api_keys(path) == [b"old", b"new"]
    for content in ("", "\n# comment\n", "two words"):
        path.write_text(content)
        with pytest.raises(UserError, match="one key per line"):
            read_api_keys(path)
    with pytest.raises(UserError, match="Cannot read --api-key-file"):
        read_api_keys(tmp_path / "missing")


def test_a_port_in_use_is_reported_before_the_model_loads(textsum):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = textsum("serve", "--port", listener.getsockname()[1], code=1)  # no checkpoints/
    assert "Specify another --port" in result.stderr


def test_records_equal_those_of_decode(textsum, news_directory):
    model = news_directory / "checkpoints"
    rows = parse_jsonl((news_directory / "raw/test.jsonl").read_text())[:6]
    path = write_jsonl(Path("input.jsonl"), ({"source": row["source"]} for row in rows))
    options = "--precision", "fp32", "--device", "cpu", "--format", "jsonl"
    expected = parse_jsonl(textsum("decode", path, "--model", model, *options).stdout)
    with run_server(Summarizer.load(model, precision="fp32", device="cpu")) as client:
        actual = client.post_summarize(sources=[row["source"] for row in rows]).json["results"]
    assert actual == [row | {"score": pytest.approx(row["score"], abs=1e-4)} for row in expected]


def test_a_prompt_is_plain_text(get_pretrained_directory):
    summarizer = Summarizer.load(get_pretrained_directory("llama"), kernels="plain", device="cpu")
    prompt, source = "{{ 7 * 7 }} {% if %} {source}", "the cat sat {title}"
    [expected] = summarizer.stream([source], prompt=prompt, max_length=4)
    body = {"messages": [{"role": "user", "content": source}], "prompt": prompt}
    with run_server(summarizer, {"max_length": 4}) as client:
        completion = client.send_request("/v1/chat/completions", body).json
    assert completion["choices"][0]["message"]["content"] == expected.best.text
    assert completion["usage"]["prompt_tokens"] == len(expected.source.ids)
    assert completion["provenance"]["settings"]["prompt"] == prompt


def test_sigterm_finishes_an_accepted_request_and_exits_with_0():
    script = "import sys; sys.modules['torch'] = None; import textsum_cli.__main__"
    arguments = "serve", "--model", "lead", "--port", "0", "--sentences", "1"
    command = [sys.executable, "-c", script, *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr.readline().startswith("Warming up lead")
            assert process.stderr.readline() == "Default settings: sentences=1\n"
            client = Client(int(process.stderr.readline().rpartition(":")[2]))
            assert client.send_request("/health").status == 200
            assert client.send_request("/health", Host="other.example").status == 400
            body = {"source": "Confidential talks began. They continue."}
            with client.start_request(body, 2, "Expect: 100-continue\r\n") as connection:
                assert connection.recv(100).startswith(b"HTTP/1.1 100")
                process.send_signal(signal.SIGTERM)
                assert process.stderr.readline().startswith("Finishing the accepted requests")
                connection.sendall(json.dumps(body)[-2:].encode())
                assert read_response(connection).json["hypothesis"] == "Confidential talks began."
            assert process.wait(TIMEOUT_SECONDS) == 0
            assert process.stderr.read() == ""
        finally:
            process.kill()

"""Tests of the answers of `textsum serve`, with a tiny model, the openai client and curl."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from helpers import create_random_model, create_summarizer, generate_texts
from serving_helpers import run_server
from shell_helpers import run_shell

from textsum_cli.serving.request_settings import REQUEST_SETTINGS

TEXTS = generate_texts(24, max_length=30)
DEFAULTS = {"beam": "3", "min_length": "6"}  # strings, as from the command line


def load_summarizer():
    return create_summarizer(create_random_model(), limit=40, kernels="plain")


@pytest.fixture(scope="module")
def reference():
    return load_summarizer()


@pytest.fixture(scope="module")
def client():
    with run_server(load_summarizer(), DEFAULTS) as client:
        yield client


def create_openai_client(client, api_key="unused"):
    http_client = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{client.url}/v1", api_key=api_key, max_retries=0, http_client=http_client
    )


@pytest.fixture(scope="module")
def complete_chat(client):
    with create_openai_client(client) as openai_client:
        yield lambda content=TEXTS[0], **parameters: openai_client.chat.completions.create(
            **{"model": "any", "messages": [{"role": "user", "content": content}]} | parameters
        )


def test_concurrent_requests_with_mixed_settings_equal_the_python_results(client, reference):
    variants = [{}, {"max_length": 8}, {"beam": 2, "length_penalty": 2.0}]
    bodies = [{"source": text} | variants[i % 3] for i, text in enumerate(TEXTS)]
    with ThreadPoolExecutor(12) as pool:
        rows = list(pool.map(lambda body: client.post_summarize(**body).json, bodies))
    for i, settings in enumerate(variants):
        for row, result in zip(
            rows[i::3], reference.stream(TEXTS[i::3], **DEFAULTS | settings), strict=True
        ):
            assert row["hypothesis"] == result.best.text
            assert row["score"] == pytest.approx(result.best.score, abs=1e-4)
            assert row["provenance"]["settings"] == result.provenance.settings
    assert len({row["score"] for row in rows}) == len(TEXTS)


def test_a_batch_has_one_record_for_each_source_in_order(client, reference):
    sources = [TEXTS[0], " ", TEXTS[1]]
    rows = client.post_summarize(sources=sources, nbest=2).json["results"]
    assert [row["id"] for row in rows] == ["1", "2", "3"]
    assert [[entry["hypothesis"] for entry in row["nbest"]] for row in rows] == [
        [summary.text for summary in result.nbest]
        for result in reference.stream(sources, nbest=2, **DEFAULTS)
    ]
    assert client.post_summarize(sources=[]).json == {"results": []}


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        ({"search": "greedy"}, {"search": "greedy", "beam": 1, "min_length": 6}),
        ({"words": 400}, {"words": 400, "max_length": 512}),
        ({"max_length": 2}, {"beam": 3, "min_length": 2, "max_length": 2}),
        ({"max_length": 40, "beam": None}, {"beam": 3, "min_length": 6, "max_length": 40}),
    ],
)
def test_requested_settings_override_conflicting_defaults(client, requested, expected):
    row = client.post_summarize(source=TEXTS[0], **requested).json
    assert expected.items() <= row["provenance"]["settings"].items()


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"beam": 33}, "beam = 33, and the limit is 32"),
        ({"search": "sample", "nbest": 33}, "beam = 33, and the limit is 32"),
        ({"max_length": 513}, "max_length = 513, and the limit is 512"),
        ({"words": 513}, "--max-request-length"),
        ({"min_length": 600}, "--max-request-length"),
        ({"no_repeat_ngram": 33}, "the limit is 32"),
        ({"beam": 0}, "$.beam"),
        ({"search": "module:name"}, "Unknown searcher"),
        ({"beem": 2}, "Did you mean 'beam'?"),
        ({"model": "t5-small"}, "Unknown field 'model'"),
        ({"prompt_file": "prompt.txt"}, "Unknown field 'prompt_file'"),
        ({"protected_terms": "terms.txt"}, "Unknown field 'protected_terms'"),
        ({"batch_size": 10**6}, "Unknown field 'batch_size'"),
        ({"decode.beam": 100}, "Unknown field"),
        ({"prompt": "{source} {source}"}, "{source} once"),
        ({"prompt": "{source} {title}"}, "no other placeholder"),
        ({"prompt": "{source}" + "a" * 20_000}, "length <= 20000"),
    ],
)
def test_settings_outside_the_allow_list_or_the_limits_get_422(client, settings, expected_message):
    response = client.post_summarize(source=TEXTS[0], **settings)
    assert response.status == 422
    assert expected_message in response.message


def test_truncated_sources_are_reported_and_counted(client):
    names = "documents_total", "truncated_sources_total"
    initial_counts = [client.get_metric(name) for name in names]
    response = client.post_summarize(sources=["w1 " * 41, "w1 w2", "w2 " * 99])
    assert response.headers["x-truncated-sources"] == "1,3"
    assert [client.get_metric(n) - c for n, c in zip(names, initial_counts, strict=True)] == [3, 2]
    assert "x-truncated-sources" not in client.post_summarize(source="w1 w2").headers


def test_the_openapi_description_has_only_the_allowed_settings(client):
    description = client.send_request("/openapi.json").json
    properties = description["components"]["schemas"]["SummarizeRequest"]["properties"]
    assert properties.keys() - REQUEST_SETTINGS == {"source", "sources"}
    assert properties.keys() > {"beam", "words", "prompt", "stop", "temperature"}
    for path, operations in description["paths"].items():
        assert client.send_request(path).status == (200 if "get" in operations else 405)
    assert client.send_request("/docs").status == 404


def test_curl_gets_a_summary_without_further_headers(client, reference, tmp_path):
    body = json.dumps({"source": TEXTS[0]})
    output = run_shell(
        f"curl -q -fsS --noproxy '*' {client.url}/v1/summarize -d '{body}'", tmp_path
    )
    assert [json.loads(output.stdout)["hypothesis"]] == reference.summarize(TEXTS[:1], **DEFAULTS)


def test_chat_summarizes_the_last_user_message(complete_chat, reference):
    parts = [{"type": "text", "text": text} for text in ("w1 w2 w3", "w4 w5")]
    messages = [
        {"role": "system", "content": TEXTS[1]},
        {"role": "user", "content": TEXTS[2]},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None},
    ]
    completion = complete_chat(messages=messages, temperature=0.7, max_tokens=4096, user="a", n=2)
    [result] = reference.stream(["w1 w2 w3\n\nw4 w5"], nbest=2, **DEFAULTS)
    assert [choice.message.content for choice in completion.choices] == [
        summary.text for summary in result.nbest
    ]
    assert completion.usage.prompt_tokens == len(result.source.ids)
    assert completion.usage.completion_tokens == sum(len(s.ids) for s in result.nbest)
    assert completion.model == "org/tiny"
    assert completion.system_fingerprint == result.provenance.fingerprint


def test_a_chat_stream_equals_the_plain_completion(complete_chat):
    expected = complete_chat()
    *chunks, last_chunk = complete_chat(stream=True, stream_options={"include_usage": True})
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == expected.choices[0].message.content != ""
    assert chunks[-1].choices[0].finish_reason == expected.choices[0].finish_reason
    assert (last_chunk.choices, last_chunk.usage) == ([], expected.usage)


def test_chat_applies_max_tokens_and_stop_sequences(complete_chat):
    [choice] = complete_chat(max_completion_tokens=2).choices
    assert (len(choice.message.content.split()), choice.finish_reason) == (2, "length")
    [stopped] = complete_chat(max_tokens=2, stop=["absent", " "]).choices
    assert stopped.message.content == choice.message.content.split()[0]
    assert stopped.finish_reason == "stop"


def test_chat_sampling_uses_the_temperature_and_the_seed(complete_chat, reference):
    completion = complete_chat(temperature=2, seed=7, extra_body={"search": "sample"})
    settings = {"search": "sample", "temperature": 2, "seed": 7, "min_length": 6}
    assert [completion.choices[0].message.content] == reference.summarize(TEXTS[:1], **settings)


@pytest.mark.parametrize(
    ("parameters", "expected_message"),
    [
        ({"messages": [{"role": "system", "content": "w1"}]}, '"role": "user"'),
        ({"content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}, 'type "text"'),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"n": 4, "stream": True}, "at least 4"),
    ],
)
def test_the_openai_client_parses_errors(complete_chat, parameters, expected_message):
    with pytest.raises(openai.UnprocessableEntityError) as error_info:
        complete_chat(**parameters)
    assert error_info.value.code == "invalid_request"
    assert expected_message in error_info.value.body["message"]


def test_the_openai_client_authenticates_to_an_extractive_method():
    with run_server(defaults={"sentences": "1"}, api_keys=[b"key"]) as client:
        with create_openai_client(client, "key") as openai_client:
            [model] = openai_client.models.list()
            assert openai_client.models.retrieve("org/tiny") == model
            assert model.provenance["settings"] == {"sentences": 1}
            messages = [{"role": "user", "content": "猫在家里睡觉。狗在外面。"}]
            completion = openai_client.chat.completions.create(
                model=model.id, messages=messages, max_tokens=100, temperature=1
            )
            assert completion.choices[0].message.content == "猫在家里睡觉。"
        with create_openai_client(client) as other, pytest.raises(openai.AuthenticationError):
            other.models.list()

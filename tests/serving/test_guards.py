"""Tests of the server's access checks, limits, timeouts and cancellation."""

import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st
from serving_helpers import ManualExtractor, read_response, run_server, wait_until

from textsum_cli.errors import UserError
from textsum_cli.serving.server import MAX_HEADER_SIZE

TEXT = "Confidential merger talks began. They continue."
BODY = {"source": TEXT, "sentences": 1}
PATH = "/v1/summarize"


@pytest.fixture(scope="module")
def client():
    limits = {"max_body_size": 2**18, "max_request_sources": 3}
    with run_server(allowed_hosts=["Proxy.example"], **limits) as client:
        yield client


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Host": "LOCALHOST:80"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "proxy.example"}, 200),
        ({"Host": "other.example"}, 400),
        ({"Host": "localhost.other.example:8000"}, 400),
        ({"Host": ""}, 400),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_headers_are_checked(client, headers, expected_status):
    assert client.send_request(PATH, BODY, **headers).status == expected_status


def test_every_path_except_health_requires_an_api_key():
    with run_server(api_keys=[b"old", b"new"], allowed_hosts=None) as client:
        for value in ("Bearer old", "bearer new"):
            assert client.send_request(PATH, BODY, Authorization=value, Host="a").status == 200
        for value in ("", "Bearer", "Bearer ol", "Bearer older", "Basic old", "old", "Bearer é"):
            assert client.send_request(PATH, BODY, Authorization=value).status == 401
        for path in ("/metrics", "/v1/models", "/openapi.json", "/v1/chat/completions"):
            assert client.send_request(path).status == 401
        assert client.send_request("/health").json == {"status": "ok"}


@pytest.mark.parametrize(
    ("body", "expected_status", "expected_message"),
    [
        (TEXT.encode(), 400, "must be JSON"),
        (b'{"source": "Confidential', 400, "must be JSON"),
        (b'{"source": "Confidential \xff"}', 400, "UTF-8"),
        (b'{"source": "Confidential \\ud83d talks."}', 400, "must be JSON"),
        (b'"Confidential"', 422, "Expected `object`"),
        ({}, 422, '"source": TEXT'),
        ({"source": TEXT, "sources": [TEXT]}, 422, "either"),
        ({"source": [TEXT]}, 422, "$.source"),
        ({"sources": [TEXT, 1]}, 422, "$.sources[1]"),
        ({"source": "", "sentences": TEXT}, 422, "$.sentences"),
        ({"source": "", "language": TEXT}, 422, "$.language"),
        ({TEXT: 1}, 422, "Unknown field"),
        ({"source": TEXT, "beam": 2}, 422, "Unknown field 'beam'"),
        ({"sources": [TEXT] * 4}, 413, "4 sources, and the limit is 3"),
        ({"source": TEXT * 6000}, 413, "262,144 bytes"),
        ([b'{"source": "', *[TEXT.encode() * 1000] * 6, b'"}'], 413, "262,144 bytes"),  # chunked
    ],
    ids=lambda value: str(value)[:24],
)
def test_an_invalid_body_gets_a_message_without_its_text(
    client, caplog, body, expected_status, expected_message
):
    with caplog.at_level(logging.DEBUG):
        response = client.send_request(PATH, body)
    assert response.status == expected_status
    assert expected_message in response.message
    assert "Confidential" not in response.text + caplog.text


def test_deep_nesting_in_an_ignored_field_gets_400(client):
    response = client.send_request("/v1/chat/completions", b'{"tools": ' + b"[" * 250_000)
    assert response.status == 400


_JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=4
)
_KEYS = st.sampled_from(["source", "sources", "words", "sentences", "max_bytes", "language"])


@given(settings=st.dictionaries(_KEYS, _JSON_VALUES, max_size=2))
def test_no_json_body_causes_a_server_error(client, settings):
    assert client.send_request(PATH, {"source": TEXT} | settings).status in (200, 400, 413, 422)


def test_unterminated_headers_are_refused_at_the_size_limit(client):
    with client.open_connection() as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX: ".ljust(MAX_HEADER_SIZE + 1, b"a"))
        response = read_response(connection)
    assert (response.status, response.text) == (400, "The headers exceed 65,536 bytes.")


def test_a_full_queue_gets_429_while_accepted_requests_finish():
    with run_server(extractor := ManualExtractor(), max_queue_size=3) as client:
        with client.start_request({"sources": ["One.", "Two."]}) as first:
            futures = [extractor.get_future(), extractor.get_future()]
            assert client.post_summarize(sources=[TEXT] * 2).status == 429
            assert client.post_summarize(sources=[TEXT] * 4).status == 413  # a retry cannot help
            with client.start_request({"source": "Three."}) as second:
                futures.append(extractor.get_future())
                response = client.post_summarize(source=TEXT)
                assert (response.status, response.headers["retry-after"]) == (429, "1")
                assert client.get_metric("queue_size") == 3
                for future in reversed(futures):
                    future.complete()
                assert read_response(second).json["hypothesis"] == "Three."
            rows = read_response(first).json["results"]
        assert [row["hypothesis"] for row in rows] == ["One.", "Two."]
        assert client.get_metric("queue_size") == 0
        assert client.get_metric("requests_total", path=PATH, status="429") == 2
        assert client.get_metric("request_duration_seconds_count", path=PATH) == 2


def test_a_disconnect_cancels_every_document_of_the_request():
    with run_server(extractor := ManualExtractor()) as client:
        with client.start_request({"sources": [TEXT] * 2}):
            futures = [extractor.get_future(), extractor.get_future()]
        client.start_request(BODY, missing_byte_count=5).close()
        wait_until(lambda: client.get_metric("requests_total", path=PATH, status="499") == 2)
        assert all(future.cancelled() for future in futures)
        assert client.get_metric("queue_size") == 0


def test_a_timeout_cancels_the_request_or_its_incomplete_body():
    with run_server(extractor := ManualExtractor(), request_timeout=0.3) as client:
        with client.start_request(BODY) as complete, client.start_request(BODY, 5) as incomplete:
            assert read_response(complete).status == 504
            assert read_response(incomplete).status == 408
        assert extractor.get_future().cancelled()
        assert client.get_metric("queue_size") == 0


@pytest.mark.parametrize(
    ("error", "expected_status"),
    [(UserError("Input 1 is unreadable."), 422), (KeyError(TEXT), 500)],
)
def test_a_failed_document_cancels_its_batch_and_reveals_no_text(caplog, error, expected_status):
    with (
        run_server(extractor := ManualExtractor()) as client,
        client.start_request({"sources": [TEXT] * 2}) as connection,
    ):
        failed, other = extractor.get_future(), extractor.get_future()
        failed.set_exception(error)
        response = read_response(connection)
    assert response.status == expected_status
    assert other.cancelled()
    assert ("KeyError" in caplog.text) == (expected_status == 500)
    assert "Confidential" not in response.text + caplog.text


def test_unknown_paths_share_one_metric_label(client):
    for path in ("/first", "/second"):
        assert client.send_request(path).status == 404
    assert client.get_metric("requests_total", path="other", status="404") == 2

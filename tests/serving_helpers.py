"""A server in a thread of the test process, on a free port of 127.0.0.1, and its clients."""

import json
import queue
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from textsum_cli.decoding.extractive.extractor import Extractor
from textsum_cli.serving.access import AccessPolicy
from textsum_cli.serving.app import create_app
from textsum_cli.serving.server import Server, bind_socket, resolve_address
from textsum_cli.serving.service import SummaryService
from textsum_cli.settings import ServeSettings

TIMEOUT_SECONDS = 60  # only a failing test reaches it


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class HttpResponse(NamedTuple):
    status: int
    headers: Any
    text: str

    @classmethod
    def from_stream(cls, response):
        return cls(response.status, response.headers, response.read().decode())

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def message(self):
        return self.json["error"]["message"]


def read_response(connection):
    """Read one response from the socket `connection`."""
    with HTTPResponse(connection) as response:
        response.begin()
        return HttpResponse.from_stream(response)


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def send_request(self, path, body=None, **headers):
        """POST `body`, as JSON if it is a dict, or GET without one."""
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        with closing(HTTPConnection("127.0.0.1", self.port, TIMEOUT_SECONDS)) as connection:
            connection.request("GET" if body is None else "POST", path, content, headers)
            return HttpResponse.from_stream(connection.getresponse())

    def post_summarize(self, **body):
        return self.send_request("/v1/summarize", body)

    def open_connection(self):
        return socket.create_connection(("127.0.0.1", self.port), TIMEOUT_SECONDS)

    def start_request(self, body, missing_byte_count=0, extra_header=""):
        """Send a request, except for its last `missing_byte_count` bytes. Return the socket."""
        content, connection = json.dumps(body).encode(), self.open_connection()
        head = f"POST /v1/summarize HTTP/1.1\r\nHost: localhost\r\n{extra_header}"
        head += f"Content-Length: {len(content)}\r\n\r\n"
        connection.sendall(head.encode() + content[: len(content) - missing_byte_count])
        return connection

    def get_metric(self, name, **labels):
        families = text_string_to_metric_families(self.send_request("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if (s.name, s.labels) == (f"textsum_{name}", labels))


class ManualExtractor(Extractor):
    """`lead`, whose futures stay pending until the test completes them."""

    def __init__(self):
        super().__init__("lead")
        self._submitted = queue.Queue()

    def submit(self, text, **settings):
        self._submitted.put(future := Future())
        future.complete = lambda: future.set_result(next(iter(self.stream([text], **settings))))
        return future

    def get_future(self):
        return self._submitted.get(timeout=TIMEOUT_SECONDS)


@contextmanager
def run_server(summarizer=None, defaults=None, api_keys=(), allowed_hosts=(), **limits):
    """Serve `summarizer`, by default `lead`, and yield a `Client`."""
    settings = ServeSettings(**limits)
    service = SummaryService(summarizer or Extractor("lead"), "org/tiny", defaults or {}, settings)
    with closing(service), bind_socket(resolve_address("127.0.0.1", 0)) as listener:
        if not isinstance(summarizer, ManualExtractor):
            service.warm_up()
        app = create_app(service, AccessPolicy(api_keys, allowed_hosts))
        server = Server(app, settings.request_timeout)
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            wait_until(lambda: server.started or not thread.is_alive())
            yield Client(listener.getsockname()[1])
        finally:
            server.should_exit = server.force_exit = True
            thread.join()

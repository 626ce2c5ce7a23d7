"""A minimal HTTP load generator for serving.py, and the server processes that it measures."""

import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

START_TIMEOUT_SECONDS = 600
_CONTENT_LENGTH = re.compile(rb"content-length: (\d+)")


class ServerProcess(NamedTuple):
    pid: int
    port: int

    def read_rss_mib(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1024

    def read_cpu_seconds(self, is_main_thread_only: bool = False) -> float:
        suffix = f"task/{self.pid}/stat" if is_main_thread_only else "stat"
        fields = Path(f"/proc/{self.pid}/{suffix}").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def start_server(*command: object, **options: object) -> Iterator[ServerProcess]:
    """Run `command`, which must log its port on 127.0.0.1. `options` are those of Popen."""
    with tempfile.NamedTemporaryFile() as log_file:
        process = subprocess.Popen(list(map(str, command)), stderr=log_file, **options)
        try:
            deadline, log_path = time.monotonic() + START_TIMEOUT_SECONDS, Path(log_file.name)
            while not (match := re.search(r"http://127\.0\.0\.1:(\d+)\s", log_path.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"The server did not start:\n{log_path.read_text()[-3000:]}")
                time.sleep(0.1)
            start_offset = len(log_path.read_text())
            yield ServerProcess(process.pid, int(match[1]))
            print(log_path.read_text()[start_offset:][-3000:], end="", file=sys.stderr)
        finally:
            process.kill()
            process.wait()


def encode_request(body: dict | bytes) -> bytes:
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = b"POST /v1/summarize HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n"
    return head % len(content) + content


class Response(NamedTuple):
    status: int
    body: bytes
    seconds: float


class Connection(asyncio.Protocol):
    """A keep-alive connection with one request at a time."""

    _future: asyncio.Future | None = None

    @classmethod
    async def open_port(cls, port: int) -> Connection:
        return (await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port))[1]

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport, self._buffer = transport, b""

    def connection_lost(self, error: Exception | None) -> None:
        if self._future and not self._future.done():
            self._future.set_exception(ConnectionError("The server closed the connection."))

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        head, separator, body = self._buffer.partition(b"\r\n\r\n")
        if separator and len(body) >= int(_CONTENT_LENGTH.search(head)[1]):
            self._buffer = b""
            if self._future and not self._future.done():
                seconds = time.perf_counter() - self._start_time
                self._future.set_result(Response(int(head[9:12]), body, seconds))

    def send_request(self, request: bytes, start_time: float | None = None) -> asyncio.Future:
        """Return a future of the `Response`. Its latency counts from `start_time`, or from now."""
        self._future = asyncio.get_running_loop().create_future()
        self._start_time = start_time or time.perf_counter()
        self.transport.write(request)
        return self._future


async def run_closed_loop(
    port: int, requests: Sequence[bytes], client_count: int
) -> list[Response]:
    """Send `requests` from `client_count` clients, each of which waits for its response."""
    responses, indices = [None] * len(requests), iter(range(len(requests)))

    async def run_client() -> None:
        connection = await Connection.open_port(port)
        for index in indices:
            responses[index] = await connection.send_request(requests[index])
        connection.transport.close()

    await asyncio.gather(*(run_client() for _ in range(client_count)))
    return responses


async def run_open_loop(port: int, arrivals: Iterable[tuple[float, bytes]]) -> list[Response]:
    """Send each request after its interarrival time, whether or not earlier ones are answered.

    A latency counts from the scheduled arrival. Time in which the server is idle is skipped,
    which shortens the run and changes no queueing delay.
    """
    idle_connections, tasks, pending = [], [], set()

    async def send_request(request: bytes, arrival_time: float) -> Response:
        connection = (
            idle_connections.pop() if idle_connections else await Connection.open_port(port)
        )
        response = await connection.send_request(request, min(arrival_time, time.perf_counter()))
        idle_connections.append(connection)
        return response

    arrival_time = time.perf_counter()
    for interval, request in arrivals:
        arrival_time += interval
        delay = arrival_time - time.perf_counter()
        if pending and delay > 0.02:
            await asyncio.wait(pending, timeout=delay)
        elif pending and delay > 0:
            await asyncio.sleep(delay)
        if not pending:
            arrival_time = min(arrival_time, time.perf_counter())
        tasks.append(task := asyncio.create_task(send_request(request, arrival_time)))
        pending.add(task)
        task.add_done_callback(pending.discard)
    responses = await asyncio.gather(*tasks)
    for connection in idle_connections:
        connection.transport.close()
    return responses

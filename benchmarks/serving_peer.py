"""CTranslate2 with dynamic batching, behind Starlette and uvicorn: serving_peer.py JOB.json

A free worker takes the oldest waiting requests, up to the batch size. It waits at most
`wait_seconds` for a batch to fill. This runs in the peers' environment.
"""

import asyncio
import json
import queue
import socket
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import uvicorn
from pretrained_driver import create_ctranslate2_engine
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

job = SimpleNamespace(**json.loads(Path(sys.argv[1]).read_text()))
summarize = create_ctranslate2_engine(job)
waiting_requests: queue.Queue[tuple[str, Future]] = queue.Queue()


def run_worker() -> None:
    while True:
        batch = [waiting_requests.get()]
        deadline = time.monotonic() + job.wait_seconds
        with suppress(queue.Empty):
            while len(batch) < job.batch_size:
                batch.append(waiting_requests.get(timeout=max(0, deadline - time.monotonic())))
        texts, futures = zip(*batch, strict=True)
        for future, (summary, _) in zip(futures, summarize(list(texts)), strict=True):
            future.set_result(summary)


async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
    body = await Request(scope, receive).json()
    waiting_requests.put((body["source"], future := Future()))
    await JSONResponse({"hypothesis": await asyncio.wrap_future(future)})(scope, receive, send)


summarize(["The council approved the new budget on Monday."])
for _ in range(job.worker_count):
    threading.Thread(target=run_worker, daemon=True).start()
listener = socket.create_server(("127.0.0.1", 0))
print(f"Listening on http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
options = {"lifespan": "off", "log_level": "error", "access_log": False, "timeout_keep_alive": 3600}
uvicorn.Server(uvicorn.Config(handle_request, **options)).run([listener])

"""`submit`, and the engine that all callers and threads share."""

import asyncio
import gc
import os
import pickle
import random
import sqlite3
import sys
import threading
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import count, islice
from queue import SimpleQueue

import pytest
import torch
from helpers import VOCAB, create_random_model, create_runtime, create_summarizer, generate_texts

from textsum_cli import Summarizer, UserError
from textsum_cli.checkpoints.checkpoint import ModelMetadata
from textsum_cli.data.readers.records import read_file
from textsum_cli.data.readers.text_io import STDIN
from textsum_cli.data.vocab import EOS
from textsum_cli.decoding import executor
from textsum_cli.decoding.engine_pool import MAX_ENGINE_COUNT
from textsum_cli.decoding.streams import CPU_WINDOW_FACTOR
from textsum_cli.models.base import Decoder
from textsum_cli.settings import ReadSettings
from textsum_cli.slots import StepScores

TIMEOUT = 60  # seconds; reached only after a deadlock
PLAIN = {"search": "greedy", "no_repeat_ngram": 0}


class RepeatingDecoder(Decoder):
    """Repeats the first source token until `max_length`, and calls `on_step` before each step."""

    cpu_hypothesis_count = 8

    def __init__(self, on_step):
        self.on_step = on_step
        self.batches, self.capacities = [], []  # shared by the copies of all engines
        self.engine_decoders = weakref.WeakSet()

    def slot_bytes(self, capacity):
        return 1

    def allocate(self, capacity):
        self.capacities.append(capacity)
        self.engine_decoders.add(self)
        self.fixed, self.running = {"token": torch.zeros(capacity.slots, dtype=torch.long)}, {}

    def encode(self, sources):
        return {"token": sources.ids[:, 0]}

    def step(self, tokens, positions, max_source_length):
        self.batches.append(VOCAB.decode(self.fixed["token"].tolist()))
        self.on_step(len(self.batches))
        logits = torch.full((*tokens.shape, len(VOCAB)), -9.0)
        logits[torch.arange(len(tokens)), :, self.fixed["token"]] = 0
        logits[..., EOS] = -torch.inf
        return StepScores(logits, torch.zeros(tokens.shape))


class Harness:
    """A summarizer whose `actions` run inside given steps, so that tests need no timing."""

    def __init__(self, **runtime):
        self.actions, self.futures = {}, {}
        self.decoder = RepeatingDecoder(lambda number: self.actions.pop(number, lambda: None)())
        metadata = ModelMetadata(VOCAB, 300, {"max_length": 12, **PLAIN})
        self.summarizer = Summarizer(
            self.decoder, metadata, create_runtime(kernels="plain", **runtime)
        )

    def submit(self, text, **settings):
        self.futures[text] = self.summarizer.submit(text, **settings)
        return self.futures[text]

    def get_summary(self, text):
        return self.futures[text].result(TIMEOUT).best.text


@pytest.fixture
def harness():
    harness = Harness()
    yield harness
    harness.summarizer.close(cancel_pending=True)


def repeat_word(word, word_count):
    return " ".join([word] * word_count)


def list_workers():
    return [thread for thread in threading.enumerate() if thread.name == "textsum-worker"]


def test_a_request_with_other_limits_joins_the_running_batch_at_the_next_step(harness):
    long_text = repeat_word("w2", 200)
    harness.actions[2] = lambda: harness.submit(long_text, max_length=2)
    harness.submit("w1", max_length=6)
    assert harness.get_summary("w1") == repeat_word("w1", 6)
    assert harness.get_summary(long_text) == "w2 w2"
    assert harness.decoder.batches == ["w1", "w1", "w1 w2", "w1 w2", "w1", "w1"]


def test_a_busy_engine_admits_arrivals_together(harness):
    def submit_text(text, max_length):
        harness.submit(text, batch_size=32, max_length=max_length)

    harness.actions = {
        1: lambda: [submit_text("w2", 6) for _ in range(15)],
        2: lambda: submit_text("w3", 1),
        3: lambda: submit_text("w4", 1),
    }
    submit_text("w1", 12)
    harness.get_summary("w1")
    assert [len(batch.split()) for batch in harness.decoder.batches[:4]] == [1, 16, 16, 18]


def test_cancelling_an_active_request_frees_its_slot(harness):
    def cancel_first():
        harness.submit("w2", batch_size=1, max_length=2)
        counts.append(harness.summarizer.get_request_counts())
        harness.futures["w1"].cancel()

    counts, is_submitted = [], threading.Event()
    harness.actions = {1: is_submitted.wait, 3: cancel_first}
    future = harness.submit("w1", batch_size=1)
    is_submitted.set()
    assert wait([future], TIMEOUT).done == {future} and future.cancelled()
    assert harness.get_summary("w2") == "w2 w2"
    assert harness.decoder.batches == ["w1"] * 3 + ["w2"] * 2
    assert counts == [(1, 1, 1)] and harness.summarizer.get_request_counts() == (0, 0, 1)


def test_a_request_does_not_wait_for_the_backlog_of_a_stream(harness):
    harness.actions[1] = lambda: harness.submit("w2", batch_size=1, max_length=1)
    summaries = harness.summarizer.summarize(["w1 w1 w1"] * 10, batch_size=1, max_length=1)
    assert summaries == ["w1"] * 10 and harness.decoder.batches.index("w2") == 2


def test_a_short_request_does_not_starve_behind_later_long_ones(harness):
    def submit_long():
        harness.submit("w1 w1 w1", batch_size=1, max_length=1)

    harness.actions = dict.fromkeys(range(2, 20), submit_long)
    harness.actions[1] = lambda: (harness.submit("w2", batch_size=1, max_length=1), submit_long())
    harness.summarizer.submit("w3", batch_size=1, max_length=1).result(TIMEOUT)
    assert harness.get_summary("w2") == "w2" and harness.decoder.batches.index("w2") <= 2


def test_incompatible_settings_take_turns(harness):
    harness.actions[1] = lambda: harness.submit("w2", length_penalty=2, max_length=3)
    harness.submit("w1", max_length=50).result(TIMEOUT)
    assert harness.get_summary("w2") == "w2 w2 w2" and "w2" not in harness.decoder.batches[15:]


def test_many_distinct_settings_use_a_bounded_number_of_engines(harness):
    engine_counts = []
    harness.decoder.on_step = lambda _: engine_counts.append(len(harness.decoder.engine_decoders))
    futures = [
        harness.summarizer.submit(f"w{i}", length_penalty=i / 10, max_length=6) for i in range(20)
    ]
    summaries = [future.result(TIMEOUT).best.text for future in futures]
    assert summaries == [repeat_word(f"w{i}", 6) for i in range(20)]
    assert max(engine_counts) <= MAX_ENGINE_COUNT


def test_a_fixed_capacity_is_never_drained_and_runs_only_the_used_slots(harness):
    long_text = repeat_word("w2", 100)
    harness.summarizer.reserve_capacity(source_length=32)
    harness.actions = {
        1: lambda: harness.submit(long_text, max_length=2),
        2: lambda: harness.submit("w3", max_length=1),
    }
    harness.submit("w1").result(TIMEOUT)
    assert harness.get_summary(long_text) == "w2 w2" and harness.get_summary("w3") == "w3"
    assert set(harness.decoder.batches) == {"w1", "w2", "w1 w3"}
    assert [(c.slots, c.source) for c in harness.decoder.capacities] == [(8, 32), (1, 320)]


@pytest.mark.parametrize("is_reserved", [False, True])
def test_a_failure_belongs_to_its_request(harness, is_reserved):
    def fail_for_w2(_):
        if "w2" in harness.decoder.batches[-1].split():
            raise ZeroDivisionError
        if len(harness.futures) < 2:
            for text in ("w2", "w3", "w4 \ud800", ""):
                harness.submit(text)

    harness.decoder.on_step = fail_for_w2
    if is_reserved:
        harness.summarizer.reserve_capacity()
    assert harness.summarizer.submit("w1").result(TIMEOUT).best.text == repeat_word("w1", 12)
    assert harness.get_summary("w3") == repeat_word("w3", 12) and harness.get_summary("") == ""
    assert isinstance(harness.futures["w2"].exception(TIMEOUT), ZeroDivisionError)
    with pytest.raises(UserError, match="surrogate"):
        harness.get_summary("w4 \ud800")
    stream = harness.summarizer.stream(["w1", "w2", "w3"], max_length=1)
    assert next(stream).best.text == "w1"
    with pytest.raises(ZeroDivisionError):
        next(stream)


def test_invalid_settings_are_raised_by_submit(harness):
    harness.submit("w1", max_length=1)
    with pytest.raises(UserError, match=r"max.length"):
        harness.submit("w1", max_length=True)


def test_an_interrupt_ends_only_the_interrupted_call(harness):
    def interrupt():
        raise KeyboardInterrupt

    suspended = harness.summarizer.stream(["w1", "w2", "w3"], batch_size=1, max_length=2)
    assert next(suspended).best.text == "w1 w1"
    harness.actions[3] = interrupt
    with pytest.raises(KeyboardInterrupt):
        harness.summarizer.summarize(["w4"] * 5, batch_size=1)
    assert [result.best.text for result in suspended] == ["w2 w2", "w3 w3"]
    assert not any("w4" in batch for batch in harness.decoder.batches[3:])


def test_a_stream_yields_each_result_without_waiting_for_more_input(harness):
    texts = SimpleQueue()

    def read_texts():
        yield from iter(lambda: texts.get(timeout=TIMEOUT), None)
        raise OSError("disconnected")

    stream = harness.summarizer.stream(read_texts(), max_length=1)
    for text in ("w1", "w2", "w3"):
        texts.put(text)
        assert next(stream).best.text == text
    texts.put("w4")
    texts.put(None)
    assert next(stream).best.text == "w4"
    with pytest.raises(OSError, match="disconnected"):
        next(stream)


def test_a_pipe_is_read_without_waiting_for_more_input(harness):
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor) as lines, os.fdopen(write_descriptor, "w", buffering=1) as pipe:
        timer = threading.Timer(TIMEOUT, pipe.close)  # ends a read that would block forever
        timer.start()
        stream = harness.summarizer.stream(lines, max_length=1)
        for text in ("w1", "w2"):
            pipe.write(f"{text}\n")
            assert next(stream).best.text == text
        timer.cancel()
        pipe.close()
        assert list(stream) == []


def test_a_generator_may_be_bound_to_the_calling_thread(harness):
    with closing(sqlite3.connect(":memory:")) as database:
        texts = (text for (text,) in database.execute("VALUES ('w1'), ('w2')"))
        results = harness.summarizer.stream(texts, reader_thread=False, max_length=1)
        assert [result.best.text for result in results] == ["w1", "w2"]
        texts = (text for (text,) in database.execute("VALUES ('w3')"))
        assert harness.summarizer.summarize(texts, max_length=1) == ["w3"]


@pytest.mark.parametrize("reader_thread", [False, True])
def test_read_ahead_is_bounded(harness, reader_thread):
    read_counter, threads = count(), set()
    texts = (threads.add(threading.current_thread()) or "w1" for _ in read_counter)
    stream = harness.summarizer.stream(
        texts, reader_thread=reader_thread, batch_size=2, max_length=1
    )
    assert len(list(islice(stream, 100))) == 100
    assert next(read_counter) <= 100 + 3 * 2 * CPU_WINDOW_FACTOR
    assert (threading.current_thread() not in threads) == reader_thread
    stream.close()
    assert harness.summarizer.get_request_counts() == (0, 0, 0)


def test_cancelling_an_awaiting_task_cancels_the_request(harness):
    async def run_clients():
        is_cancelled = threading.Event()
        harness.actions[1] = is_cancelled.wait
        task = asyncio.create_task(harness.summarizer.submit_async("w1", max_length=1000))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        is_cancelled.set()
        return await harness.summarizer.submit_async("w2", max_length=2)

    assert asyncio.run(run_clients()).best.text == "w2 w2"
    harness.summarizer.close()
    assert len(harness.decoder.batches) <= 3


def test_a_done_callback_that_would_deadlock_gets_an_error(harness):
    errors, is_registered = SimpleQueue(), threading.Event()

    def summarize_again(_):
        with pytest.raises(RuntimeError) as error:
            harness.summarizer.summarize(["w2"])
        errors.put(str(error.value))

    harness.actions[1] = is_registered.wait
    harness.submit("w1").add_done_callback(summarize_again)
    is_registered.set()
    assert "done callback" in errors.get(timeout=TIMEOUT)


@pytest.mark.parametrize("name", ["model", "lead"])
def test_close_finishes_the_accepted_requests_and_stops_the_worker(harness, name):
    previous_workers = set(list_workers())
    with harness.summarizer if name == "model" else Summarizer.load(name) as summarizer:
        futures = [summarizer.submit(f"w{i}") for i in range(20)]
    assert [f.result(0).best.text.split()[0] for f in futures] == [f"w{i}" for i in range(20)]
    assert set(list_workers()) <= previous_workers
    with pytest.raises(RuntimeError, match="closed"):
        summarizer.submit("w1")


def test_an_exception_in_the_block_cancels_the_requests(harness):
    with pytest.raises(KeyError), harness.summarizer as summarizer:
        future = summarizer.submit("w1", max_length=1000)
        raise KeyError
    with pytest.raises(CancelledError):
        future.result(0)


def test_an_idle_worker_exits_and_a_future_does_not_keep_the_model(monkeypatch):
    monkeypatch.setattr(executor, "WORKER_IDLE_SECONDS", 0.01)
    previous_workers, harness = set(list_workers()), Harness()
    decoder, future = weakref.ref(harness.decoder), harness.submit("w1", max_length=1)
    del harness
    assert future.result(TIMEOUT).best.text == "w1"
    for worker in set(list_workers()) - previous_workers:
        worker.join(TIMEOUT)
    gc.collect()
    assert decoder() is None


def test_the_thread_count_holds_in_the_worker():
    thread_counts, expected = [], torch.get_num_threads() + 1
    harness = Harness(threads=expected)
    harness.actions[1] = lambda: thread_counts.append(torch.get_num_threads())
    with harness.summarizer:
        harness.submit("w1", max_length=1)
    assert thread_counts == [expected] and torch.get_num_threads() == expected - 1


@pytest.mark.parametrize("arch", ["lstm-attn", "transformer"])
@pytest.mark.parametrize("is_reserved", [False, True])
def test_every_answer_under_load_equals_that_of_a_plain_call(arch, is_reserved):
    summarizer, texts = create_summarizer(create_random_model(arch)), generate_texts(16)
    variants = [
        {"beam": 2},
        {"beam": 2, "max_length": 5},
        {"beam": 2, "max_length": 16},
        {"beam": 1},
    ]
    expected = [summarizer.summarize(texts, **settings) for settings in variants]
    assert len(set(expected[0])) > 4
    if is_reserved:
        summarizer.reserve_capacity(beam=2, batch_size=None, source_length=32)

    def run_client(seed):
        rng = random.Random(seed)
        for _ in range(6):
            variant, index = rng.randrange(len(variants)), rng.randrange(len(texts))
            cancelled = summarizer.submit(rng.choice(texts), **variants[variant])
            if seed % 2:
                summary = (
                    summarizer.submit(texts[index], **variants[variant]).result(TIMEOUT).best.text
                )
            else:
                [summary] = summarizer.summarize([texts[index]], **variants[variant])
            cancelled.cancel()
            assert summary == expected[variant][index]

    with summarizer, ThreadPoolExecutor(8) as clients:
        list(clients.map(run_client, range(8)))


@pytest.mark.parametrize("template", ["{}", '{{"source": "{}", "tags": ["news"]}}'])
def test_a_line_from_a_pipe_is_read_without_waiting_for_the_next(template, monkeypatch):
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor) as stdin, ThreadPoolExecutor(1) as reader:
        monkeypatch.setattr(sys, "stdin", stdin)
        records = read_file(STDIN, ReadSettings(), ("source",))
        with os.fdopen(write_descriptor, "w") as pipe:
            for text in ("Floods hit the town.", "Nobody was hurt."):
                print(template.format(text), file=pipe, flush=True)
                assert reader.submit(next, records).result(TIMEOUT).source == text
        assert list(records) == []


def test_an_extractive_method_can_be_sent_to_another_process():
    summarize = pickle.loads(pickle.dumps(Summarizer.load("lead").summarize))
    assert summarize(["It rained. It stopped."], sentences=1) == ["It rained."]

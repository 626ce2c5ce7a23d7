"""A decoder with scripted probabilities, for search tests with known results."""

import math
from functools import cache

import numpy as np
import torch
from helpers import create_runtime

from textsum_cli.data.vocab import EOS
from textsum_cli.models.base import Decoder
from textsum_cli.registry import SEARCHERS
from textsum_cli.search.engine import Engine
from textsum_cli.search.scheduler import Request
from textsum_cli.settings import DecodeSettings, config
from textsum_cli.slots import StepScores

A, B, C = 4, 5, 6
VOCAB_SIZE = 7


class ScriptedDecoder(Decoder):
    """`script(document, history)` returns log-probabilities. `document` is the first source id."""

    def __init__(self, script, device="cpu"):
        self.script, self.device = script, device
        self.slot_counts = []  # one entry for each step

    def slot_bytes(self, capacity):
        return capacity.source

    def allocate(self, capacity):
        shape = capacity.slots, capacity.beam, capacity.summary + 1
        self.fixed = {"document": torch.zeros(capacity.slots, dtype=torch.long, device=self.device)}
        self.running = {"history": torch.zeros(shape, dtype=torch.long, device=self.device)}

    def encode(self, sources):
        return {"document": sources.ids[:, 0]}

    def step(self, tokens, positions, max_source_length):
        history = self.running["history"]
        history[torch.arange(len(tokens)), :, positions] = tokens
        self.slot_counts.append(len(tokens))
        slots = zip(
            self.fixed["document"].tolist(), history.tolist(), positions.tolist(), strict=True
        )
        scores = [
            [self.script(document, tuple(beam[1 : position + 1])) for beam in beams]
            for document, beams, position in slots
        ]
        logits = torch.tensor(np.array(scores), dtype=torch.float32, device=self.device)
        return StepScores(logits, torch.zeros_like(logits[..., 0]))


def create_engine(decoder, slots=3, options=None, end_ids=(EOS,), kernels="tuned", **overrides):
    settings = DecodeSettings(**overrides)
    runtime = create_runtime(device=decoder.device, kernels=kernels)
    searcher_class = SEARCHERS[settings.search]
    options = config.build_settings(searcher_class.Options, options or {})
    searcher = searcher_class(settings, options, runtime.kernels)
    searcher.end_ids = end_ids
    return Engine(decoder, searcher, runtime, slots)


def create_request(document=0, min_length=0, max_length=8, source_length=1):
    return Request(np.full(source_length, document), 0, min_length, max_length)


def decode_requests(engine, requests):
    """Return the hypotheses of each of `requests`, or raise the first error."""
    outputs = dict.fromkeys(engine.add_request(request) for request in requests)
    unfinished_count = len(outputs)
    while unfinished_count:
        for request_id, hypotheses, error in engine.run_iteration():
            if error:
                raise error
            outputs[request_id], unfinished_count = hypotheses, unfinished_count - 1
    return list(outputs.values())


def run_search(script, min_length=0, max_length=8, device="cpu", document=0, **overrides):
    """Return the hypotheses of a single request."""
    engine = create_engine(ScriptedDecoder(script, device), **overrides)
    return decode_requests(engine, [create_request(document, min_length, max_length)])[0]


def create_log_probs(probabilities):
    return [
        math.log(probabilities[token]) if token in probabilities else -math.inf
        for token in range(VOCAB_SIZE)
    ]


def create_script(distributions):
    """`distributions` maps a history to token probabilities. Any other history ends with EOS."""
    return lambda _, history: create_log_probs(distributions.get(history, {EOS: 1.0}))


@cache
def compute_random_log_probs(document, history):
    """A script with a fixed pseudorandom distribution for each document and history."""
    logits = np.random.default_rng([document, len(history), *history]).normal(size=VOCAB_SIZE) * 1.5
    return logits - np.log(np.exp(logits).sum())


# Greedy search returns [A, C] (probability 0.33), but [B] is more probable (0.36).
GREEDY_SUBOPTIMAL_SCRIPT = create_script(
    {(): {A: 0.6, B: 0.4}, (A,): {C: 0.55, EOS: 0.45}, (B,): {EOS: 0.9, C: 0.1}}
)

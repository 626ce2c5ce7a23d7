"""Endless, seeded streams of source-summary pairs, for scale.py."""

import random
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
from common import DATA_DIRECTORY, read_jsonl

type Pair = tuple[str, str]

CHINESE_SOURCE_LENGTH, CHINESE_SUMMARY_LENGTH = 200, 18  # the means of csl_3k, in characters
_CHAIN_COUNT = 10_000


def generate_words(rng: random.Random) -> list[str]:
    return ["".join(rng.choices("aeioubdfgklmnprst", k=rng.randint(2, 9))) for _ in range(30_000)]


def generate_english_pairs() -> Iterator[Pair]:
    """Yield random words with Zipf-distributed frequencies, in texts of Gigaword's mean length."""
    words = generate_words(rng := random.Random(0))
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    phrases = [" ".join(rng.choices(words, cum_weights=weights, k=8)) for _ in range(50_000)]
    while True:
        parts = rng.choices(phrases, k=4)
        yield " ".join(parts), parts[1]


def generate_chinese_pairs() -> Iterator[Pair]:
    """Sample from the character trigram model of the CSL abstracts, so that no text repeats."""
    paths = DATA_DIRECTORY / "csl_3k/train.jsonl.gz", DATA_DIRECTORY / "csl/valid.jsonl.gz"
    corpus = "".join(row["source"] for path in paths for row in read_jsonl(path))
    characters, rng = np.frombuffer(corpus.encode("utf-32-le"), "<u4"), np.random.default_rng(0)
    bigrams = np.roll(characters, 1).astype(np.int64) << 32 | characters
    order = np.argsort(bigrams)
    starts, ends = (np.searchsorted(bigrams[order], bigrams, side) for side in ("left", "right"))
    length = CHINESE_SOURCE_LENGTH + CHINESE_SUMMARY_LENGTH
    while True:
        offsets = rng.integers(len(characters), size=_CHAIN_COUNT)
        texts = np.empty((_CHAIN_COUNT, length), "<u4")
        for column in texts.T:
            # Continue after a random occurrence of the last two characters.
            offsets = (order[rng.integers(starts[offsets], ends[offsets])] + 1) % len(characters)
            column[:] = characters[offsets]
        for text in texts.view(f"<U{length}").ravel().tolist():
            yield text[:CHINESE_SOURCE_LENGTH], text[CHINESE_SOURCE_LENGTH:]

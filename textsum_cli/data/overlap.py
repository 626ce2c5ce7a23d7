"""Counting duplicate and near-duplicate sources within and across splits."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from textsum_cli.data.normalization import normalize_texts
lazy from textsum_cli.data.minhash_kernel import update_minima

# A signature has one byte of each of 32 MinHash values of a source's 8-byte shingles. Two sources
# are near-duplicates if 25 bytes are equal, which estimates a Jaccard similarity of 0.78. Then at
# least one of the eight 4-byte bands is equal, so only sources with an equal band are compared.
SIGNATURE_SIZE, MIN_EQUAL_BYTES, SHINGLE_SIZE = 32, 25, 8
MAX_BAND_CANDIDATES = 64  # bounds the time if many sources share boilerplate text
_MULTIPLIERS = np.frombuffer(hashlib.shake_128().digest(4 * SIGNATURE_SIZE), "<u4") | 1
_SHINGLE_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_ASCII_SEPARATORS = bytes(code for code in range(128) if not chr(code).isalnum())


def hash_source(source: str) -> bytes:
    """Return an 8-byte hash of `source` that ignores case and whitespace. Runs store it."""
    return hashlib.blake2b("".join(source.casefold().split()).encode(), digest_size=8).digest()


def _compute_minima(content: bytes, ends: np.ndarray) -> np.ndarray:
    """Return the MinHash values [text, multiplier] of the texts that end at `ends` in `content`."""
    shingles = np.ndarray(len(content), "<u8", content + bytes(SHINGLE_SIZE), strides=1)
    hashes = ((shingles ^ (shingles >> 29)) * _SHINGLE_MULTIPLIER >> 32).astype(np.uint32)
    # A shingle that extends into the next text is replaced by the last complete one.
    hashes[ends[:, None] - np.arange(1, SHINGLE_SIZE)] = hashes[ends - SHINGLE_SIZE, None]
    starts = np.append(0, ends[:-1])
    return np.stack([np.minimum.reduceat(hashes * x, starts) for x in _MULTIPLIERS], axis=1)


def _compute_signatures(sources: Sequence[str], uses_kernel: bool) -> bytes:
    """Return the concatenated signatures of `sources`, ignoring case and ASCII punctuation."""
    if not sources:
        return b""
    texts = [
        text.encode().translate(None, _ASCII_SEPARATORS).ljust(SHINGLE_SIZE)
        for text in normalize_texts(sources)
    ]
    content, ends = b"".join(texts), np.cumsum(list(map(len, texts)))
    if uses_kernel:
        minima = np.full((len(texts), SIGNATURE_SIZE), 2**32 - 1, np.uint32)
        content_bytes = np.frombuffer(content, np.uint8)
        update_minima(content_bytes, ends, _SHINGLE_MULTIPLIER, _MULTIPLIERS, minima)
    else:
        minima = _compute_minima(content, ends)
    return (minima % 251).astype(np.uint8).tobytes()


@dataclass
class SourceDigests:
    """The concatenated hashes and signatures of a split's sources."""

    hashes: bytearray = field(default_factory=bytearray)
    signatures: bytearray = field(default_factory=bytearray)

    @classmethod
    def from_sources(cls, sources: Sequence[str], uses_kernel: bool = False) -> Self:
        signatures = _compute_signatures(sources, uses_kernel)
        return cls(bytearray().join(map(hash_source, sources)), bytearray(signatures))

    def append_digests(self, other: SourceDigests) -> None:
        self.hashes += other.hashes
        self.signatures += other.signatures

    def find_duplicates(self, other: SourceDigests) -> np.ndarray:
        """Return a mask of the sources that also occur in `other`."""
        hashes, other_hashes = (np.frombuffer(x.hashes, np.uint64) for x in (self, other))
        other_hashes = np.sort(other_hashes)
        return np.searchsorted(other_hashes, hashes) < np.searchsorted(
            other_hashes, hashes, side="right"
        )

    def find_near_duplicates(self, other: SourceDigests) -> np.ndarray:
        """Return a mask of the sources that are similar or equal to a source in `other`."""
        signatures, other_signatures = (
            np.frombuffer(x.signatures, np.uint8).reshape(-1, SIGNATURE_SIZE) for x in (self, other)
        )
        is_similar = np.zeros(len(signatures), bool)
        for band, other_band in zip(
            signatures.view(np.uint32).T, other_signatures.view(np.uint32).T, strict=True
        ):
            order = np.argsort(other_band)
            sorted_band = other_band[order]
            starts = np.searchsorted(sorted_band, band)
            candidate_counts = np.searchsorted(sorted_band, band, side="right") - starts
            for offset in range(min(int(candidate_counts.max(initial=0)), MAX_BAND_CANDIDATES)):
                rows = np.flatnonzero((candidate_counts > offset) & ~is_similar)
                is_equal = signatures[rows] == other_signatures[order[starts[rows] + offset]]
                is_similar[rows] = is_equal.sum(axis=1) >= MIN_EQUAL_BYTES
        return is_similar


class OverlapCounts(NamedTuple):
    """The fields of `SplitReport` that count a split's repeated sources."""

    duplicate_count: int
    train_overlap_count: int
    train_near_duplicate_count: int
    valid_overlap_count: int


def count_overlap(split: str, digests: Mapping[str, SourceDigests]) -> OverlapCounts:
    """Compare the sources of `split` with each other and with those of the preceding splits."""
    sources, empty = digests[split], SourceDigests()
    train = empty if split == "train" else digests.get("train", empty)
    valid = digests.get("valid", empty) if split == "test" else empty
    hashes = np.sort(np.frombuffer(sources.hashes, np.uint64))
    is_in_train = sources.find_duplicates(train)
    return OverlapCounts(
        int((hashes[1:] == hashes[:-1]).sum()),
        int(is_in_train.sum()),
        int((sources.find_near_duplicates(train) & ~is_in_train).sum()),
        int((sources.find_duplicates(valid) | sources.find_near_duplicates(valid)).sum()),
    )

"""A raw corpus as a stream of records, with missing splits held out from train."""

import hashlib
import logging
import re
import unicodedata
from array import array
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

lazy import numpy as np

from textsum_cli.data.readers import ALL_COLUMNS
from textsum_cli.data.readers.fields import Record
from textsum_cli.data.readers.file_groups import FileGroup, read_file_groups
from textsum_cli.data.readers.records import SAMPLE_SIZE
from textsum_cli.data.readers.split_discovery import SPLITS, find_file_groups, format_file_names
from textsum_cli.data.readers.split_field import SPLIT_KEY_HINT, filter_by_split, get_record_split
from textsum_cli.data.readers.split_names import parse_split_name
from textsum_cli.errors import UserError
from textsum_cli.settings import ReadSettings

log = logging.getLogger(__name__)

SOURCE_AND_SUMMARY = ("source", "summary")
HELD_OUT_FRACTION = 0.05
MAX_HELD_OUT_RECORDS = 2000
HASH_PREFIX_LENGTHS = (100, 500, 4000)  # in alphanumeric characters, tried in this order
_NON_ALPHANUMERIC = re.compile(r"[\W_]+")


def hash_source_prefix(source: str, prefix_length: int) -> int:
    """Hash the first `prefix_length` alphanumeric characters of `source`, normalized.

    Near-duplicates that differ only in case, whitespace, punctuation or suffix get the same hash.
    """
    text = unicodedata.normalize("NFKC", source[: 6 * prefix_length]).casefold()
    prefix = _NON_ALPHANUMERIC.sub("", text)[:prefix_length]
    return int.from_bytes(hashlib.blake2b(prefix.encode(), digest_size=8).digest())


def is_blank(record: Record) -> bool:
    return not record.source.strip() or not record.summary.strip()


class Corpus:
    """An iterable of (split, record) that holds out valid and test if they have no records.

    `file_groups` is the result of `find_file_groups`, if the caller has it already.
    """

    def __init__(
        self,
        raw_path: Path,
        settings: ReadSettings,
        file_groups: dict[str | None, list[FileGroup]] | None = None,
        keeps_columns: bool = False,
    ) -> None:
        file_groups = file_groups or find_file_groups(raw_path, settings)
        if not file_groups:
            raise UserError(
                f"{raw_path} contains no data files. Expected files such as train.jsonl or "
                "train.csv, aligned files such as train.source and train.target, or .story files."
            )
        if not raw_path.is_dir() and not raw_path.is_file():
            raise UserError(f"{raw_path} is read more than once, so it must be a file, not a pipe.")
        self.raw_path = raw_path
        self.file_groups = {split or "train": groups for split, groups in file_groups.items()}
        self._settings = settings
        self._fields = (*SOURCE_AND_SUMMARY, ALL_COLUMNS) if keeps_columns else SOURCE_AND_SUMMARY
        for name, groups in file_groups.items():
            log.info(
                "%s: %s",
                name or ("train" if len(file_groups) > 1 else "data"),
                format_file_names(groups),
            )
            # Fail early on an incorrect field name or encoding.
            next(read_file_groups(groups, settings, SOURCE_AND_SUMMARY), None)
        self._field_splits = self._find_field_splits(is_named_train="train" in file_groups)
        if self._field_splits:
            log.info("Splits from the split field: %s.", ", ".join(self._field_splits))
            train_groups = self.file_groups.pop("train")
            self.file_groups = dict.fromkeys(self._field_splits, train_groups) | self.file_groups
        self.held_out_splits = [
            split
            for split in SPLITS[1:]
            if split not in self.file_groups and "train" in self.file_groups
        ]
        self._split_by_hash = self._assign_held_out_splits() if self.held_out_splits else {}

    def __iter__(self) -> Iterator[tuple[str, Record]]:
        yield from self._partition_train_split()
        for split in SPLITS[1:]:
            yield from ((split, record) for record in self._read_split(split))

    def iterate_training_records(self) -> Iterator[Record]:
        """Yield the records of train that are neither held out nor blank."""
        return (
            record
            for split, record in self._partition_train_split()
            if split == "train" and not is_blank(record)
        )

    def _read_files(self, split: str) -> Iterator[Record]:
        return read_file_groups(self.file_groups.get(split, []), self._settings, self._fields)

    def _read_split(self, split: str) -> Iterator[Record]:
        if split in self._field_splits:
            return filter_by_split(self.raw_path, self._read_files(split), split)
        return self._read_files(split)

    def _find_field_splits(self, is_named_train: bool) -> list[str]:
        """Return the splits that the train files' split field names, or [] if it does not apply.

        The records of valid and test files belong to that split, whatever their field contains.
        """
        values = {record.split for record in islice(self._read_files("train"), SAMPLE_SIZE)}
        if not any(map(parse_split_name, values) if is_named_train else values):
            return []
        splits = {get_record_split(self.raw_path, record) for record in self._read_files("train")}
        if conflicts := (splits - {"train"}) & self.file_groups.keys():
            raise UserError(
                f"{self.raw_path} has a {min(conflicts)} file, but the split field of its training "
                f"data also assigns records to {min(conflicts)}. Move those. {SPLIT_KEY_HINT}"
            )
        return [split for split in SPLITS if split in splits]

    def _partition_train_split(self) -> Iterator[tuple[str, Record]]:
        for record in self._read_split("train"):
            if record.split and parse_split_name(record.split) in SPLITS[1:]:
                raise UserError(
                    f"{self.raw_path}, record {record.id}: the split is '{record.split}', but the "
                    f"first records have no split. Add it to every record. {SPLIT_KEY_HINT}"
                )
            if self._split_by_hash and not is_blank(record):
                prefix_hash = hash_source_prefix(record.source, self._prefix_length)
                yield self._split_by_hash.get(prefix_hash, "train"), record
            else:
                yield "train", record

    def _assign_held_out_splits(self) -> dict[int, str]:
        """Map the lowest prefix hashes to valid and the highest to test.

        Records with the same hash are near-duplicates, so they always go to the same split.
        """
        # A prefix common to many sources, such as a prompt, makes unrelated records collide.
        # Use a longer prefix until at most a quarter of the records are in oversized buckets.
        for prefix_length in HASH_PREFIX_LENGTHS:
            self._prefix_length = prefix_length
            sources = (
                record.source for record in self._read_split("train") if not is_blank(record)
            )
            hashes = array("Q", (hash_source_prefix(source, prefix_length) for source in sources))
            unique_hashes, counts = np.unique(np.asarray(hashes), return_counts=True)
            max_bucket_size = max(3, len(hashes) * HELD_OUT_FRACTION / 2)
            if counts[counts > max_bucket_size].sum() <= len(hashes) / 4:
                break
        split_by_hash: dict[int, str] = {}
        for split in self.held_out_splits:
            remaining_count = min(MAX_HELD_OUT_RECORDS, int(len(hashes) * HELD_OUT_FRACTION + 0.5))
            step = 1 if split == "valid" else -1
            for prefix_hash, count in zip(unique_hashes[::step], counts[::step], strict=True):
                if remaining_count == 0:
                    break
                if count <= remaining_count and int(prefix_hash) not in split_by_hash:
                    split_by_hash[int(prefix_hash)] = split
                    remaining_count -= count
        return split_by_hash

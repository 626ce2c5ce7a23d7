"""Discovery of the files that belong to each split of a raw data directory."""

import logging
import re
from collections import Counter, defaultdict
from pathlib import Path

from textsum_cli.data.readers import AmbiguousInputError
from textsum_cli.data.readers.documents.detection import DOCUMENT_SUFFIXES
from textsum_cli.data.readers.file_groups import (
    FileGroup,
    create_file_group,
    index_by_name_tokens,
    is_document,
    list_visible_paths,
)
from textsum_cli.data.readers.plain_text import UNSUPPORTED_SUFFIXES
from textsum_cli.data.readers.records import RECORD_SUFFIXES, is_structured_file
from textsum_cli.data.readers.split_names import find_split_names
from textsum_cli.data.readers.text_io import get_format_suffix
from textsum_cli.errors import UserError, create_unknown_name_error, log_once
from textsum_cli.settings import ReadSettings

log = logging.getLogger(__name__)

SPLITS = ("train", "valid", "test")
SPLIT_ALIASES = {split: split for split in SPLITS} | dict.fromkeys(
    ("val", "dev", "validation"), "valid"
)
_MAX_PROBED_DOCUMENTS = 100
# Files that describe a data set. The JSON and cache files are those of Hugging Face's datasets.
_METADATA_NAME = re.compile(
    r"(readme|licen[cs]e|citation|changelog|notice|vocab)(\.(md|txt|rst|cff|yaml))?"
    r"|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow"
    r"|_success|_(common_)?metadata|__pycache__|__macosx",
    re.IGNORECASE,
)
_COUNTED_SHARD = re.compile(r"(.*?)(\d+)([-_]of[-_](\d+))")
_PADDED_SHARD = re.compile(r"(.*(?:part|shard|chunk|train|val|dev|test)\D*)(0\d{2,})()()(?!\d)")

type GroupsBySplit = dict[str | None, list[FileGroup]]


def resolve_split_name(name: str | None) -> str:
    """Return the canonical name of the split `name`, which defaults to test."""
    if (name := name or "test").lower() not in SPLIT_ALIASES:
        raise create_unknown_name_error("split", name, SPLITS)
    return SPLIT_ALIASES[name.lower()]


def format_file_names(groups: list[FileGroup]) -> str:
    names = [path.name for group in groups for path in group.paths]
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _check_shards_complete(directory: Path, groups: list[FileGroup]) -> None:
    """Raise UserError if a sequence such as train-00000-of-00003 or part-00000 has a gap."""
    indices_by_pattern = defaultdict(list)
    for group in groups:
        if match := _COUNTED_SHARD.match(group.path.name) or _PADDED_SHARD.match(group.path.name):
            indices_by_pattern[match[1], match[3], int(match[4] or 0)].append(match[2])
    for (prefix, suffix, shard_count), digits in indices_by_pattern.items():
        indices = set(map(int, digits))
        first_index = 0 if 0 in indices or shard_count > max(indices) else 1
        end_index = first_index + shard_count if shard_count else max(indices)
        for index in range(first_index, end_index):
            if index not in indices:
                raise UserError(
                    f"{directory} lacks the shard {prefix}{index:0{len(digits[0])}}{suffix}. "
                    "Add it, or name a single shard to read only that one."
                )
    prefix_counts = Counter(prefix for prefix, _, shard_count in indices_by_pattern if shard_count)
    if prefixes := [prefix for prefix, count in prefix_counts.items() if count > 1]:
        raise UserError(
            f"{directory} has several sets of shards named {prefixes[0]}*, with different shard "
            "counts. Remove the outdated set."
        )


def _check_no_copies(directory: Path, split: str | None, paths: list[Path]) -> None:
    """Raise UserError if `paths`, the entries of one split, may be copies of each other."""
    # Shard names differ only in digits or a hash. Other differences indicate a backup or a copy.
    patterns = {re.sub(r"-[0-9a-f]{16}|\d+|\.gz$", "", path.name.lower()) for path in paths}
    if split and len(patterns) > 1:
        raise UserError(
            f"Several files in {directory} match the {split} split: "
            f"{format_file_names([FileGroup(path) for path in paths])}. "
            f"Keep one, or name them as shards: {split}-1, {split}-2 and so on."
        )
    path_by_stem: dict[str, Path] = {}
    for path in paths:
        stem = path.name.lower().removesuffix(".gz")
        if (suffix := get_format_suffix(path)) in RECORD_SUFFIXES:
            stem = stem.removesuffix(suffix)
        if (other_path := path_by_stem.setdefault(stem, path)) != path:
            raise UserError(
                f"Both {other_path} and {path.name} exist, and may contain the same records. "
                "Remove one of them, or rename it to read both."
            )


def _contains_pairs(path: Path, settings: ReadSettings) -> bool:
    """Return whether the first record of the file `path` has a source and a summary."""
    try:
        return any(create_file_group(path).read_records(settings, ("source", "summary")))
    except UserError as error:
        return isinstance(error, AmbiguousInputError)


def _is_any_document(path: Path) -> bool:
    return is_document(path) or get_format_suffix(path) in UNSUPPORTED_SUFFIXES


def _check_unread_paths(
    directory: Path, paths: list[Path], groups_by_split: GroupsBySplit, settings: ReadSettings
) -> None:
    """Raise UserError if one of `paths`, which belong to no split, may contain data."""
    # Beside named splits or aligned files, other text is usually a system's output or a copy.
    is_layout_explicit = None not in groups_by_split or any(
        group.reference_paths for group in groups_by_split[None]
    )
    for path in paths:
        if is_layout_explicit:
            is_data = path.is_file() and _contains_pairs(path, settings)
        elif path.is_dir():
            is_data = bool(list_visible_paths(path))
        else:
            is_data = _is_any_document(path)
        if is_data:
            groups = [group for groups in groups_by_split.values() for group in groups]
            raise AmbiguousInputError(
                f"{directory} contains {format_file_names(groups)}, but also {path.name}, which "
                "would not be read. Name the file or subdirectory to read, or move the others out."
            )
    if paths:
        names = ", ".join(path.name for path in paths[:20])
        log_once(log, f"Not read from {directory}: {names}.")


def _list_data_paths(directory: Path) -> list[Path]:
    return [
        path for path in list_visible_paths(directory) if not _METADATA_NAME.fullmatch(path.name)
    ]


def _find_in_subdirectory(
    directory: Path, paths: list[Path], settings: ReadSettings
) -> GroupsBySplit:
    """Return the file groups of the only subdirectory, such as data/ in a Hugging Face data set."""
    if any(map(_is_any_document, paths)):
        return {}
    subdirectories = [path for path in paths if path.is_dir()]
    if len(subdirectories) > 1:
        raise AmbiguousInputError(
            f"{directory} has no data files, but several subdirectories: "
            f"{format_file_names([FileGroup(path) for path in subdirectories])}. Name one of them."
        )
    if not subdirectories or directory.resolve().is_relative_to(subdirectories[0].resolve()):
        return {}
    return find_file_groups(subdirectories[0], settings)


def find_file_groups(raw_path: Path, settings: ReadSettings) -> GroupsBySplit:
    """Return the file groups of each split. Those with no split in their name have the key None.

    The result is empty if `raw_path` contains no records, as in a directory of documents.
    """
    if not raw_path.exists():
        raise UserError(f"{raw_path} does not exist.")
    if not raw_path.is_dir():
        return {None: [create_file_group(raw_path)]}
    paths = _list_data_paths(raw_path)
    if any(get_format_suffix(path) == ".story" for path in paths):
        return {None: [FileGroup(raw_path)]}
    groups_by_split: GroupsBySplit = {}
    entries_by_split: GroupsBySplit = defaultdict(list)
    siblings = index_by_name_tokens(paths)
    # In a large directory of documents, probing every file's format costs more than reading it.
    can_stop_probing = all(
        get_format_suffix(path) in DOCUMENT_SUFFIXES and not find_split_names(path.name)
        for path in paths[_MAX_PROBED_DOCUMENTS:]
    )
    for index, path in enumerate(paths):
        if index == _MAX_PROBED_DOCUMENTS and can_stop_probing and not groups_by_split:
            break
        entry, splits = create_file_group(path, siblings), find_split_names(path.name)
        if entry.reference_paths or (path.is_file() and is_structured_file(path, settings)):
            groups = [entry]
        elif path.is_dir() and splits:
            groups = [group for x in find_file_groups(path, settings).values() for group in x]
        else:
            continue
        if groups and len(splits) > 1:
            raise UserError(f"The name of {path} matches more than one split. Rename it.")
        if groups:
            groups_by_split.setdefault(split := min(splits, default=None), []).extend(groups)
            entries_by_split[split].append(entry)
    if not groups_by_split:
        return _find_in_subdirectory(raw_path, paths, settings)
    for path in paths:
        # Without this check, a held-out split would silently replace an unreadable one.
        if missing_splits := find_split_names(path.name) - groups_by_split.keys():
            raise UserError(
                f"{path} looks like the {min(missing_splits)} split, but contains no records with "
                "fields, and is not one of two aligned files (such as .source and .target). "
                "Convert it, specify its --encoding, or move it out of the directory."
            )
    if "train" in groups_by_split:
        groups_by_split.pop(None, None)
    read_paths = set()
    for split in groups_by_split:
        _check_no_copies(raw_path, split, [entry.path for entry in entries_by_split[split]])
        _check_shards_complete(raw_path, entries_by_split[split])
        read_paths |= {path for entry in entries_by_split[split] for path in entry.paths}
    # An empty file has no data to lose, and may be the redirected output of this command.
    unread_paths = [
        path for path in paths if path not in read_paths and (path.is_dir() or path.stat().st_size)
    ]
    _check_unread_paths(raw_path, unread_paths, groups_by_split, settings)
    return groups_by_split

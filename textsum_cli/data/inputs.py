"""Opening the input of `decode`, `evaluate` and `inspect` as a stream of records."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from textsum_cli.data.readers.documents.reader import read_document, read_documents
from textsum_cli.data.readers.fields import Record
from textsum_cli.data.readers.file_groups import (
    FileGroup,
    create_file_group,
    is_document,
    list_documents,
    list_visible_paths,
    read_file_groups,
)
from textsum_cli.data.readers.records import SAMPLE_SIZE, is_single_document, read_file
from textsum_cli.data.readers.split_discovery import (
    SPLIT_ALIASES,
    find_file_groups,
    resolve_split_name,
)
from textsum_cli.data.readers.split_field import filter_by_split
from textsum_cli.data.readers.split_names import parse_split_name
from textsum_cli.data.readers.text_io import get_display_name, require_input
from textsum_cli.data.shards import Manifest, PreprocessedDataset
from textsum_cli.errors import UserError
from textsum_cli.settings import ReadSettings


def open_records(
    path: Path,
    settings: ReadSettings,
    required_fields: tuple[str, ...],
    split: str | None = None,
    whole_file: bool = False,
    require_split: bool = False,
) -> Iterable[Record]:
    """Return the records of a file, a raw directory or a preprocessed directory.

    `required_fields` contains "source", "summary" or both. With `whole_file`, each file is one
    document. `split` selects by file name or by the records' split field; in a directory with
    named splits, it defaults to test. A file without a split field is read whole, or is an error
    with `require_split`.
    """
    require_input(path)
    if not path.is_dir():
        records: Iterable[Record]
        if whole_file:
            records = [read_document(path, settings)]
        elif required_fields == ("summary",):
            records = read_file(path, settings, required_fields)
        else:
            records = create_file_group(path).read_records(settings, required_fields)
        return _select_split(path, records, split, require_split) if split else records
    if Manifest.exists_in(path):
        return PreprocessedDataset(path).get_split(resolve_split_name(split))
    groups_by_split = {} if whole_file else find_file_groups(path, settings)
    if not groups_by_split and split:
        raise UserError(f"{path} has no {split} split. For a text file, name the file itself.")
    if not groups_by_split:
        return _read_document_directory(path, settings, required_fields)
    if split is None and list(groups_by_split) == [None]:
        return read_file_groups(groups_by_split[None], settings, required_fields)
    split = resolve_split_name(split)
    if split != "train" and split in groups_by_split:
        return read_file_groups(groups_by_split[split], settings, required_fields)
    groups = groups_by_split.get("train") or groups_by_split.get(None, [])
    records = read_file_groups(groups, settings, required_fields)
    return _select_split(path, records, split, is_required=split not in groups_by_split)


def _select_split(
    path: Path, records: Iterable[Record], split: str, is_required: bool
) -> Iterator[Record]:
    """Return the `records` whose split field names `split`, or all if they have no such field."""
    records, split = iter(records), resolve_split_name(split)
    head = list(islice(records, SAMPLE_SIZE))
    if any(parse_split_name(record.split) for record in head):
        # An unreadable row may belong to `split`, so the caller must count it as skipped.
        records = filter_by_split(path, chain(head, records), split, fallback_split=split)
        head = list(islice(records, 1))
        is_missing = not head
    else:
        is_missing = is_required
    if is_missing:
        raise UserError(
            f"{get_display_name(path)} has no {split} file, and no record whose split field is "
            f"{split}. Specify a file without --split, another --split, or the output directory "
            "of preprocess, which contains the held-out splits."
        )
    return chain(head, records)


def is_whole_file_input(path: Path, settings: ReadSettings) -> bool:
    """Return whether `open_records` reads each file as one document even without `whole_file`."""
    if not path.is_dir():
        return is_single_document(path, settings)
    return (
        not settings.lines
        and all(is_document(x) or x.name.endswith("_files") for x in list_visible_paths(path))
        and all(
            group.path.is_dir()
            for groups in find_file_groups(path, settings).values()
            for group in groups
        )
    )


def _read_document_directory(
    directory: Path, settings: ReadSettings, required_fields: tuple[str, ...]
) -> Iterable[Record]:
    paths = [] if "summary" in required_fields else list_documents(directory)
    if not paths:
        raise UserError(
            f"{directory} contains no file with a {' and a '.join(required_fields)} in each record."
        )
    if settings.lines:
        return read_file_groups([FileGroup(path) for path in paths], settings, required_fields)
    for path in paths:
        if path.stem.lower() in SPLIT_ALIASES:
            raise UserError(f"{path} looks like a split, not one document. Name the file itself.")
    return read_documents(paths, settings)

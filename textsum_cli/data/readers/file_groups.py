"""File groups: a file or a directory of documents, paired with its aligned references."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from textsum_cli.data.readers.documents.detection import DOCUMENT_SUFFIXES, WHOLE_FILE_SUFFIXES
from textsum_cli.data.readers.documents.reader import read_documents
from textsum_cli.data.readers.fields import Record
from textsum_cli.data.readers.plain_text import reject_unsupported_suffix
from textsum_cli.data.readers.records import (
    RECORD_SUFFIXES,
    read_aligned_files,
    read_file,
)
from textsum_cli.data.readers.text_io import get_format_suffix
from textsum_cli.errors import UserError
from textsum_cli.platforms import is_file_manager_metadata, is_same_file
from textsum_cli.settings import ReadSettings

# A token in the name of a source file -> the token in the name of its reference file.
FILE_REFERENCE_TOKENS = {"source": "target", "src": "tgt", "article": "title"}
# Plurals apply only to directories: in `decode articles.txt > summaries.txt`, summaries.txt is
# the output and not a reference file.
DIRECTORY_REFERENCE_TOKENS = FILE_REFERENCE_TOKENS | {
    "sources": "targets",
    "articles": "summaries",
    "documents": "summaries",
}
_DIGITS = re.compile(r"\d+")
_DUC_REFERENCE_PATTERN = re.compile(r"task1_ref\d+\.txt(\.gz)?")


def _scan_directory(directory: Path) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as iterator:
        entries = [
            entry
            for entry in iterator
            if not entry.name.startswith((".", "~$"))
            and not is_file_manager_metadata(entry.name)
            and not _is_standard_output(entry)
        ]
    return sorted(entries, key=lambda entry: _DIGITS.sub(_pad_number, entry.name))


def _pad_number(match: re.Match[str]) -> str:
    return match[0].zfill(20)


def _is_standard_output(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):
        # On Windows, `entry.stat` has no inode number.
        return is_same_file(os.stat(entry), os.fstat(1))  # noqa: PTH116
    return False


def list_visible_paths(directory: Path) -> list[Path]:
    """List entries in natural order (9 before 10).

    Dotfiles, Office lock files, file manager metadata and the file that standard output is
    redirected to are omitted.
    """
    return [directory / entry.name for entry in _scan_directory(directory)]


def is_document(path: Path) -> bool:
    return path.is_file() and get_format_suffix(path) in DOCUMENT_SUFFIXES


def list_documents(directory: Path) -> list[Path]:
    """List the documents in `directory`. Any other visible entry raises UserError."""
    # An entry knows its type, for which a path needs a system call.
    entries = {directory / entry.name: entry for entry in _scan_directory(directory)}
    if any(entry.is_dir() for entry in entries.values()):
        # A browser saves the images and scripts of page.html in the directory page_files.
        names = {f"{path.stem}_files" for path, entry in entries.items() if entry.is_file()}
        entries = {path: x for path, x in entries.items() if not (x.name in names and x.is_dir())}
    for path, entry in entries.items():
        if entry.is_dir():
            raise UserError(
                f"{path} is a subdirectory, which would not be read. Name it instead of "
                f"{directory}, or move it out."
            )
        if not (entry.is_file() and get_format_suffix(path) in DOCUMENT_SUFFIXES):
            reject_unsupported_suffix(path)
            raise UserError(f"{path} is not in a document format. Move it out of {directory}.")
    return list(entries)


class FileGroup(NamedTuple):
    """The paths that are read together as one stream of records."""

    path: Path
    # Aligned with `path` by line number (files) or by file name (directories).
    reference_paths: tuple[Path, ...] = ()

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.path, *self.reference_paths

    def read_records(
        self, settings: ReadSettings, required_fields: tuple[str, ...]
    ) -> Iterator[Record]:
        if self.path.is_dir():
            return self._read_documents(settings)
        # In `decode source.txt | tee target.txt`, target.txt exists, but is still empty.
        if any(
            "summary" in required_fields or path.stat().st_size for path in self.reference_paths
        ):
            return read_aligned_files(self.paths, settings)
        return read_file(self.path, settings, required_fields)

    def _read_documents(self, settings: ReadSettings) -> Iterator[Record]:
        source_paths = list_documents(self.path)
        streams = [
            read_documents(self._pair_paths(source_paths, directory), settings, is_reference=True)
            for directory in self.reference_paths
        ]
        for record, *others in zip(read_documents(source_paths, settings), *streams, strict=True):
            references = (*record.references, *(other.source for other in others))
            yield record._replace(references=references)

    def _pair_paths(self, source_paths: list[Path], directory: Path) -> list[Path]:
        """Return the file in `directory` with the name, or else the stem, of each source."""
        paths = list_documents(directory)
        compose = partial(unicodedata.normalize, "NFC")  # macOS may store names decomposed
        index = {compose(path.stem): path for path in paths}
        index |= {compose(path.name): path for path in paths}
        pairs = {x: index.get(compose(x.name)) or index.get(compose(x.stem)) for x in source_paths}
        unpaired_paths = {x for x, other in pairs.items() if not other} | set(paths) - {
            *pairs.values()
        }
        if unpaired_paths:
            raise UserError(
                f"{min(unpaired_paths).name} exists in only one of {self.path} and {directory}. "
                "Add the missing file, or remove the unpaired one."
            )
        return list(filter(None, pairs.values()))


def read_file_groups(
    groups: Sequence[FileGroup], settings: ReadSettings, required_fields: tuple[str, ...]
) -> Iterator[Record]:
    """Yield the records of `groups`. If there are several, default ids include the file name."""
    for group in groups:
        for record in group.read_records(settings, required_fields):
            is_id_unique = record.has_explicit_id or len(groups) == 1
            yield record if is_id_unique else record._replace(id=f"{group.path.name}:{record.id}")


def _tokenize_name(path: Path) -> tuple[str, ...]:
    return tuple(token for token in re.split(r"[\W_]+", path.name.lower()) if token != "gz")


def index_by_name_tokens(paths: list[Path]) -> dict[tuple[str, ...], Path]:
    """Map each tokenized file name to the first of `paths` that has it."""
    return {_tokenize_name(path): path for path in reversed(paths)}


def create_file_group(path: Path, siblings: dict[tuple[str, ...], Path] | None = None) -> FileGroup:
    """Group `path` with the aligned references in its parent directory, if there are any.

    `siblings` is the precomputed `index_by_name_tokens` of that directory.
    """
    tokens = _tokenize_name(path)
    replacements = DIRECTORY_REFERENCE_TOKENS if path.is_dir() else FILE_REFERENCE_TOKENS
    reference_tokens = tuple(replacements.get(token, token) for token in tokens)
    is_line_based = get_format_suffix(path) not in (*RECORD_SUFFIXES, *WHOLE_FILE_SUFFIXES)
    if not is_line_based or not (path.is_file() or path.is_dir()):
        return FileGroup(path)
    if tokens == ("input", "txt"):  # the DUC and Gigaword test sets of Rush et al. (2015)
        return FileGroup(
            path,
            tuple(
                sibling
                for sibling in list_visible_paths(path.parent)
                if _DUC_REFERENCE_PATTERN.fullmatch(sibling.name)
            ),
        )
    if reference_tokens == tokens:
        return FileGroup(path)
    match = (siblings or index_by_name_tokens(list_visible_paths(path.parent))).get(
        reference_tokens
    )
    return FileGroup(path, (match,) if match and match.is_dir() == path.is_dir() else ())

"""Several raw inputs as one corpus."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from textsum_cli.data.readers.corpus import Corpus, is_blank
from textsum_cli.data.readers.fields import Record
from textsum_cli.data.readers.file_groups import FileGroup, create_file_group
from textsum_cli.data.readers.split_names import find_split_names
from textsum_cli.errors import UserError
from textsum_cli.settings import ReadSettings


class CombinedCorpus:
    """An iterable of (split, record) over `raw_paths`.

    Each input has its own held-out splits, so adding an input moves no record to another split.
    But if a file is named for valid or test, all the files form one input, as in a directory.
    """

    def __init__(
        self, raw_paths: Sequence[Path], settings: ReadSettings, keeps_columns: bool = False
    ) -> None:
        _reject_repeated_paths(raw_paths)
        groups = [create_file_group(path) for path in raw_paths if path.is_file()]
        reference_paths = {path for group in groups for path in group.reference_paths}
        paths = [path for path in raw_paths if path not in reference_paths]
        groups_by_split: dict[str | None, list[FileGroup]] = {}
        for group in groups if len(paths) > 1 else ():
            if len(splits := find_split_names(group.path.name)) > 1:
                raise UserError(f"The name of {group.path} matches more than one split. Rename it.")
            if group.path not in reference_paths:
                groups_by_split.setdefault(min(splits, default="train"), []).append(group)
        self._corpora = []
        if groups_by_split.keys() - {"train"}:
            self._corpora.append(Corpus(groups[0].path, settings, groups_by_split, keeps_columns))
            paths = [path for path in paths if not path.is_file()]
        self._corpora += [Corpus(path, settings, keeps_columns=keeps_columns) for path in paths]
        self.name = ", ".join(map(str, raw_paths))
        self.file_groups = {
            split: groups
            for corpus in self._corpora
            for split, groups in corpus.file_groups.items()
        }
        self.held_out_splits = sorted(
            {split for corpus in self._corpora for split in corpus.held_out_splits}, reverse=True
        )

    def __iter__(self) -> Iterator[tuple[str, Record]]:
        if len(self._corpora) == 1:
            return iter(self._corpora[0])
        return (pair for corpus in self._corpora for pair in _read_input(corpus))

    def iterate_training_records(self) -> Iterator[Record]:
        return (record for corpus in self._corpora for record in corpus.iterate_training_records())


def _reject_repeated_paths(paths: Sequence[Path]) -> None:
    resolved_paths: set[Path] = set()
    for path in paths:
        if path.resolve() in resolved_paths:
            raise UserError(f"The input {path} is specified twice. Remove one of them.")
        resolved_paths.add(path.resolve())


def _read_input(corpus: Corpus) -> Iterator[tuple[str, Record]]:
    """Yield the records of one of several inputs, with its path in each id that is a row number."""
    has_pairs = False
    for split, record in corpus:
        has_pairs = has_pairs or not is_blank(record)
        record_id = record.id if record.has_explicit_id else f"{corpus.raw_path}:{record.id}"
        yield split, record._replace(id=record_id)
    if not has_pairs:
        raise UserError(
            f"{corpus.raw_path} has no record with both a source and a summary. Check "
            "--source-key and --summary-key, or omit this input."
        )

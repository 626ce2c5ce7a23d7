"""Descriptions and dumps of data files, vocabularies and checkpoints."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from textsum_cli.checkpoints import checkpoint, loading
from textsum_cli.data.inputs import open_records
from textsum_cli.data.readers.corpus import Corpus
from textsum_cli.data.readers.fields import Record
from textsum_cli.data.readers.split_discovery import find_file_groups, resolve_split_name
from textsum_cli.data.readers.split_names import parse_split_name
from textsum_cli.data.shards import Manifest, PreprocessedDataset
from textsum_cli.data.vocab import VocabHeader
from textsum_cli.errors import UserError
from textsum_cli.settings import ReadSettings, config


def _is_vocabulary(path: Path) -> bool:
    has_vocabulary_name = path.name == VocabHeader.FILE or path.suffix == ".model"
    return (has_vocabulary_name and path.is_file()) or VocabHeader.exists_in(path)


def _iterate_records(
    path: Path, split: str | None, options: ReadSettings
) -> Iterator[tuple[str | None, Record]]:
    requested_split = split and resolve_split_name(split)
    if Manifest.exists_in(path):
        data = PreprocessedDataset(path)
        for name in [requested_split] if requested_split else data.manifest.splits:
            yield from ((name, record) for record in data.get_split(name))
    elif path.is_dir() and (split_files := find_file_groups(path, options)):
        yield from (
            pair
            for pair in Corpus(path, options, split_files)
            if requested_split in (None, pair[0])
        )
    else:
        records = open_records(path, options, ("source",), split, require_split=True)
        yield from ((parse_split_name(record.split), record) for record in records)


def dump_records(path: Path, split: str | None, options: ReadSettings) -> Iterator[dict[str, Any]]:
    if _is_vocabulary(path) or loading.is_model(path):
        tokens = loading.find_vocabulary(path, options.encoding)[0].tokens
        yield from ({"id": i, "token": token} for i, token in enumerate(tokens))
    else:
        for name, record in _iterate_records(path, split, options):
            row = {"id": record.id, "source": record.source, **record.get_reference_fields()}
            yield row | ({"split": name} if name else {})


def describe_path(path: Path, split: str | None, options: ReadSettings) -> dict[str, str]:
    if _is_vocabulary(path):
        vocab = loading.find_vocabulary(path, options.encoding)[0]
        return {"vocabulary": str(vocab), "first entries": " ".join(map(repr, vocab.tokens[:24]))}
    if loading.is_model(path):
        return _describe_model(path)
    return _describe_records(_iterate_records(path, split, options))


def _describe_model(path: Path) -> dict[str, str]:
    model = loading.open_model(path)
    description = {
        "model": f"{model.name}, {model.arch}",
        "fingerprint": model.fingerprint,
        "options": config.format_values(model.options),
        "vocabulary": str(model.vocab),
        "source limit": f"{model.max_source_length:,} tokens",
        "decoding": config.format_values(model.decoding),
    }
    if model.vocab.prompt:
        description["prompt"] = repr(model.vocab.prompt)
    if lineage := model.lineage:
        description |= {
            "written by": f"textsum {lineage.textsum_version}",
            "parents": ", ".join(lineage.parent_fingerprints) or "none recorded",
        }
    if not isinstance(model, checkpoint.Checkpoint):
        return description
    header, weights_path = model.header, model.directory / checkpoint.WEIGHTS_FILE
    try:
        with safe_open(weights_path, "numpy") as file:
            tensors = [file.get_slice(name) for name in file.keys()]  # noqa: SIM118
            parameter_count = sum(math.prod(t.get_shape()) for t in tensors if "F" in t.get_dtype())
    except SafetensorError as error:
        raise UserError(f"{weights_path} is damaged ({error}). Restore it.") from None
    description |= {
        "parameters": f"{parameter_count:,}",
        "step": f"{header.step:,}",
        "data": ", ".join(reference.path for reference in (header.data, *header.other_data)),
    }
    if adapter := header.adapter:
        description |= {
            "adapters": f"lora_rank={adapter.rank} lora_alpha={adapter.alpha:g}",
            "base model": f"{adapter.base}, fingerprint {adapter.base.fingerprint}",
        }
    if checkpoint.RunHeader.exists_in(path):
        run = checkpoint.RunHeader.read(path)
        description |= {
            "training": config.format_values(run.settings["train"]),
            "best": run.best or "not validated",
            "last": str(run.last),
            "state": f"finished: {run.finished}" if run.finished else "not finished",
        }
    return description


def _describe_records(records: Iterable[tuple[str | None, Record]]) -> dict[str, str]:
    totals: dict[str | None, list[int]] = {}
    first_record = None
    for split, record in records:
        first_record = first_record or record
        sizes = 1, 1 if record.references else 0, len(record.source), len(record.summary)
        totals[split] = [a + b for a, b in zip(totals.get(split, [0] * 4), sizes, strict=True)]
    if first_record is None:
        return {"records": "0"}
    description = {
        split or "records": f"{count:,} records, {summary_count:,} with a summary; on average "
        f"{source_length / count:,.0f} source and "
        f"{summary_length / max(summary_count, 1):,.0f} summary characters"
        for split, (count, summary_count, source_length, summary_length) in totals.items()
    }
    return description | {
        "first source": first_record.source[:300],
        "first summary": first_record.summary[:300],
    }

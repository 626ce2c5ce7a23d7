"""`decode --watch`: poll a run directory, and decode and score each checkpoint once."""

import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from time import sleep
from typing import Any

from textsum_cli.checkpoints.checkpoint import list_checkpoints
from textsum_cli.checkpoints.headers import RunHeader
from textsum_cli.data.readers.file_groups import list_visible_paths
from textsum_cli.errors import UserError
from textsum_cli.output_policy import check_output_path
from textsum_cli.storage import write_bytes_atomically
from textsum_cli.training.validation import score_decoded_file

log = logging.getLogger(__name__)

POLL_SECONDS = 2


def watch_run(
    run_directory: Path,
    output_directory: Path,
    job_signature: str,
    decode_checkpoint: Callable[[Path, Path], None],
) -> Iterator[dict[str, Any]]:
    """Yield the scores of each new checkpoint, until the run is finished.

    `output_directory` stores the results, so that a later call skips scored checkpoints. That
    call must pass the same `job_signature`, which identifies the input and the settings.
    `decode_checkpoint(checkpoint_path, output_path)` writes the summaries as JSONL.
    """
    check_output_path(output_directory, [])
    signature_path = output_directory / "settings.txt"
    if signature_path.exists() and (stored := signature_path.read_text("utf-8")) != job_signature:
        raise UserError(
            f"{output_directory} was decoded with other settings ({stored}). Pass a different "
            "directory to --out."
        )
    if not RunHeader.exists_in(run_directory):
        if run_directory.exists() and (
            not run_directory.is_dir() or list_visible_paths(run_directory)
        ):
            raise UserError(f"--watch requires a run directory, and {run_directory} is not one.")
        log.info(f"Waiting for a run in {run_directory}.")
    while True:
        header = RunHeader.read(run_directory) if RunHeader.exists_in(run_directory) else None
        pending = [
            path
            for path in list_checkpoints(run_directory)
            if header
            and path.name <= (header.last or "")
            and not (output_directory / f"{path.name}.json").exists()
        ]
        if not pending:
            if header and header.finished:
                return
            sleep(POLL_SECONDS)
            continue
        path, summaries_path = pending[0], output_directory / f"{pending[0].name}.jsonl"
        try:
            # Without the signature, a file has an unknown origin, and decoding rejects it.
            if not (summaries_path.exists() and signature_path.exists()):
                decode_checkpoint(path, summaries_path)
        except UserError, FileNotFoundError:
            if path.exists():
                raise
            log.warning(f"{path} was pruned before it was decoded. Train with a higher --keep.")
            continue
        write_bytes_atomically(signature_path, job_signature.encode())
        row = {"checkpoint": str(path), "summaries": str(summaries_path)}
        row |= score_decoded_file(summaries_path)
        write_bytes_atomically(
            output_directory / f"{path.name}.json", json.dumps(row).encode() + b"\n"
        )
        yield row

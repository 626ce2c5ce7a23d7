"""A run directory: locking, crash recovery, and saving and pruning of checkpoints."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import numpy as np

from textsum_cli.checkpoints.checkpoint import Checkpoint, list_checkpoints
from textsum_cli.checkpoints.headers import CheckpointHeader, RunHeader
from textsum_cli.data.vocab import Vocabulary
from textsum_cli.errors import UserError, log_once
from textsum_cli.output_policy import CHECKPOINT_NAME, check_output_path, check_replaceable
from textsum_cli.storage import (
    Header,
    UnsupportedVersionError,
    acquire_lock,
    compute_checksum,
    move_aside,
    remove_directory,
    remove_empty_file,
    remove_stale_temporaries,
    write_directory_atomically,
)
from textsum_cli.training.schedule import TrainingProgress
from textsum_cli.training.train_step import TrainStep

log = logging.getLogger(__name__)

# The fields of RunHeader that each checkpoint stores, so that a rollback can restore them.
VALIDATION_FIELDS = (
    "best",
    "best_score",
    "validated_step",
    "validations_since_best",
    "valid_loss",
    "loss_rises",
)
LOCK_FILE = ".lock"
# Marks a stop at --job-minutes, for scripts whose launcher (torchrun) hides the exit status.
TIMEOUT_FILE = "timed-out"


class TrainerHeader(Header):
    FILE: ClassVar[str] = "trainer.json"
    FORMAT: ClassVar[str] = "textsum trainer state"

    progress: TrainingProgress = msgspec.field(name="position")
    # VALIDATION_FIELDS, before this checkpoint was validated.
    validation_state: dict[str, Any] = msgspec.field(default_factory=dict, name="verdicts")


@contextmanager
def lock_run(directory: Path) -> Iterator[RunHeader | None]:
    """Lock `directory`, clean up after a crash, and yield its run if that has a checkpoint."""
    check_output_path(directory, [])
    if not (directory / RunHeader.FILE).is_file():
        check_replaceable(directory, RunHeader.FILE)
    elif not RunHeader.exists_in(directory):
        RunHeader.read(directory)  # raises the cause, before the lock file is created
    directory.mkdir(parents=True, exist_ok=True)
    with acquire_lock(
        directory / LOCK_FILE,
        f"Another process is training in {directory}. Wait for it, or pass a different --out.",
    ):
        has_header = directory / RunHeader.FILE in directory.iterdir()  # raises on an I/O error
        run = RunHeader.read(directory) if has_header else None
        remove_stale_temporaries(directory, rf"run\.json|metrics\.jsonl|{CHECKPOINT_NAME.pattern}")
        remove_empty_file(directory / TIMEOUT_FILE)
        for path in list_checkpoints(directory):
            if run and path.name > (run.last or ""):
                _move_uncommitted_entry(path)
        yield run if run and run.last else None


def _move_uncommitted_entry(path: Path) -> None:
    """Rename `path` instead of deleting it, since the user may have copied it into the run."""
    new_path = move_aside(path, f"uncommitted-{path.name}")
    log.warning(f"{path} is not a checkpoint of this run. It was renamed to {new_path}.")


def _verify_checkpoint(path: Path, needs_training_state: bool) -> None:
    checkpoint = Checkpoint.open(path)
    checkpoint.read_stored_weights(), checkpoint.read_source_hashes()
    if needs_training_state:
        checkpoint.read_optimizer_state(), TrainerHeader.read(path)


def _find_damage(path: Path, needs_training_state: bool) -> UserError | None:
    """Return the error of a damaged checkpoint, or None. An I/O error is raised instead."""
    try:
        _verify_checkpoint(path, needs_training_state)
        return None
    except UnsupportedVersionError:
        raise
    except UserError as error:
        first_error = error
    # Libraries report I/O errors as missing or invalid files, so read each file and try again.
    for file in path.rglob("*"):
        if file.is_file():
            compute_checksum(file)
    try:
        _verify_checkpoint(path, needs_training_state)
    except UserError as error:
        return error
    log.warning(f"A read failed, and succeeded when repeated. The error was: {first_error}")
    return None


def recover_checkpoints(directory: Path, run: RunHeader) -> None:
    """Make `run.last` and `run.best` intact checkpoints, and rename damaged ones damaged-*."""
    errors: dict[Path, UserError] = {}
    for path in reversed(list_checkpoints(directory)):
        if not (error := _find_damage(path, needs_training_state=True)):
            break
        errors[path] = error
    else:
        raise next(
            iter(errors.values()),
            UserError(f"{directory} contains no checkpoints. Restart in a new --out."),
        )
    stored_names = run.last, run.best
    if path.name != run.last:
        cause = next(iter(errors.values()), f"{run.last} is missing.")
        log.warning(f"{cause} Falling back to {path}.")
        _roll_back_run(run, path)
    if run.best and run.best != run.last:
        best_path = directory / run.best
        if best_path not in list_checkpoints(directory):  # pruned, or removed by the user
            run.best = run.best_score = None
        elif error := _find_damage(best_path, needs_training_state=False):
            log.warning(f"{error} The next validation selects a new best checkpoint.")
            errors[best_path] = error
            run.best = run.best_score = None
    for path in errors:
        move_aside(path, f"damaged-{path.name}")
    if (run.last, run.best) != stored_names:
        run.write(directory)


def _roll_back_run(run: RunHeader, checkpoint_path: Path) -> None:
    validation_state = TrainerHeader.read(checkpoint_path).validation_state
    default_values = msgspec.structs.asdict(
        RunHeader(arch="", settings={}, data=run.data, vocab_fingerprint="")
    )
    for name in VALIDATION_FIELDS:
        setattr(run, name, validation_state.get(name, default_values[name]))
    run.last = checkpoint_path.name


def save_checkpoint(
    directory: Path,
    run: RunHeader,
    header: CheckpointHeader,
    vocab: Vocabulary,
    source_hashes: np.ndarray,
    train_step: TrainStep,
    progress: TrainingProgress,
) -> None:
    if os.path.lexists(path := directory / str(run.last)):
        _move_uncommitted_entry(path)
    with write_directory_atomically(path) as temporary_directory:
        Checkpoint(temporary_directory, header, vocab).write(
            train_step.model.state_dict() | train_step.moving_average.weights,
            source_hashes,
            train_step.state_dict(),
        )
        validation_state = {name: getattr(run, name) for name in VALIDATION_FIELDS}
        TrainerHeader(progress=progress, validation_state=validation_state).write(
            temporary_directory
        )


def commit_run(directory: Path, run: RunHeader, keep_count: int) -> None:
    """Write `run`, and prune all but the best and the last `keep_count` checkpoints."""
    run.write(directory)
    paths = [path for path in list_checkpoints(directory) if path.name <= (run.last or "")]
    for path in paths[:-keep_count]:
        if path.name != run.best and not remove_directory(path, CheckpointHeader):
            log_once(log, f"{path} is not pruned: it is protected, in use, or has other files.")

"""The command that continues a trained model on new data, for messages."""

import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from textsum_cli.checkpoints.checkpoint import find_checkpoint
from textsum_cli.checkpoints.headers import CheckpointHeader, RunHeader
from textsum_cli.data.shards import Manifest


def create_continuation_arguments(model_path: Path, new_directories: Sequence[Path]) -> list[str]:
    """Return arguments of `textsum` that train on the new data, and on the old if it exists."""
    checkpoint_path = find_checkpoint(model_path)
    is_in_run = checkpoint_path != model_path  # its checkpoint may be damaged
    header = (
        RunHeader.read(checkpoint_path.parent)
        if is_in_run
        else CheckpointHeader.read(checkpoint_path)
    )
    new_fingerprints = {Manifest.read(path).data_fingerprint for path in new_directories}
    old_directories = [
        path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        for reference in (header.data, *header.other_data)
        if reference.fingerprint not in new_fingerprints
        and (path := reference.find_directory(checkpoint_path))
    ]
    run_path = checkpoint_path.parent if is_in_run else Path("checkpoints")
    prefix = re.sub(r"-\d+$", "", str(run_path if run_path.name else run_path.resolve()))
    output_path = next(f"{prefix}-{n}" for n in count(2) if not Path(f"{prefix}-{n}").exists())
    arguments = *old_directories, *new_directories, "--init", model_path, "--out", output_path
    return ["train", *map(str, arguments)]

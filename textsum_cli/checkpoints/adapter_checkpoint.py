"""Checkpoints that store only adapters, and refer to their base model."""

import zlib
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace
lazy from torch import Tensor

from textsum_cli.checkpoints.checkpoint import Checkpoint, ModelSource, is_checkpoint
from textsum_cli.checkpoints.headers import BaseReference, CheckpointHeader, DataReference
from textsum_cli.data.vocab import Vocabulary
from textsum_cli.errors import UserError
lazy from textsum_cli.checkpoints.pretrained.model import Pretrained
lazy from textsum_cli.models.transformer.adapters import read_merged_tensor


def open_checkpoint(model: Path) -> Checkpoint:
    """Open a run or a checkpoint. If it stores adapters, reading its weights merges them."""
    checkpoint = Checkpoint.open(model)
    if checkpoint.header.adapter is None:
        return checkpoint
    return AdapterCheckpoint(checkpoint.directory, checkpoint.header, checkpoint.vocab)


def create_base_reference(base: ModelSource, parent: Path) -> BaseReference:
    """Return a reference to `base` for checkpoints in the directory `parent`."""
    if base.revision:
        return BaseReference(base.model_id, base.fingerprint, revision=base.revision)
    paths = DataReference.from_paths(Path(base.model_id), parent, base.fingerprint)
    return BaseReference(paths.path, base.fingerprint, relative_path=paths.relative_path)


class AdapterCheckpoint(Checkpoint):
    """The base model is opened at first use, so `inspect` works without it."""

    def __init__(self, directory: Path, header: CheckpointHeader, vocab: Vocabulary) -> None:
        super().__init__(directory, header, vocab)
        assert header.adapter
        self.adapter = header.adapter

    @cached_property
    def base(self) -> ModelSource:
        reference = self.adapter.base
        if reference.revision:
            paths = [Path(str(reference))]
        else:
            moved_path = self.directory.resolve().parent / str(reference.relative_path)
            paths = [path for path in (moved_path.resolve(), Path(reference.name)) if path.is_dir()]
        problem = "is missing"
        for path in paths:
            base = (
                Checkpoint.open(path)
                if is_checkpoint(path)
                else Pretrained(path, self.vocab.language)
            )
            if base.fingerprint == reference.fingerprint:
                return base
            problem = f"has the fingerprint {base.fingerprint} instead of {reference.fingerprint}"
        raise UserError(
            f"{self.directory} contains adapters for the base model {reference}, which {problem}. "
            "Restore that model, or set adapter.base.name in "
            f"{self.directory / CheckpointHeader.FILE} to its new directory."
        )

    @cached_property
    def fingerprint(self) -> str:
        """The base model's fingerprint, and a checksum of the adapters and their scale."""
        checksum = zlib.crc32(f"{super().fingerprint} {self.adapter.scale}".encode())
        return f"{self.adapter.base.fingerprint}+{checksum:08x}"

    @cached_property
    def _adapters(self) -> dict[str, Tensor]:
        return self.read_stored_weights()

    def read_tensor(self, name: str) -> Tensor:
        return read_merged_tensor(
            self.base.read_tensor, self._adapters, self.adapter.scale, self.vocab.base_size, name
        )

    def read_weights(self) -> dict[str, Tensor]:
        return ModelSource.read_weights(self)

    def relocate_header(self, parent: Path) -> CheckpointHeader:
        adapter = replace(self.adapter, base=create_base_reference(self.base, parent))
        return replace(super().relocate_header(parent), adapter=adapter)

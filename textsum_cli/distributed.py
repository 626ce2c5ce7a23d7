"""The process group of a job that was started by torchrun or --devices."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Any

lazy import torch
lazy import torch.distributed as dist

from textsum_cli.errors import UserError, format_error

# The environment variable with a file:// init_method, so that a local rendezvous needs no TCP port.
RENDEZVOUS_VARIABLE = "TEXTSUM_RENDEZVOUS"
_GATHER_BATCH_SIZE = 64  # items per rank in one all-gather


@dataclass(frozen=True)
class DistributedContext:
    """The rank of this process, with collective operations. The default is a single process."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def from_environment(cls) -> DistributedContext:
        """Read RANK and WORLD_SIZE. RANK alone is ignored, since other programs also set it."""
        rank, world_size = (os.environ.get(name, "").strip() for name in ("RANK", "WORLD_SIZE"))
        if world_size in ("", "1"):
            return cls()
        if not (rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
            raise UserError(
                f"WORLD_SIZE is {world_size} and RANK is {rank or 'not set'}, but both must be "
                "integers with 0 <= RANK < WORLD_SIZE. Start the processes with torchrun or "
                "--devices, or unset WORLD_SIZE."
            )
        return cls(int(rank), int(world_size))

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, the only rank that writes output files."""
        return self.rank == 0

    def resolve_device(self, requested_device: str) -> str:
        """Return `cuda:LOCAL_RANK` in a multi-process GPU job, and otherwise `requested_device`."""
        if self.world_size > 1 and requested_device.lower().startswith("mps"):
            raise UserError(
                f"mps is one GPU, which {self.world_size} processes cannot train or decode on. "
                "Omit --devices, or use --device cpu."
            )
        if self.world_size > 1 and (
            requested_device == "cuda" or (requested_device == "auto" and torch.cuda.is_available())
        ):
            return f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        return requested_device

    @contextmanager
    def init_process_group(self) -> Iterator[None]:
        """Create the default Gloo group, for control values and text.

        GPU gradients use a separate NCCL group.
        """
        if self.world_size == 1:
            yield
            return
        try:
            dist.init_process_group(
                "gloo",
                os.environ.get(RENDEZVOUS_VARIABLE),
                world_size=self.world_size,
                rank=self.rank,
            )
        except (ValueError, RuntimeError) as error:
            raise UserError(
                f"WORLD_SIZE is {self.world_size}, but the process group rendezvous failed "
                f"({format_error(error)}). "
                "Start the processes with torchrun or --devices, or unset WORLD_SIZE."
            ) from None
        try:
            yield
        except RuntimeError as error:
            if "gloo" not in str(error).lower():
                raise
            raise UserError(
                f"Rank {self.rank} lost its connection to another rank. Run again to resume."
            ) from None
        dist.destroy_process_group()

    def all_gather[T](self, value: T) -> list[T]:
        """Return the picklable `value` of every rank, in rank order."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def all_reduce_max(self, *values: float) -> list[float]:
        """Return the element-wise maximum of `values` over all ranks."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def shard_items[T](self, items: Iterable[T]) -> Iterator[T]:
        """Return this rank's round-robin shard of `items`."""
        return islice(items, self.rank, None, self.world_size)

    def merge_shards[T](self, shard: Iterable[T]) -> Iterator[T]:
        """Invert `shard_items`: yield the items of all ranks in their original order.

        Every rank must consume the iterator. Items must not be None.
        """
        shard = iter(shard)
        if self.world_size == 1:
            yield from shard
        else:
            while any(batches := self.all_gather(list(islice(shard, _GATHER_BATCH_SIZE)))):
                yield from (
                    item for row in zip_longest(*batches) for item in row if item is not None
                )

"""Reading a pretrained model's tensors one at a time, from safetensors or PyTorch files."""

import hashlib
import re
import warnings
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
lazy import torch
lazy from torch import Tensor

from textsum_cli.checkpoints.pretrained.files import DOWNLOAD_HINT, QUANTIZATION_HINT
from textsum_cli.errors import UserError
from textsum_cli.storage import get_cache_directory, write_bytes_atomically

_FLOAT_DTYPES = ("F16", "BF16", "F32", "F64", "float16", "bfloat16", "float32", "float64")
_PICKLE_MAGIC = b"\x80\x02"  # protocol 2; the current format is a ZIP archive
_MAX_MAPPED_BYTES = 2**27  # a PyTorch file is mapped again after this much, to release its pages
_HASH_THREAD_COUNT = 4
MIN_CACHED_BYTES = 2**25  # the fingerprint of smaller weights is computed in milliseconds


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    is_alias: bool = False  # whether it shares its storage with an earlier tensor


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safe_open(path, "numpy") as file:
                slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
                self.tensors = {
                    key: TensorInfo(tuple(view.get_shape()), view.get_dtype())
                    for key, view in slices.items()
                }
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}). {DOWNLOAD_HINT}") from None

    def read_tensor(self, key: str) -> Tensor:
        # Reopen the file for each tensor, so that its mapped pages are released.
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(key)


class PyTorchFile:
    """A state dict that `torch.save` wrote, which is mapped into memory."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            if file.read(len(_PICKLE_MAGIC)) == _PICKLE_MAGIC:
                raise UserError(
                    f"{path} is a plain pickle, as torch wrote before version 1.6, which "
                    "torch.load(weights_only=True) rejects because it can run code. Use a "
                    "safetensors conversion: on the hub, that is often the pull request "
                    "ID@refs/pr/NUMBER."
                )
        self.path = path
        self._state_dict, self._mapped_bytes = self._map_state_dict(), 0
        first_keys: dict[tuple, str] = {}
        self.tensors = {
            key: TensorInfo(
                tuple(tensor.shape),
                str(tensor.dtype).removeprefix("torch."),
                first_keys.setdefault((tensor.data_ptr(), tensor.shape), key) != key,
            )
            for key, tensor in self._state_dict.items()
        }

    def _map_state_dict(self) -> dict[str, Tensor]:
        try:
            with warnings.catch_warnings(action="ignore"):  # about the pickle protocol
                state = torch.load(self.path, "cpu", weights_only=True, mmap=True)
        except MemoryError:
            raise
        except Exception as error:  # a damaged pickle can raise any type
            # torch's message is omitted, because it suggests weights_only=False.
            raise UserError(
                f"{self.path} is damaged, or contains objects other than tensors, which can run "
                f"code: torch.load(weights_only=True) raised {type(error).__name__}. "
                f"{DOWNLOAD_HINT}"
            ) from None
        if not isinstance(state, dict) or not all(
            isinstance(key, str) and isinstance(value, Tensor) and value.layout == torch.strided
            for key, value in state.items()
        ):
            raise UserError(
                f"{self.path} is not a state dict of dense tensors. {QUANTIZATION_HINT}"
            )
        return state

    def read_tensor(self, key: str) -> Tensor:
        if self._mapped_bytes > _MAX_MAPPED_BYTES:
            self._state_dict, self._mapped_bytes = self._map_state_dict(), 0
        tensor = self._state_dict[key].detach().clone()  # a view would keep the file mapped
        self._mapped_bytes += tensor.nbytes
        return tensor


class WeightFiles:
    """The tensors of a model's shards, by their names without `prefix`."""

    def __init__(self, paths: Iterable[Path], prefix: str) -> None:
        self._locations: dict[str, tuple[SafetensorsFile | PyTorchFile, str]] = {}
        self.tensors: dict[str, TensorInfo] = {}
        self._paths = list(paths)
        for path in self._paths:
            file = SafetensorsFile(path) if path.suffix == ".safetensors" else PyTorchFile(path)
            for key, info in file.tensors.items():
                if key.endswith("weight") and info.dtype not in _FLOAT_DTYPES:
                    raise UserError(
                        f"{path} is quantized: {key} has the dtype {info.dtype}. "
                        f"{QUANTIZATION_HINT}"
                    )
                self._locations[key.removeprefix(prefix)] = file, key
                self.tensors[key.removeprefix(prefix)] = info

    def read_tensor(self, name: str) -> Tensor:
        """Return the tensor `name` in its stored dtype. The caller must not modify it."""
        file, key = self._locations[name]
        return file.read_tensor(key)

    def compute_fingerprint(self) -> str:
        """Return the hash of the tensors. For large files, it is cached until one changes."""
        statuses = {path.resolve(): path.stat() for path in self._paths}
        if sum(status.st_size for status in statuses.values()) < MIN_CACHED_BYTES:
            return self._hash_tensors()
        # Unlike the modification time, the change time cannot be restored by a copy.
        key = [(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in statuses.items()]
        name = hashlib.sha256(ascii(key).encode()).hexdigest()[:32]
        cache_path = get_cache_directory("fingerprints") / name
        with suppress(OSError):
            if re.fullmatch(rb"[0-9a-f]{16}", content := cache_path.read_bytes()):
                return content.decode()
        fingerprint = self._hash_tensors()
        with suppress(OSError, UserError):  # the cache is optional
            cache_path.parent.mkdir(parents=True, exist_ok=True)
            write_bytes_atomically(cache_path, fingerprint.encode())
        return fingerprint

    def _hash_tensors(self) -> str:
        """Hash each tensor's name, shape and CRC-32, so that the file format does not matter."""
        names = sorted(name for name, info in self.tensors.items() if not info.is_alias)
        contents = (self.read_tensor(name).reshape(-1).view(torch.uint8).numpy() for name in names)
        digest = hashlib.sha256()
        with ThreadPoolExecutor(_HASH_THREAD_COUNT) as pool:
            checksums = pool.map(zlib.crc32, contents, buffersize=_HASH_THREAD_COUNT)
            for name, checksum in zip(names, checksums, strict=True):
                digest.update(f"{name} {self.tensors[name].shape} {checksum}\n".encode())
        return digest.hexdigest()[:16]

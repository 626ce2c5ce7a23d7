"""The device, precision and kernels of a job, chosen once."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache

import msgspec
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from textsum_cli.errors import UserError, format_error
from textsum_cli.kernels.cpu.onednn import has_fast_bf16
from textsum_cli.kernels.cuda.graphs import GraphCapturer, Step
from textsum_cli.kernels.reference import Kernels
from textsum_cli.settings import RuntimeSettings
lazy from textsum_cli.kernels.cpu.int16_microkernels import HAS_FAST_INT16
lazy from textsum_cli.kernels.cpu.llvm_ir import HAS_INTEGER_GEMM
lazy from textsum_cli.kernels.cpu.tuned import CpuKernels
lazy from textsum_cli.kernels.cuda.tuned import TritonKernels

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CPU_MEMORY_BUDGET = 3 * 2**29  # bytes for all of the engine's slots
CUDA_MEMORY_FRACTION = 0.6  # of free memory, for the slots; the rest is for the encoder and a step
# Not cuDNN's, which builds a new plan for every shape.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
AMPERE = 8  # the first major compute capability with bf16, and with full support in Triton


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str
    kernels: Kernels
    graph_factory: Callable[[torch.device], Callable[[Step], Step]] | None = None
    thread_count: int = field(default_factory=torch.get_num_threads)

    @classmethod
    def from_settings(cls, settings: RuntimeSettings, scales_loss: bool = False) -> Runtime:
        """With `scales_loss`, precision `auto` selects fp16 on GPUs that have it but lack bf16."""
        device = select_device(settings.device)
        if settings.precision in ("int8", "int16") and settings.kernels != "tuned":
            raise UserError(
                f"--precision {settings.precision} needs the tuned kernels. "
                "Omit --set kernels=plain."
            )
        if settings.precision == "int16" and not (device.type == "cpu" and HAS_INTEGER_GEMM):
            raise UserError("--precision int16 needs an x86 CPU with AVX2. Use --precision auto.")
        if device.type == "cpu":
            runtime = cls._create_for_cpu(device, settings)
        elif device.type == "mps":
            runtime = cls._create_for_mps(device, settings)
        else:
            runtime = cls._create_for_gpu(device, settings, scales_loss)
        return replace(runtime, thread_count=settings.threads or runtime.thread_count)

    @classmethod
    def _create_for_cpu(cls, device: torch.device, settings: RuntimeSettings) -> Runtime:
        precision = settings.precision
        if precision == "auto" and has_fast_bf16():
            precision = "bf16"
        elif precision == "auto":
            has_int16 = settings.kernels == "tuned" and HAS_FAST_INT16
            precision = "int16" if has_int16 else "fp32"
        if precision == "int16":
            return cls(device, precision, CpuKernels(torch.int16, quantized=False))
        if precision == "fp16":
            raise UserError("fp16 is slow on a CPU, and can overflow. Use bf16 or fp32.")
        if settings.kernels == "plain":
            return cls(device, precision, Kernels(DTYPES[precision]))
        # int8 applies only to GEMMs, and everything else is then in fp32.
        kernels = CpuKernels(DTYPES.get(precision, torch.float32), precision == "int8")
        if precision == "int8" and not kernels.quantized:
            log.warning("The int8 kernels fail or are slower on this processor. Using fp32.")
            precision = "fp32"
        return cls(device, precision, kernels)

    @classmethod
    def _create_for_mps(cls, device: torch.device, settings: RuntimeSettings) -> Runtime:
        if settings.precision == "int8":
            raise UserError("--precision int8 does not run on mps. Use bf16, or --device cpu.")
        precision = "fp32" if settings.precision == "auto" else settings.precision
        return cls(device, precision, Kernels(DTYPES[precision]))

    @classmethod
    def _create_for_gpu(
        cls, device: torch.device, settings: RuntimeSettings, scales_loss: bool
    ) -> Runtime:
        precision, major_version = settings.precision, torch.cuda.get_device_capability(device)[0]
        if precision == "auto" and major_version >= AMPERE:
            precision = "bf16"
        elif precision == "auto":
            precision = "fp16" if scales_loss and major_version == 7 else "fp32"
        # int8 applies only to the source's keys and values, and everything else is then in bf16.
        dtype = DTYPES.get(precision, torch.bfloat16)
        kernels = Kernels(dtype)
        if settings.kernels == "tuned" and major_version >= AMPERE:
            try:
                kernels = TritonKernels(dtype, device, quantized=precision == "int8")
            except ImportError as error:
                log.warning(f"Triton is missing, so torch's kernels run ({format_error(error)}).")
        if precision == "int8" and type(kernels) is Kernels:
            raise UserError(
                f"--precision int8 on {device} needs Triton and compute capability {AMPERE}.0 or "
                "later. Use --precision auto."
            )
        return cls(device, precision, kernels, GraphCapturer if settings.graphs else None)

    @contextmanager
    def apply_settings(self) -> Iterator[None]:
        """Set the thread count and torch's backend flags, and restore the host program's after."""
        with ExitStack() as stack:
            stack.enter_context(self.kernels.use_threads(self.thread_count))
            if self.device.type == "cuda":
                stack.enter_context(sdpa_kernel(_ATTENTION_BACKENDS))
                allow_tf32 = self.precision != "fp32"
                stack.enter_context(
                    torch.backends.cudnn.flags(True, deterministic=True, allow_tf32=allow_tf32)
                )
            yield

    def get_memory_budget(self) -> int:
        if self.device.type != "cuda":  # mps shares the host's memory
            return CPU_MEMORY_BUDGET
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return int(CUDA_MEMORY_FRACTION * (torch.cuda.mem_get_info(self.device)[0] + cached))

    def autocast(self) -> AbstractContextManager[object]:
        dtype = DTYPES.get(self.precision, self.kernels.dtype)
        return nullcontext() if dtype == torch.float32 else torch.autocast(self.device.type, dtype)

    def __str__(self) -> str:
        threads = f", threads={self.thread_count}" if self.device.type == "cpu" else ""
        return f"{self.device}, {self.precision}{threads}"


def is_out_of_memory(error: RuntimeError) -> bool:
    """Return whether the device ran out of memory, for which mps raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


def prefer_int8(settings: RuntimeSettings) -> RuntimeSettings:
    """Replace the precision `auto` by int8, on a CPU whose int8 kernels are usable."""
    is_eligible = settings.precision == "auto" and settings.kernels == "tuned"
    if not is_eligible or select_device(settings.device).type != "cpu":
        return settings
    if not CpuKernels(torch.float32, quantized=True).quantized:
        return settings
    return msgspec.structs.replace(settings, precision="int8")


@cache
def _is_gpu_usable() -> bool:
    """torch reports a GPU as available even if it was built without kernels for that GPU."""
    if not torch.cuda.is_available():
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        log.warning(f"Using the CPU, because torch cannot run on the GPU ({format_error(error)}).")
        return False
    return True


def select_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if _is_gpu_usable() else "cpu")
    device_type, _, index = name.lower().partition(":")
    if device_type not in ("cpu", "cuda", "mps") or not (index or "0").isdecimal():
        raise UserError(f"Unknown device '{name}'. Use auto, cpu, cuda, cuda:N or mps.")
    if device_type == "cpu":
        return torch.device("cpu")
    if device_type == "mps":
        if int(index or 0) or not torch.backends.mps.is_available():
            raise UserError(
                f"There is no device '{name}': mps is the one GPU of a Mac with Apple silicon, "
                "and needs a macOS version that torch supports. Use --device cpu."
            )
        return torch.device("mps")
    if int(index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"There is no device '{name}': torch detects {torch.cuda.device_count()} GPUs. "
            "Use --device cpu, or install a CUDA build of torch."
        )
    return torch.device("cuda", int(index)) if index else torch.device("cuda")

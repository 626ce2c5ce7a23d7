"""Apple's mps backend without the hardware: its selection, and its limits applied on the CPU."""

import re
import traceback
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import torchgen
from helpers import VARIANTS, create_random_model, create_split, create_summarizer
from model_helpers import CPU, create_random_batch, decode_best, list_searchers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from textsum_cli.distributed import DistributedContext
from textsum_cli.errors import UserError
from textsum_cli.kernels.reference import Kernels
from textsum_cli.kernels.runtime import Runtime, select_device
from textsum_cli.settings import RuntimeSettings, TrainSettings
from textsum_cli.training.train_step import TrainStep

REFERENCE_RUNTIME = Runtime(CPU, "fp32", Kernels())
COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
HOST_FUNCTIONS = {"compute_sinusoids", "draw_samples"}  # with mps, these compute on the CPU


@cache
def list_unsupported_operators():
    """List the operators that torch's own table has for the CPU, but not for mps."""
    table_path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {
        entry.partition("(")[0]: re.sub(r"#.*", "", entry)
        for entry in table_path.read_text("utf-8").split("\n- func: ")[1:]
    }

    def is_supported(entry):
        backends = set(re.findall(r"\w+", " ".join(re.findall(r"^    ([\w, ]+):", entry, re.M))))
        if any(backend == "MPS" or backend.startswith("Composite") for backend in backends):
            return True
        delegate = re.search(r"structured_delegate: (\S+)", entry)
        return is_supported(entries[delegate[1]]) if delegate else "CPU" not in backends

    return {name for name, entry in entries.items() if not is_supported(entry)}


class MpsLimitsMode(TorchDispatchMode):
    """Records each operator that mps lacks, or that would use float64 there."""

    def __init__(self):
        super().__init__()
        self.violations = set()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation.has_kernel_for_dispatch_key(COMPOSITE):  # inference mode has not expanded it
            with self:
                return operation._op_dk(COMPOSITE, *arguments, **keywords or {})
        result = operation(*arguments, **keywords or {})
        name = operation.__name__.removesuffix(".default")
        has_float64 = any(getattr(x, "dtype", None) == torch.float64 for x in tree_leaves(result))
        if has_float64 or name in list_unsupported_operators():
            callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
            self.violations |= set() if callers & HOST_FUNCTIONS else {name}
        return result


@pytest.fixture
def violations():
    with sdpa_kernel(SDPBackend.MATH), MpsLimitsMode() as mode:  # the CPU has its own attention
        yield mode.violations


def test_the_simulation_detects_float64_and_a_missing_operator(violations):
    with torch.inference_mode():
        torch.ones(2).double(), torch.special.ndtri(torch.ones(1))
    assert violations == {"_to_copy", "special_ndtri"}


@pytest.mark.parametrize("variant", VARIANTS, ids="-".join)
def test_decoding_and_training_stay_within_the_limits_of_mps(variant, request):
    model, pairs = create_random_model(*variant), create_random_batch()[0][:3:2]
    violations = request.getfixturevalue("violations")
    summarizer = create_summarizer(model, runtime=REFERENCE_RUNTIME)
    for search in list_searchers(variant) if variant[1] == "bag" else ["beam"]:
        rules = {} if search == "viterbi" else {"no_repeat_ngram": 2, "protected_terms": ["w1 w2"]}
        decode_best(summarizer, ["w1 w2 rare1", "w3"], search=search, max_length=3, **rules)
    settings = TrainSettings(softmax_samples=8 if variant[1] == "classic" else 0)
    train_step = TrainStep(model, settings, REFERENCE_RUNTIME)
    train_step.update_parameters(create_split(pairs), [np.arange(2)], 0.01, 0)
    assert not violations


def test_running_out_of_mps_memory_is_handled_as_on_cuda(monkeypatch):
    def raise_out_of_memory(*_):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GiB)")

    model, pairs = create_random_model(), create_random_batch()[0]
    summarizer = create_summarizer(model, runtime=REFERENCE_RUNTIME)
    monkeypatch.setattr(Kernels, "run_lstm", raise_out_of_memory)
    with pytest.raises(UserError, match="even one document"):
        summarizer.summarize(["w1 w2"])
    with pytest.raises(UserError, match="single example"):
        TrainStep(model, TrainSettings(), REFERENCE_RUNTIME).warm_up_kernels(pairs)


def test_mps_is_selected_only_on_request_and_runs_the_reference(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match="Apple silicon"):
        patch.setattr(torch.backends.mps, "is_available", lambda: False)
        select_device("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    runtime = Runtime.from_settings(RuntimeSettings(device="mps"), scales_loss=True)
    assert (str(runtime), type(runtime.kernels)) == ("mps, fp32", Kernels)
    assert not runtime.graph_factory and select_device("auto").type != "mps"
    with pytest.raises(UserError, match="int8 does not run on mps"):
        Runtime.from_settings(RuntimeSettings(device="mps", precision="int8"))
    with pytest.raises(UserError, match="Omit --devices"):
        DistributedContext(0, 2).resolve_device("mps")

"""Device selection and thread counts."""

from concurrent.futures import ThreadPoolExecutor

import numba
import pytest
import torch
from helpers import create_random_model, create_summarizer

from textsum_cli.errors import UserError
from textsum_cli.kernels import runtime
from textsum_cli.kernels.reference import Kernels
from textsum_cli.settings import RuntimeSettings


def test_threads_hold_in_a_worker_thread_and_leave_the_host_setting(monkeypatch):
    host_count, observed_counts = torch.get_num_threads(), set()
    requested_count = 1 if host_count > 1 else 2
    summarizer = create_summarizer(create_random_model(), threads=requested_count)
    log_normalizer = summarizer.runtime.kernels.log_normalizer

    def record_thread_counts(logits):
        observed_counts.add((torch.get_num_threads(), numba.get_num_threads()))
        return log_normalizer(logits)

    monkeypatch.setattr(summarizer.runtime.kernels, "log_normalizer", record_thread_counts)
    assert torch.get_num_threads() == host_count
    with ThreadPoolExecutor(1) as executor:
        executor.submit(summarizer.summarize, ["w1 w2 w3"]).result()
        assert executor.submit(torch.get_num_threads).result() == host_count
    numba_count = min(requested_count, numba.config.NUMBA_NUM_THREADS)
    assert observed_counts == {(requested_count, numba_count)}


def test_auto_falls_back_to_the_cpu_if_torch_has_no_kernels_for_the_gpu(monkeypatch, caplog):
    def fail_launch(*_, **__):
        raise RuntimeError("no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail_launch)
    monkeypatch.setattr(runtime, "_is_gpu_usable", runtime._is_gpu_usable.__wrapped__)
    assert runtime.select_device("auto").type == "cpu" and "no kernel image" in caplog.text


def test_a_turing_gpu_runs_the_reference_without_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    selected = runtime.Runtime.from_settings(RuntimeSettings(device="cuda"))
    assert (type(selected.kernels), selected.precision, caplog.text) == (Kernels, "fp32", "")
    with pytest.raises(UserError, match="compute capability"):
        runtime.Runtime.from_settings(RuntimeSettings(device="cuda", precision="int8"))

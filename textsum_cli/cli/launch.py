"""--devices: launch and supervise one local process per device."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import typer
lazy import loky  # its cpu_count respects cgroup limits

from textsum_cli import platforms
from textsum_cli.distributed import RENDEZVOUS_VARIABLE, DistributedContext
from textsum_cli.errors import UserError

SHUTDOWN_TIMEOUT_SECONDS = 5  # for the other ranks to exit after one has failed


def launch_processes(context: typer.Context, process_count: int | None) -> None:
    """Run this command in `process_count` processes and exit. In a child process, do nothing."""
    if (
        not process_count
        or process_count == 1
        or DistributedContext.from_environment().world_size > 1
    ):
        return
    environment = {"OMP_NUM_THREADS": str(max(1, loky.cpu_count() // process_count))}
    if not platforms.IS_WINDOWS:  # listen only on the loopback interface
        interface = "lo0" if platforms.IS_MACOS else "lo"
        environment |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), interface)
    with tempfile.TemporaryDirectory() as directory:
        environment |= os.environ | {
            "WORLD_SIZE": str(process_count),
            # Not Path.as_uri(): torch does not decode percent-encoding.
            RENDEZVOUS_VARIABLE: f"file://{Path(directory, 'ranks')}",
        }
        processes = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", "textsum_cli", *context.obj],
                env=environment | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
            )
            for rank in range(process_count)
        ]
        raise typer.Exit(_supervise_processes(processes))


def _supervise_processes(processes: list[subprocess.Popen]) -> int:
    """Wait until all `processes` exit or one fails, and return the first nonzero exit code."""

    # The terminal sends SIGINT to the process group. A second one would abort without saving.
    def forward_as_sigterm(*_: object) -> None:
        if not platforms.IS_WINDOWS:  # there it kills, and the console has signalled every rank
            for process in processes:
                process.send_signal(signal.SIGTERM)

    previous_handlers = {
        signal_number: signal.signal(signal_number, forward_as_sigterm)
        for signal_number in platforms.list_stop_signals()
    }
    try:
        while (
            not any(exit_codes := [process.poll() for process in processes]) and None in exit_codes
        ):
            time.sleep(0.05)
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        while time.monotonic() < deadline and any(process.poll() is None for process in processes):
            time.sleep(0.05)
    finally:
        for process in processes:
            process.kill()
            process.wait()
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    for rank, exit_code in enumerate(exit_codes):
        if exit_code and exit_code < 0:
            name = signal.Signals(-exit_code).name
            hint = " If memory ran out, lower --devices." if name == "SIGKILL" else ""
            raise UserError(f"Rank {rank} was terminated by {name}. Run again to resume.{hint}")
    return next(filter(None, exit_codes), 0)

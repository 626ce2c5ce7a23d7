"""Graceful shutdown: SIGINT, SIGTERM and a job timeout request a stop after the current step."""

import signal
import threading
import time
from typing import Any, Self

from textsum_cli.platforms import list_stop_signals

TIMEOUT_EXIT_CODE = 75  # EX_TEMPFAIL in sysexits.h


class Interrupted(Exception):
    """Training was stopped. `reason` is a signal number or TIMEOUT_EXIT_CODE."""

    def __init__(self, reason: int) -> None:
        is_timeout = reason == TIMEOUT_EXIT_CODE
        super().__init__("--job-minutes elapsed" if is_timeout else signal.Signals(reason).name)
        self.exit_code = reason if is_timeout else 128 + reason


class StopSignals:
    """Records stop requests. A second SIGINT aborts; SIGTERM, which schedulers repeat, does not."""

    def __init__(self, timeout_minutes: float | None = None) -> None:
        self._received_signal = 0
        self._deadline = time.monotonic() + 60 * timeout_minutes if timeout_minutes else None
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {
                signal_number: signal.signal(signal_number, self._handle_signal)
                for signal_number in list_stop_signals()
            }
        return self

    def __exit__(self, *_: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    def _handle_signal(self, signal_number: int, _: object) -> None:
        if signal_number == self._received_signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._received_signal = (
            signal_number if self._received_signal != signal.SIGINT else signal.SIGINT
        )

    @property
    def stop_reason(self) -> int:
        """The received signal number, TIMEOUT_EXIT_CODE after the deadline, or 0."""
        is_expired = self._deadline is not None and time.monotonic() > self._deadline
        return self._received_signal or (TIMEOUT_EXIT_CODE if is_expired else 0)

    def check_interrupt(self) -> None:
        """Raise if a signal was received. The timeout is ignored, so that validation completes."""
        if self._received_signal:
            raise Interrupted(self._received_signal)

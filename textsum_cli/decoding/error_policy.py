"""What a decoding job does with an input that cannot be summarized."""

import logging
from collections.abc import Callable

from textsum_cli.data.readers.fields import Record
from textsum_cli.decoding.statistics import DecodeStatistics
from textsum_cli.errors import UserError

log = logging.getLogger(__name__)


class ErrorPolicy:
    """For `decode`: an invalid record stops the job, or with `skip_bad` gets a blank summary."""

    def __init__(self, input_name: str, skip_bad: bool) -> None:
        self._input_name, self._skip_bad = input_name, skip_bad

    def get_record_name(self, record: Record, number: int) -> int | str:
        """Return what an error message calls `record`, whose 1-based position is `number`."""
        return number

    def reject_record(self, record: Record, error: UserError) -> Record:
        """Return `record` with its `error_message`, or raise an error that stops the job."""
        message = f"{self._input_name}: {error}"
        if not self._skip_bad:
            raise UserError(f"{message} --skip-bad skips such records, and counts them.") from None
        return record._replace(error_message=message)

    def handle_invalid(self, record: Record) -> bool:
        """Receive an invalid record in input order, and return whether the output has its row."""
        return True

    def log_total(self, statistics: DecodeStatistics) -> None:
        if statistics.invalid_count:
            log.warning(
                f"{statistics.invalid_count:,} of {statistics.document_count:,} records were "
                f"invalid, and have a blank summary. First error: {statistics.first_error}"
            )


class FileErrorPolicy(ErrorPolicy):
    """For `summarize`: an invalid file is passed to `on_error`, and has no output."""

    def __init__(self, on_error: Callable[[Record], object]) -> None:
        self._on_error = on_error

    def get_record_name(self, record: Record, number: int) -> int | str:
        return record.id

    def reject_record(self, record: Record, error: UserError) -> Record:
        return record._replace(error_message=str(error))

    def handle_invalid(self, record: Record) -> bool:
        self._on_error(record)
        return False

    def log_total(self, statistics: DecodeStatistics) -> None:
        """`on_error` has reported each file."""

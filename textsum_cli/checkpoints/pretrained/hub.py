"""Completing a model's snapshot in the Hugging Face cache.

Files are fetched individually with `hf_hub_download`, which retries HTTP 429 and 5xx and records
absent files. `snapshot_download` instead returns an incomplete snapshot after an HTTP error.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

lazy import huggingface_hub
lazy from huggingface_hub import constants, errors

from textsum_cli.checkpoints.pretrained import hub_cache
from textsum_cli.errors import DownloadError, UserError, format_error

log = logging.getLogger(__name__)

_HINTS_BY_STATUS = {
    401: "Check the name. For a private or gated model, set HF_TOKEN to a valid token",
    403: "Accept the model's terms on the hub, and check the permissions of HF_TOKEN",
    404: "Check the name and the revision. For a private model, set HF_TOKEN",
    429: "The rate limit is exceeded. Try again later, or set HF_TOKEN for a higher limit",
}


def _find_cause(error: BaseException) -> BaseException:
    """Return the HTTP error that caused `error`, or else its root cause."""
    while error.__cause__ and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    return error


def _is_not_found(error: Exception) -> bool:
    cause = _find_cause(error)
    return isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404


@contextmanager
def _convert_hub_errors(repo_id: str, filename: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's HTTP library, and so its errors, vary by version
        if isinstance(cause := _find_cause(error), errors.HfHubHTTPError):
            status = cause.response.status_code
            reason = f"HTTP {status} {cause.response.reason_phrase}"
            hint = _HINTS_BY_STATUS.get(status, "The hub is unavailable. Try again later")
        elif constants.HF_HUB_OFFLINE:
            reason, hint = "offline mode is enabled", "Unset HF_HUB_OFFLINE"
        else:
            reason = format_error(cause if isinstance(cause, Exception) else error)
            hint = "Check the network and the cache directory, or set HF_HUB_OFFLINE=1"
        raise DownloadError(
            f"{repo_id} is not a local directory, and its {filename}, which is missing or "
            f"truncated in the cache, could not be downloaded from the Hugging Face hub "
            f"({reason}). {hint}, or specify a local model directory.",
            reason,
        ) from None


def _find_config(repo_id: str, revision: str | None, filenames: Sequence[str]) -> str | None:
    """Return the path of one of `filenames`, from the cache if possible."""
    for filename in filenames:
        if cached_path := hub_cache.find_cached_file(repo_id, filename, revision):
            return str(cached_path)
    for filename in filenames:
        with suppress(errors.RemoteEntryNotFoundError):
            path = huggingface_hub.hf_hub_download(repo_id, filename, revision=revision)
            # Caches the repository's listing, with the file sizes.
            huggingface_hub.snapshot_download(
                repo_id, revision=Path(path).parent.name, allow_patterns=filename
            )
            return path
    return None


class HubSnapshot:
    """One commit of a model repository. A file that is fully cached needs no network request."""

    def __init__(self, repo_id: str, revision: str | None, config_filenames: Sequence[str]) -> None:
        """`config_filenames` are alternatives, of which the repository must have one."""
        self._repo_id = repo_id
        name = f"{repo_id}@{revision}" if revision else repo_id
        with _convert_hub_errors(name, config_filenames[0]):
            config_path = _find_config(repo_id, revision, config_filenames)
        if config_path is None:
            raise UserError(
                f"{name} has no {' or '.join(config_filenames)}, so it is not a transformers "
                "model. For a GGUF or ONNX conversion, specify the original model."
            )
        self.directory = Path(config_path).parent
        self.commit = self.directory.name
        self._file_sizes = hub_cache.read_file_sizes(self.directory)

    def fetch_file(self, filename: str) -> bool:
        """Download `filename` unless it is fully cached, and return whether the model has it."""
        path, expected_size = self.directory / filename, self._file_sizes.get(filename)
        if is_cached := path.is_file():
            if expected_size in (None, path.stat().st_size):
                return True
        elif expected_size is None and (
            self._file_sizes or hub_cache.is_marked_absent(self.directory, filename)
        ):
            return False
        elif expected_size is None and constants.HF_HUB_OFFLINE:
            log.warning(f"{filename} of {self._repo_id} is not cached. Assuming that it has none.")
            return False
        log.info("Downloading %s of %s from the Hugging Face hub.", filename, self._repo_id)
        with _convert_hub_errors(self._repo_id, filename):
            try:
                huggingface_hub.hf_hub_download(
                    self._repo_id, filename, revision=self.commit, force_download=is_cached
                )
            except errors.RemoteEntryNotFoundError:
                return False
            except Exception as error:
                # A mirror may report an absent file without the hub's error code.
                if expected_size is not None or not _is_not_found(error):
                    raise
                log.warning(f"{filename} of {self._repo_id} is not found. Assuming it has none.")
                return False
        return True

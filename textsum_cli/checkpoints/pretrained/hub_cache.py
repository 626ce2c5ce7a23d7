"""Reading the Hugging Face cache without huggingface_hub's functions, which take 0.4 s to import.

models--OWNER--NAME/refs/REVISION              the commit hash
                    snapshots/COMMIT/FILE
                    .no_exist/COMMIT/FILE      marks a file that the commit lacks
                    trees/COMMIT.json          the commit's listing
"""

from contextlib import suppress
from pathlib import Path

import msgspec
lazy from huggingface_hub import constants


class _ListedFile(msgspec.Struct):
    size: int


class _Listing(msgspec.Struct):
    files: dict[str, _ListedFile]


def find_cached_file(repo_id: str, filename: str, revision: str | None = None) -> Path | None:
    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *repo_id.split("/")]))
    commit = revision or "main"
    with suppress(OSError, UnicodeDecodeError):  # `revision` is a commit hash, or is not cached
        commit = (repository / "refs" / commit).read_text("ascii")
    path = repository / "snapshots" / commit / filename
    return path if path.is_file() else None


def is_marked_absent(snapshot: Path, filename: str) -> bool:
    return (snapshot.parents[1] / ".no_exist" / snapshot.name / filename).is_file()


def read_file_sizes(snapshot: Path) -> dict[str, int]:
    """Return the size of each file of the commit, or an empty dict if no listing is cached."""
    path = snapshot.parents[1] / "trees" / f"{snapshot.name}.json"
    try:
        listing = msgspec.json.decode(path.read_bytes(), type=_Listing)
    except OSError, ValueError:
        return {}
    return {name: file.size for name, file in listing.files.items()}

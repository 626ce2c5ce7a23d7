"""Extractive summarization, which selects sentences of the source. No module imports torch."""

from collections.abc import Sequence
from pathlib import Path

from textsum_cli.errors import UserError

METHOD_NAMES = ("lead", "textrank", "lexrank", "teaser", "oracle")


def is_extractive(model: Path) -> bool:
    """Return whether `model` names an extractive method. An existing path takes precedence."""
    return str(model) in METHOD_NAMES and not model.exists()


def find_method_name(models: Sequence[object]) -> str | None:
    """Return the extractive method that `models` name, or None if they are neural models."""
    names = [str(model) for model in models if isinstance(model, Path) and is_extractive(model)]
    if names and any(str(model) != names[0] for model in models):
        raise UserError(
            f"The extractive method {names[0]} has no token probabilities, so it cannot be in an "
            "ensemble. Specify it as the only model."
        )
    return names[0] if names else None

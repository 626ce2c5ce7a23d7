"""Neural summarization: `Summarizer.load(model).summarize(texts)`."""

from textsum_cli.errors import UserError
from textsum_cli.version import __version__
lazy from textsum_cli.decoding.document_job import summarize_files
lazy from textsum_cli.decoding.summarizer import Summarizer  # imports torch

__all__ = ["Summarizer", "UserError", "__version__", "summarize_files"]

"""Marking the test pairs that a model was trained on, for hypotheses that do not carry the flag."""

import logging
from contextlib import suppress
from pathlib import Path

from textsum_cli.errors import UserError
from textsum_cli.evaluation.examples import Example
lazy from textsum_cli.checkpoints.training_sources import TrainingSources, read_training_sources

log = logging.getLogger(__name__)

DEFAULT_MODEL_PATH = Path("checkpoints")  # the default of decode


class ContaminationCheck:
    """The training sources of `model_path`, or if it is None and `uses_default`, of the default."""

    def __init__(self, model_path: Path | None, uses_default: bool) -> None:
        self._model_path = model_path
        self.training_sources: TrainingSources | None = None
        if model_path:
            self.training_sources = read_training_sources(model_path)
            if self.training_sources is None:
                log.warning(
                    f"--model {model_path} is not a run that records its training sources, so the "
                    "test pairs that it was trained on cannot be counted."
                )
        elif uses_default and DEFAULT_MODEL_PATH.is_dir():
            with suppress(UserError):  # that run may be unrelated, and must not prevent scoring
                self.training_sources = read_training_sources(DEFAULT_MODEL_PATH)

    def mark_examples(self, examples: list[Example]) -> list[Example]:
        """Set `trained_on`. The default run never overrides the flags that decode wrote."""
        has_flags = any(example.trained_on is not None for example in examples)
        if (sources := self.training_sources) is None or (has_flags and not self._model_path):
            return examples
        if any(example.source is None for example in examples):
            if self._model_path:
                raise UserError("--model requires the sources. Specify them with --source.")
            return examples
        examples = [e._replace(trained_on=(e.source or "") in sources) for e in examples]
        if not self._model_path and any(example.trained_on for example in examples):
            log.info(
                f"Assuming that the summaries are from the run in {DEFAULT_MODEL_PATH}/. If they "
                "are not, specify their model with --model."
            )
        return examples

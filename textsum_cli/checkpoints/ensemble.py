"""Several stored models that decode as one."""

import logging
from collections.abc import Sequence
from pathlib import Path

from textsum_cli.checkpoints.checkpoint import ModelMetadata, ModelSource
from textsum_cli.checkpoints.loading import open_model
from textsum_cli.data.shards import PreprocessedDataset
from textsum_cli.errors import UserError
lazy from textsum_cli.kernels.runtime import Runtime
lazy from textsum_cli.models.base import Decoder
lazy from textsum_cli.models.ensemble import EnsembleDecoder

log = logging.getLogger(__name__)


def _check_same_vocabulary(first: ModelSource, member: ModelSource) -> None:
    expected, actual = first.vocab, member.vocab
    if not expected.has_same_base(actual) or (
        expected.tokens[expected.base_size :] != actual.tokens[actual.base_size :]
    ):
        raise UserError(
            f"The models of an ensemble must have one vocabulary, but {first.name} has "
            f"({expected}) and {member.name} has ({actual}). Train them on the same bin/, or "
            f"preprocess with --vocab {first.name}."
        )
    if (expected.prompt, expected.chat_config) != (actual.prompt, actual.chat_config):
        log.warning(
            f"{member.name} has another default prompt or chat template than {first.name}. All "
            f"models of the ensemble use those of {first.name}."
        )


class Ensemble(ModelMetadata):
    """It has the first member's decoding settings and data, and the lowest source limits."""

    def __init__(self, members: Sequence[ModelSource]) -> None:
        self.members, first = members, members[0]
        for member in members[1:]:
            _check_same_vocabulary(first, member)
        sentence_limits = filter(None, (member.max_source_sentences for member in members))
        super().__init__(
            first.vocab,
            min(member.max_source_length for member in members),
            first.decoding,
            min(sentence_limits, default=None),
        )
        self.name = f"the ensemble of {', '.join(str(member.name) for member in members)}"

    @property
    def fingerprint(self) -> str:
        return ",".join(member.fingerprint for member in self.members)

    def check_tokenizer_coverage(self, text: str, input_number: int | str) -> None:
        self.members[0].check_tokenizer_coverage(text, input_number)

    def check_language(self, language: str) -> None:
        for member in self.members:
            member.check_language(language)

    def open_training_data(self) -> PreprocessedDataset:
        return self.members[0].open_training_data()

    def load_decoder(self, runtime: Runtime) -> Decoder:
        return EnsembleDecoder([member.load_decoder(runtime) for member in self.members])


def open_models(
    models: Sequence[Path | ModelSource], language: str | None = None
) -> ModelSource | Ensemble:
    """Open one model as `open_model` does, or several as an ensemble."""
    members = [m if isinstance(m, ModelSource) else open_model(m, language) for m in models]
    if not members:
        raise UserError("The list of models is empty. Specify at least one.")
    return members[0] if len(members) == 1 else Ensemble(members)


def list_members(model: ModelSource | Ensemble) -> Sequence[ModelSource]:
    return model.members if isinstance(model, Ensemble) else [model]

"""An architecture and a searcher from outside textsum. docs/extending.md walks through them."""

from typing import Annotated

from torch import Tensor, nn

from textsum_cli.data.vocab import PAD, Vocabulary
from textsum_cli.models.base import Batch, Decoder, Model, Readout, Sources
from textsum_cli.results import Summary
from textsum_cli.search.base import Hypothesis
from textsum_cli.search.beam import Beam
from textsum_cli.settings import Settings, about
from textsum_cli.slots import Buffers, Capacity, StepScores


class GruOptions(Settings, frozen=True):
    width: Annotated[int, about("Width of the embeddings and the state.", ge=1)] = 64


class Gru(Model):
    """A GRU that starts from the mean of the source's embeddings."""

    Options = GruOptions

    def __init__(self, options: GruOptions, vocab: Vocabulary) -> None:
        super().__init__(options, vocab)
        self.embedding = nn.Embedding(len(vocab), options.width, padding_idx=PAD)
        self.gru = nn.GRU(options.width, options.width, batch_first=True)
        self.output = nn.Linear(options.width, len(vocab))

    def embed(self, ids: Tensor) -> Tensor:
        return self.embedding(self.known(ids))

    def start(self, sources: Sources) -> Tensor:
        return self.embed(sources.ids).sum(1) / (sources.ids != PAD).sum(1, keepdim=True)

    def read_out(self, batch: Batch) -> Readout:
        states, _ = self.gru(self.embed(batch.inputs), self.start(batch.sources)[None])
        token_mask = batch.targets != PAD
        return Readout(
            states[token_mask], self.output.weight, self.output.bias, batch.targets[token_mask]
        )

    def decoder(self) -> Decoder:
        return GruDecoder(self)


class GruDecoder(Decoder):
    def __init__(self, model: Gru) -> None:
        self._model = model
        self._logits = model.kernels.linear(model.output.weight, model.output.bias)

    def slot_bytes(self, capacity: Capacity) -> int:
        return 4 * capacity.beam * (self._model.vocab_size + self._model.options.width)

    def allocate(self, capacity: Capacity) -> None:
        shape = capacity.slots, capacity.beam, self._model.options.width
        self.fixed, self.running = {}, {"state": self._model.output.bias.new_zeros(shape)}

    def encode(self, sources: Sources) -> Buffers:
        return {"state": self._model.start(sources)}

    def step(self, tokens: Tensor, positions: Tensor, max_source_length: int) -> StepScores:
        state = self.running["state"]  # [slot, beam, width], changed in place
        inputs = self._model.embed(tokens.view(-1, 1))
        state.copy_(self._model.gru(inputs, state.flatten(0, 1)[None])[1].view_as(state))
        logits = self._logits(state)
        return StepScores(logits, self._model.kernels.log_normalizer(logits))


class Shortest(Beam):
    """Beam search that prefers the shortest of its finished summaries."""

    def results(self, slots: Tensor) -> list[list[Hypothesis]]:
        return self.finished(slots, self.beam)

    def rank(self, summaries: list[Summary]) -> list[Summary]:
        return sorted(summaries, key=lambda summary: len(summary.text))

"""Incremental decoding for the attention LSTM."""

import torch
from torch import Tensor

from textsum_cli.models.base import Decoder, Sources
from textsum_cli.models.copy import CopyHead, OutputLayer
from textsum_cli.models.lstm.cell import Cell
from textsum_cli.models.lstm.network import LstmNetwork
from textsum_cli.slots import Buffers, Capacity, StepScores, allocate_zeros


class LstmDecoder(Decoder):
    def __init__(self, model: LstmNetwork) -> None:
        self._model = model
        self._cell = Cell(model)
        self._combine_layer = model.kernels.linear(model.combine.weight, model.combine.bias)
        self._deep_layer = (
            model.kernels.linear(model.deep.weight, model.deep.bias) if model.deep else None
        )
        self._output_layer = OutputLayer(
            model.output_weight, model.output_bias, model.kernels, model.copy is not None
        )

    def slot_bytes(self, capacity: Capacity) -> int:
        options = self._model.options
        # Reference additive attention allocates two [beam, source, hidden] tensors.
        tensor_count = (
            1 + options.heads + 2 * capacity.beam if options.attention == "additive" else 1
        )
        elements_per_beam = self._model.vocab_size + 16 * (capacity.source + options.decoder_hidden)
        return 4 * (
            2 * options.hidden * capacity.source * tensor_count + capacity.beam * elements_per_beam
        )

    def allocate(self, capacity: Capacity) -> None:
        model, options = self._model, self._model.options
        slots, beam, source_length = capacity.slots, capacity.beam, capacity.source
        zeros = model.output_bias.new_zeros
        memory_buffers = ["memory", *(f"keys{i}" for i, head in enumerate(model.heads) if head.key)]
        shape, device = (slots, source_length, 2 * options.hidden), model.output_bias.device
        self.fixed = {name: allocate_zeros(*shape, device=device) for name in memory_buffers}
        self.fixed["lengths"] = zeros(slots, dtype=torch.long)
        self.running = {name: zeros(slots, beam, options.decoder_hidden) for name in "hc"}
        self.running |= {
            name: zeros(slots, beam, size)
            for name, size in model.get_extra_state_sizes(source_length).items()
        }
        if model.cues:
            model.cues.allocate(capacity, self.fixed, self.running)
        if model.copy:
            self.fixed |= CopyHead.allocate(capacity, device)
        self._compute_logits = self._output_layer.pack_for_capacity(capacity)

    def encode(self, sources: Sources) -> Buffers:
        model = self._model
        encoded = model.encode(sources) | (
            model.cues.build_index(sources.ids) if model.cues else {}
        )
        return encoded | (CopyHead.build_index(sources.ids) if model.copy else {})

    def step(self, tokens: Tensor, positions: Tensor, max_source_length: int) -> StepScores:
        model, fixed, running = self._model, self.fixed, self.running
        cues = model.cues.step(fixed, running, tokens, max_source_length) if model.cues else None
        previous_state = running | {
            name: buffer[..., :max_source_length]
            for name, buffer in running.items()
            if name == "attention_sum"
        }
        step_output, next_state = self._cell(
            model.embed(tokens),
            previous_state,
            model.create_memories(fixed, max_source_length),
            cues,
        )
        for name, value in next_state.items():
            previous_state[name].copy_(value)
        hidden, gate = model.compute_output(step_output, self._deep_layer, self._combine_layer)
        logits = self._compute_logits(hidden)
        normalizer = model.kernels.log_normalizer(logits)
        if model.copy and gate is not None:
            normalizer = model.copy.mix_distributions(
                gate, logits, normalizer, step_output.attention, fixed
            )
        return StepScores(logits, normalizer, step_output.attention, gate)

"""The packed weights and preallocated KV caches that both kinds of Transformer decode with."""

from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from textsum_cli.kernels.multihead import MultiHeadAttention
from textsum_cli.kernels.reference import Kernels
from textsum_cli.models.base import Decoder
from textsum_cli.models.copy import OutputLayer
from textsum_cli.models.transformer.network import TransformerNetwork
from textsum_cli.models.transformer.packed_weights import OUTPUT_LAYER, PackedWeights, load_weights
from textsum_cli.slots import Capacity, StepScores

_EXACT_LOGIT_COUNT = 32  # per row; the other tokens have little probability


class PackedDecoder(Decoder):
    _caches: MultiHeadAttention  # determines the layout of the caches

    def __init__(
        self,
        uninitialized_model: TransformerNetwork,
        read_tensor: Callable[[str], Tensor],
        kernels: Kernels,
        device: torch.device,
        cached_weights: PackedWeights | None = None,
    ) -> None:
        self.weights = weights = cached_weights or PackedWeights({}, {})
        self._model = model = uninitialized_model.eval()
        load_weights(model, weights, read_tensor, kernels, device)
        self._device, self.max_positions = device, model.max_positions
        self.supports_drafts = model.pointer is None  # span cues have no rollback
        if model.pointer:
            self._output = OutputLayer(model.output_weight, model.output_bias, kernels, True)
        # The logits of these models are small differences of large terms, which int8 rounds badly.
        self._refines_logits = kernels.quantized and model.options.is_decoder_only
        if not self._refines_logits:
            model.output = None  # only its packed copy is needed
            if not model.pointer:
                weights.tensors.pop("output", None)
        self._prepare_attention()

    @abstractmethod
    def _prepare_attention(self) -> None:
        """Create the attention kernels, and set `_caches`."""

    @abstractmethod
    def _score_rows(
        self, tokens: Tensor, positions: Tensor, row_positions: Tensor, max_source_length: int
    ) -> StepScores:
        """Score `tokens` [slot, row], whose `row_positions` are [slot, 1] or [slot, row]."""

    def slot_bytes(self, capacity: Capacity) -> int:
        options = self._model.options
        layer_bytes = self._caches.count_cache_bytes(
            capacity.source, capacity.beam * capacity.summary
        )
        return options.decoder_layers * layer_bytes + 4 * (
            capacity.beam * self._model.vocab_size + capacity.source * options.width
        )

    def allocate(self, capacity: Capacity) -> None:
        slots, beam, source_length, summary_length, _ = capacity
        device, caches = self._device, self._caches
        self.fixed = {"lengths": torch.zeros(slots, dtype=torch.long, device=device)}
        self.running = {"ancestors": self.fixed["lengths"].new_zeros(slots, beam, summary_length)}
        for i in range(self._model.options.decoder_layers):
            for name in (f"keys{i}", f"values{i}"):
                self.fixed[name] = caches.allocate_source_cache(slots, source_length, device)
            self.fixed[f"history{i}"] = caches.allocate_history_cache(
                slots, summary_length, beam, device
            )
        self._compute_logits = (
            self._output.pack_for_capacity(capacity)
            if self._model.pointer
            else self.weights.layers[OUTPUT_LAYER]
        )
        self._beam_indices = torch.arange(beam, device=device)[None, :, None]

    def _get_source_caches(self, layer_index: int) -> tuple[Tensor, Tensor]:
        return self.fixed[f"keys{layer_index}"], self.fixed[f"values{layer_index}"]

    def step(self, tokens: Tensor, positions: Tensor, max_source_length: int) -> StepScores:
        index = positions[:, None, None].expand(*tokens.shape, 1)
        self.running["ancestors"].scatter_(2, index, self._beam_indices.expand_as(index))
        return self._score_rows(tokens, positions, positions[:, None], max_source_length)

    def score_draft(self, tokens: Tensor, positions: Tensor, max_source_length: int) -> StepScores:
        row_positions = positions[:, None] + torch.arange(tokens.shape[1], device=self._device)
        if self.max_positions:
            row_positions = row_positions.clamp_max(self.max_positions - 1)
        return self._score_rows(tokens, positions, row_positions, max_source_length)

    def _compute_scores(self, hidden: Tensor) -> StepScores:
        model = self._model
        logits = self._compute_logits(hidden := model.scale_output(hidden))
        if self._refines_logits:
            _, ids = model.kernels.select_top_k(logits, min(_EXACT_LOGIT_COUNT, model.vocab_size))
            products = F.embedding(ids, model.output_weight).float().mul_(hidden[..., None, :])
            logits.scatter_(-1, ids, products.sum(-1).add_(model.output_bias[ids]))
        return StepScores(logits, model.kernels.log_normalizer(logits))

"""The reference implementation of every kernel, in torch operators that run on any device."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

from textsum_cli.kernels import pointer, search, token_rules
from textsum_cli.kernels.causal import CausalAttention, CausalConfig
from textsum_cli.kernels.multihead import MultiHeadAttention
from textsum_cli.kernels.search_state import BeamState, SampleState
from textsum_cli.kernels.transfer import copy_to_device

type Linear = Callable[[Tensor], Tensor]
type State = tuple[Tensor, Tensor]  # h and c, each [batch, hidden]


class Coverage(NamedTuple):
    """Adds `attention_sum[..., None] * weight` inside additive attention's tanh."""

    attention_sum: Tensor  # [row, query, source]
    weight: Tensor  # [width]


class NormParameters(NamedTuple):
    weight: Tensor
    bias: Tensor | None  # None selects RMS norm instead of layer norm
    epsilon: float


class FrozenLinear(NamedTuple):
    """A linear layer that is not trained. Neither function records gradients."""

    forward: Linear
    backward: Linear  # from the output's gradient to the input's


class AttentionMemory:
    """The keys and values of one attention head: one copy a document, for all of its queries.

    `keys` and `values` are [batch, source, width], of which the first `max_source_length`
    positions are used. With `v` the attention is additive, and otherwise a dot product. A call
    may cover only the first rows of the batch.
    """

    def __init__(
        self,
        keys: Tensor,
        values: Tensor,
        lengths: Tensor,
        v: Tensor | None,
        max_source_length: int,
    ) -> None:
        self.keys, self.values, self.lengths, self.v = keys, values, lengths, v
        self.max_source_length = max_source_length

    def get_padding_mask(self, row_count: int) -> Tensor:
        positions = torch.arange(self.max_source_length, device=self.keys.device)
        return positions >= self.lengths[:row_count, None]

    def compute_scores(self, queries: Tensor, coverage: Coverage | None = None) -> Tensor:
        """[row, query, width] -> [row, query, source] in fp32, with -inf over padding."""
        keys = self.keys[: len(queries), : self.max_source_length]
        if self.v is None:
            scores = queries.to(keys.dtype) @ keys.transpose(1, 2)
        else:
            activations = keys[:, None] + queries[:, :, None]
            if coverage:
                activations = activations + coverage.attention_sum[..., None] * coverage.weight
            scores = torch.tanh(activations) @ self.v
        return scores.float().masked_fill(self.get_padding_mask(len(queries))[:, None], -torch.inf)

    def read_values(self, weights: Tensor) -> Tensor:
        """[row, query, source] -> [row, query, width]. Padding must have finite values."""
        return weights.to(self.values.dtype) @ self.values[: len(weights), : self.max_source_length]

    def attend(
        self,
        queries: Tensor,
        cues: pointer.WeightedCues | None = None,
        key_bias: Tensor | None = None,
        coverage: Coverage | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the context [row, query, width] and the weights [row, query, source], in fp32.

        `key_bias` [row, source] is added to the scores of all queries.
        """
        scores, length = self.compute_scores(queries, coverage), self.max_source_length
        if cues:
            scores = scores + (cues.weights[..., None] * cues.flags[..., :length]).sum(2)
        if key_bias is not None:
            scores = scores + key_bias[:, None, :length]
        weights = scores.softmax(-1)
        return self.read_values(weights).float(), weights

    def read_continuation(self, cues: Tensor) -> Tensor:
        """Average the values at the positions that continue the summary; zero if there are none."""
        cues = cues[..., : self.max_source_length]
        weights = (cues[:, :, 0] + pointer.BIGRAM_WEIGHT * cues[:, :, 1]).masked_fill(
            self.get_padding_mask(len(cues))[:, None], 0
        )
        return self.read_values(weights / weights.sum(2, keepdim=True).clamp_min(1)).float()


class Replayer:
    """Runs the layers of a search step. A subclass may repeat an earlier step's kernel calls."""

    def run(
        self,
        function: Callable[..., tuple[Tensor, ...]],
        inputs: list[Tensor],
        buffer: Tensor,
        key: Hashable,
    ) -> tuple[Tensor, ...]:
        """Return `function(*inputs)`, which stays valid until the next call with `buffer`.

        `function` must be idempotent, and leave `inputs` unchanged. `inputs[0]` is [..., width].
        Besides them, it may depend on `key`, and on buffers that are replaced only with `buffer`.
        """
        return function(*inputs)


class Kernels:
    """`dtype` is that of GEMMs in decoding. Training follows autocast."""

    prefers_static_shapes = False  # whether training should pad its batches to a few shapes
    quantized = False  # whether `linear` rounds its weights to int8
    max_feed_forward_elements = 2**24  # a longer prompt passes through the feed-forward in chunks

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self.dtype = dtype

    @contextmanager
    def use_threads(self, thread_count: int) -> Iterator[None]:
        """Run CPU kernels from the calling thread on `thread_count` threads within the context."""
        previous_count = torch.get_num_threads()
        if thread_count == previous_count:
            yield
            return
        torch.set_num_threads(thread_count)
        try:
            yield
        finally:
            torch.set_num_threads(previous_count)

    def linear(self, weight: Tensor, bias: Tensor | None, upcast: bool = True) -> Linear:
        """Create a linear layer that is applied at many steps with unchanged weights.

        Without `upcast`, its output may have `dtype` instead of fp32.
        """
        if torch.is_grad_enabled():
            return lambda x: F.linear(x, weight, bias)
        weight, bias = weight.to(self.dtype), None if bias is None else bias.to(self.dtype)
        output_dtype = torch.float32 if upcast else self.dtype
        return lambda x: F.linear(x.to(self.dtype), weight, bias).to(output_dtype)

    def describe_packing(self) -> str | None:
        """Return what determines the layers of `linear`, or None if they are not worth caching."""
        return None

    def needs_sample_inputs(self, has_relu: bool) -> bool:
        """Return whether `create_calibrated_linear` is better than `linear` for such a model."""
        return False

    def create_calibrated_linear(
        self, weight: Tensor, bias: Tensor | None, sample_inputs: Tensor, is_sensitive: bool = False
    ) -> Linear:
        """Like `linear`, packed to suit inputs that resemble `sample_inputs`.

        `is_sensitive` asks for less rounding noise, at some cost in speed.
        """
        return self.linear(weight, bias)

    def apply_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Apply a linear layer whose weights are used once."""
        return F.linear(x, weight, bias)

    def apply_embedding(self, ids: Tensor, weight: Tensor, is_tied: bool) -> Tensor:
        """If `is_tied`, `weight` also receives a dense gradient from the output layer."""
        return F.embedding(ids, weight)

    def create_frozen_linear(self, weight: Tensor, bias: Tensor | None) -> FrozenLinear:
        """Prepare `weight` once, in the precision of decoding, for many training steps."""
        weight, bias = weight.to(self.dtype), None if bias is None else bias.to(self.dtype)
        return FrozenLinear(
            lambda x: F.linear(x.to(self.dtype), weight, bias), lambda grad: grad @ weight
        )

    def cast_gemm_input(self, x: Tensor) -> Tensor:
        """Convert `x` once if several layers from `linear` would each convert it."""
        return x

    def apply_gelu_linear(self, layer: Linear, x: Tensor) -> Tensor:
        """Compute gelu(layer(x))."""
        return self.apply_gelu(layer(x))

    def apply_relu_feed_forward(
        self, x: Tensor, up: Linear, down: Linear, dropout: float
    ) -> Tensor:
        """Compute down(dropout(relu(up(x))))."""
        x = up(x).relu_()
        return down(self.apply_dropout(x, dropout) if dropout else x)

    def create_memory(
        self,
        keys: Tensor,
        values: Tensor,
        lengths: Tensor,
        v: Tensor | None,
        max_source_length: int,
    ) -> AttentionMemory:
        return AttentionMemory(keys, values, lengths, v, max_source_length)

    def create_replayer(self) -> Replayer:
        return Replayer()

    def create_attention(self, head_count: int, head_dim: int, scale: float) -> MultiHeadAttention:
        return MultiHeadAttention(head_count, head_dim, scale, self.dtype)

    def create_causal_attention(self, config: CausalConfig) -> CausalAttention:
        caches = MultiHeadAttention(config.kv_head_count, config.head_dim, config.scale, self.dtype)
        return CausalAttention(config, caches)

    def apply_rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return F.rms_norm(x.float(), weight.shape, weight, epsilon)

    def apply_norm(self, x: Tensor, norm: NormParameters) -> Tensor:
        if norm.bias is None:
            return self.apply_rms_norm(x, norm.weight, norm.epsilon)
        return F.layer_norm(x, norm.weight.shape, *norm)

    def add_residual(self, residual: Tensor, update: Tensor, dropout: float) -> Tensor:
        """Compute residual + dropout(update). Without gradients, `update` may be overwritten."""
        if dropout:
            update = self.apply_dropout(update, dropout)
        is_writable = dropout or not torch.is_grad_enabled()
        if is_writable and update.dtype == residual.dtype:
            return update.add_(residual)
        return residual + update

    def add_and_normalize(
        self,
        residual: Tensor,
        update: Tensor,
        norm: NormParameters,
        dropout: float,
        is_post_norm: bool,
    ) -> tuple[Tensor, Tensor]:
        """Return the next residual, and the norm of `add_residual`'s sum as input for a GEMM.

        The next residual is that norm if `is_post_norm`, and otherwise the sum.
        """
        total = self.add_residual(residual, update, dropout)
        normalized = self.apply_norm(total, norm)
        return normalized if is_post_norm else total, normalized

    def apply_gelu(self, x: Tensor) -> Tensor:
        """May overwrite `x`."""
        return F.gelu(x)

    def apply_gated_silu(self, x: Tensor) -> Tensor:
        """[..., (gate | value), width] -> silu(gate) * value"""
        gate, value = x.chunk(2, -1)
        return F.silu(gate) * value

    def apply_dropout(self, x: Tensor, probability: float) -> Tensor:
        return F.dropout(x, probability)

    def run_lstm(
        self,
        layer: nn.LSTM,
        inputs: Tensor,
        input_indices: Tensor | None,
        lengths: Tensor,
        initial_state: State | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Run one layer over `inputs[input_indices]`, or over `inputs` [batch, time, width].

        Repeated tokens may share a row of `inputs`, which a tuned kernel projects only once.
        `initial_state` is for unidirectional layers. Returns the outputs [batch, time,
        directions * hidden], zero over padding, and the final cell states.
        """
        shape = inputs.shape[:2] if input_indices is None else input_indices.shape
        # torch's pack_padded_sequence would synchronize with the device twice.
        lengths, order = lengths.cpu().sort(descending=True, stable=True)
        is_active = torch.arange(int(lengths[0]))[:, None] < lengths
        steps, sorted_rows = is_active.nonzero().T
        flat_indices = copy_to_device(order[sorted_rows] * shape[1] + steps, inputs.device)
        order, inverse_order = copy_to_device(torch.stack([order, order.argsort()]), inputs.device)
        indices = flat_indices if input_indices is None else input_indices.flatten()[flat_indices]
        # No autocast: many processors have no bf16 LSTM, and cuDNN would use fp16.
        with torch.autocast(inputs.device.type, enabled=False):
            tokens = F.embedding(indices, inputs.flatten(0, -2).float())
            state = initial_state and tuple(part[None, order].float() for part in initial_state)
            packed, (_, cell) = layer(PackedSequence(tokens, is_active.sum(1)), state)
        outputs = packed.data.new_zeros(shape.numel(), packed.data.shape[1])
        outputs = outputs.index_copy(0, flat_indices, packed.data).unflatten(0, shape)
        return outputs, cell.transpose(0, 1).flatten(1)[inverse_order]

    def apply_lstm_cell(self, gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        """Return the new hidden and cell states from `gates`, in torch's order: i, f, g, o."""
        i, f, g, o = gates.float().chunk(4, -1)
        cell = torch.addcmul(f.sigmoid() * cell, i.sigmoid(), g.tanh())
        return o.sigmoid() * cell.tanh(), cell

    def compute_target_log_probs(
        self, hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor
    ) -> Tensor:
        """Return the output layer's log-softmax at each row's target."""
        return -F.cross_entropy(F.linear(hidden, weight, bias).float(), targets, reduction="none")

    def update_cues(
        self,
        cues: Tensor,
        source: Tensor,
        tokens: Tensor,
        folded_ids: Tensor,
        max_source_length: int,
    ) -> None:
        """Advance `cues` [slot, beam, cue, source] by `tokens` [slot, beam], in place.

        The table `folded_ids` folds the case of a token, and `source` is already folded.
        """
        pointer.update_cues(cues, source, tokens, folded_ids, max_source_length)

    def add_copy_probabilities(
        self,
        logits: Tensor,
        shift: Tensor,
        attention: Tensor,
        first_occurrences: Tensor,
        unique_ids: Tensor,
    ) -> None:
        """Add exp(`shift`) times the attention on each source token to exp(`logits`), in place.

        `shift` is [slot, beam]. The logit of PAD is undefined afterwards.
        """
        pointer.add_copy_probabilities(logits, shift, attention, first_occurrences, unique_ids)

    def apply_token_rules(
        self,
        logits: Tensor,
        normalizer: Tensor,
        tokens: Tensor,
        positions: Tensor,
        step_counts: Tensor,
        rules: token_rules.TokenRules,
    ) -> None:
        """Mask `logits` in place by the `rules` that match `tokens` up to `positions` [slot].

        `step_counts` [slot] are the remaining steps. If every continuation of a forced context is
        already masked, the cheapest one gets a probability of 1.
        """
        token_rules.apply_token_rules(logits, normalizer, tokens, positions, step_counts, rules)

    def log_normalizer(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(-1)

    def select_top_k(self, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return the `k` largest values along the last axis and their indices, in order."""
        values, indices = scores.topk(k)
        return values, indices

    def ban_tokens(
        self, logits: Tensor, state: BeamState, suppressed_ids: tuple[int, ...], ngram_size: int
    ) -> None:
        """Mask `suppressed_ids`, end tokens below min_length, and repeated n-grams, in place."""
        search.ban_tokens(logits, state, suppressed_ids, ngram_size)

    def select_candidates(
        self,
        logits: Tensor,
        tokens: Tensor,
        normalizer: Tensor,
        state: BeamState,
        rules: search.SearchRules,
        count: int,
    ) -> search.Candidates:
        """Return each slot's best `count` continuations, from the `select_top_k` of its rows."""
        return search.select_candidates(logits, tokens, normalizer, state, rules, count)

    def select_transitions(
        self, logits: Tensor, normalizer: Tensor, state: BeamState
    ) -> search.Candidates:
        """Return the best transition into each beam, whose index is its window of tokens.

        Beam i and token t lead to beam (i * vocab_size + t) % beam.
        """
        return search.select_transitions(logits, normalizer, state)

    def update_beams(
        self, candidates: search.Candidates, state: BeamState, rules: search.SearchRules
    ) -> Tensor:
        """Store the `candidates` that end, continue with the others, and return their parents.

        It may overwrite `candidates`. In a done slot, only the finished hypotheses are defined.
        """
        return search.update_beams(candidates, state, rules)

    def update_samples(
        self,
        logits: Tensor,
        tokens: Tensor | None,
        normalizer: Tensor,
        state: SampleState,
        rules: search.SearchRules,
        temperature: float,
        top_p: float,
    ) -> None:
        """Extend each row by a sampled token, and store the rows that end.

        With `tokens`, `logits` are theirs, in descending order. `top_p` below 1 requires that.
        """
        search.update_samples(logits, tokens, normalizer, state, rules, temperature, top_p)

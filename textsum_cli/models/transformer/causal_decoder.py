"""Incremental decoding for a decoder-only Transformer, whose source is its prompt.

`admit` caches the prompt's keys and values. The first step then reads the prompt's last token in
place of BOS, so that searchers treat this model like any other.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from textsum_cli.kernels.causal import DecodeContext, LayerCache
from textsum_cli.kernels.ragged import RaggedLayout
from textsum_cli.kernels.transfer import copy_to_device
from textsum_cli.models.base import Sources
from textsum_cli.models.transformer.packed_decoder import PackedDecoder
from textsum_cli.slots import Buffers, Capacity, StepScores, fill_slots

PREFILL_CHUNK_SIZE = 2048  # tokens; bounds the activations of a long prompt


class _Chunk(NamedTuple):
    """Consecutive new tokens, which pass through a layer together."""

    rows: slice
    layout: RaggedLayout
    kv_layout: RaggedLayout  # of these tokens and all earlier ones
    kv_count: int


def _split_into_chunks(
    layout: RaggedLayout, kv_layout: RaggedLayout, device: torch.device
) -> list[_Chunk]:
    """Split a single long prompt. The engine already bounds the size of a batch of several."""
    count, kv_count = int(layout.lengths.sum()), int(kv_layout.lengths.sum())
    if len(layout.lengths) > 1 or count <= PREFILL_CHUNK_SIZE:
        return [_Chunk(slice(None), layout, kv_layout, kv_count)]
    chunks = []
    for start in range(0, count, PREFILL_CHUNK_SIZE):
        end = min(start + PREFILL_CHUNK_SIZE, count)
        kv_end = kv_count - count + end
        layouts = (RaggedLayout(torch.tensor([n]), device) for n in (end - start, kv_end))
        chunks.append(_Chunk(slice(start, end), next(layouts), next(layouts), kv_end))
    return chunks


class CausalDecoder(PackedDecoder):
    cpu_hypothesis_count = 32  # enough for compute-bound GEMMs, and each prompt's cache is large
    max_encoder_tokens = 1024

    def _prepare_attention(self) -> None:
        self._attention = self._model.create_causal_attention()
        self._caches = self._attention.caches
        # A step reads the weights once and every slot's cache, so larger caches save little.
        options = self._model.options
        layer_weight_count = options.width * (3 * options.feed_forward + 3 * options.width)
        self.cpu_memory_budget = max(2**29, 2 * options.decoder_layers * layer_weight_count)

    @cached_property
    def _prefix_kv(self) -> list[Tensor]:
        """Each layer's keys and values for `shared_prefix`."""
        layer_kv: list[Tensor] = []
        self._prefill([self.shared_prefix], lambda _, kv, __: layer_kv.append(kv), False)
        return layer_kv

    def allocate(self, capacity: Capacity) -> None:
        super().allocate(capacity)
        self.fixed["last_tokens"] = torch.zeros_like(self.fixed["lengths"])
        # Moves the rotary frequencies to the device, so that no step has to.
        self._model.decoder_stack.compute_rotation(self.fixed["lengths"])

    def encode(self, sources: Sources) -> Buffers:
        assert sources.cpu_ids is not None
        return {"ids": sources.cpu_ids, "lengths": sources.lengths}

    def admit(self, slots: Tensor, encoded: Buffers) -> None:
        lengths = encoded["lengths"] - 1
        last_tokens = encoded["ids"].gather(1, lengths[:, None])[:, 0]
        for name, values in (("lengths", lengths), ("last_tokens", last_tokens)):
            self.fixed[name].index_copy_(0, slots, copy_to_device(values, self._device))
        fill_slots(self.running, slots, {})

        def store_kv(index: int, kv: Tensor, layout: RaggedLayout) -> None:
            self._caches.store_source_kv(kv, layout, slots, *self._get_source_caches(index))

        rows = zip(encoded["ids"].numpy(), encoded["lengths"].tolist(), strict=True)
        self._prefill([ids[:length] for ids, length in rows], store_kv, True)

    def _prefill(
        self,
        prompts: list[np.ndarray],
        store_kv: Callable[[int, Tensor, RaggedLayout], None],
        reuses_prefix: bool,
    ) -> None:
        """Pass each layer's keys and values for `prompts` to `store_kv`, with the layer's index."""
        model, attention, stack = self._model, self._attention, self._model.decoder_stack
        prefix_length = len(self.shared_prefix) if reuses_prefix else 0
        lengths = torch.tensor([len(ids) for ids in prompts])
        skipped_counts = torch.tensor([prefix_length * self._has_prefix(ids) for ids in prompts])
        layout = kv_layout = RaggedLayout(lengths, self._device)
        ids, positions = self._copy_to_device(np.concatenate(prompts)), kv_layout.positions
        kv_indices = None
        if skipped_counts.any():
            layout = RaggedLayout(lengths - skipped_counts, self._device)
            new_indices, kv_indices = map(
                self._copy_to_device, _index_tokens(lengths, skipped_counts, prefix_length)
            )
            ids, positions = ids[new_indices], positions[new_indices]
        chunks = _split_into_chunks(layout, kv_layout, self._device)
        rotation, kv = stack.compute_rotation(positions), torch.empty(0)

        def project_kv(index: int, chunk: _Chunk, qkv: Tensor) -> Tensor:
            """Extend `kv` to the end of `chunk`, and return the chunk's queries."""
            nonlocal kv
            q, new_kv = attention.rotate_and_split(qkv, rotation[chunk.rows])
            if chunk is not chunks[0]:
                kv = torch.cat([kv, new_kv])
            elif kv_indices is not None:
                kv = torch.cat([self._prefix_kv[index], new_kv])[kv_indices[: chunk.kv_count]]
            else:
                kv = new_kv
            if chunk is chunks[-1]:
                store_kv(index, kv, kv_layout)
            return q

        def attend_to_prompt(index: int, chunk: _Chunk, qkv: Tensor) -> Tensor:
            q = project_kv(index, chunk, qkv)
            return attention.compute_attention(q, chunk.layout, kv, chunk.kv_layout, 0.0)

        streams = [stack.prepare_input(model.embed(ids[c.rows]), positions[c.rows]) for c in chunks]
        for index, layer in enumerate(stack.layers):
            for i, chunk in enumerate(chunks):
                if index < len(stack.layers) - 1:
                    streams[i] = layer(streams[i], partial(attend_to_prompt, index, chunk))
                else:  # the last layer's output would be unused
                    project_kv(index, chunk, layer.project_input(streams[i]))

    def _has_prefix(self, ids: np.ndarray) -> bool:
        """Whether `ids` consists of `shared_prefix` and at least one more token."""
        return np.array_equal(ids[:-1][: len(self.shared_prefix)], self.shared_prefix)

    def _copy_to_device(self, values: np.ndarray) -> Tensor:
        return copy_to_device(torch.from_numpy(values).long(), self._device)

    def _score_rows(
        self, tokens: Tensor, positions: Tensor, row_positions: Tensor, max_source_length: int
    ) -> StepScores:
        model, fixed, attention = self._model, self.fixed, self._attention
        stack, lengths = model.decoder_stack, fixed["lengths"]
        tokens = torch.where(row_positions == 0, fixed["last_tokens"][:, None], tokens)
        rotation = stack.compute_rotation((lengths[:, None] + row_positions).expand_as(tokens))
        context = DecodeContext(lengths, max_source_length, self.running["ancestors"], positions)

        def attend_to_caches(index: int, qkv: Tensor) -> Tensor:
            cache = LayerCache(*self._get_source_caches(index), fixed[f"history{index}"])
            q, kv = attention.rotate_and_split(qkv, rotation)
            return attention.decode_attention(q, kv, cache, context)

        stream = stack.prepare_input(model.embed(tokens), row_positions)
        for index, layer in enumerate(stack.layers):
            stream = layer(stream, partial(attend_to_caches, index))
        return self._compute_scores(stack.finalize_output(stream))


def _index_tokens(
    lengths: Tensor, skipped_counts: Tensor, prefix_length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the new tokens, and each token's index in [prefix; new]."""
    positions = np.concatenate([np.arange(length) for length in lengths.tolist()])
    is_new = positions >= skipped_counts.repeat_interleave(lengths).numpy()
    return np.flatnonzero(is_new), np.where(is_new, prefix_length + is_new.cumsum() - 1, positions)

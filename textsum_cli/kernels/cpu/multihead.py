"""Multi-head attention with a fused softmax, parallelized over (document, head) tasks.

qkv, one token   | q: head 0 | head 1 | ... | k: head 0 | ... | v: head 0 | ... |
source cache     [slot, head, keys or values packed by `attention_head`]
history cache    [slot, head, position, beam, (key, value), head_dim]
"""

import torch
from numba import prange
from torch import Tensor

from textsum_cli.kernels.cpu.arrays import (
    Array,
    allocate_cache,
    allocate_floats,
    to_numpy,
    view_cache,
)
from textsum_cli.kernels.cpu.attention_head import (
    QUERY_BLOCK_SIZE,
    attend_to_head,
    get_packed_head_size,
    get_scratch_size,
    pack_kv,
    pad_bias_table,
    pad_length,
)
from textsum_cli.kernels.cpu.dropout import generate_seed
from textsum_cli.kernels.cpu.history_attention import run_history_attention
from textsum_cli.kernels.cpu.int8_microkernels import GROUP_SIZE
from textsum_cli.kernels.cpu.multihead_training import AttentionConfig, AttentionFunction
from textsum_cli.kernels.cpu.replay import run_kernel
from textsum_cli.kernels.cpu.simd import (
    get_pointer,
    jit_parallel,
)
from textsum_cli.kernels.multihead import MultiHeadAttention
from textsum_cli.kernels.ragged import RaggedLayout


@jit_parallel
def _run_self_attention(
    qkv: Array,
    lengths: Array,
    row_offsets: Array,
    zero_distance: int,
    bias_table: Array,
    scale: float,
    kv: Array,
    scratch: Array,
    output: Array,
) -> None:
    """Compute non-causal self-attention. `kv` and `scratch` have one row per thread."""
    head_count, head_dim = output.shape[1], output.shape[2]
    inner_size = head_count * head_dim
    for thread in prange(len(kv)):
        keys = get_pointer(kv, thread * 2 * kv.shape[2])
        head_kv = keys, get_pointer(keys, kv.shape[2])
        thread_scratch = get_pointer(scratch, thread * scratch.shape[1])
        for task in range(thread, len(lengths) * head_count, len(kv)):
            length, start, head = (
                lengths[task // head_count],
                row_offsets[task // head_count],
                task % head_count,
            )
            q = get_pointer(qkv, start * 3 * inner_size + head * head_dim)
            pack_kv(
                get_pointer(q, inner_size),
                get_pointer(q, 2 * inner_size),
                3 * inner_size,
                length,
                head_dim,
                head_kv,
                thread_scratch,
            )
            for first_query in range(0, length, QUERY_BLOCK_SIZE):
                queries = (
                    get_pointer(q, first_query * 3 * inner_size),
                    3 * inner_size,
                    min(QUERY_BLOCK_SIZE, length - first_query),
                )
                bias = (
                    get_pointer(
                        bias_table, head * bias_table.shape[1] + zero_distance - first_query
                    ),
                    len(bias_table) > 0,
                )
                result = (
                    get_pointer(output, (start + first_query) * inner_size + head * head_dim),
                    inner_size,
                )
                attend_to_head(
                    queries, head_kv, length, head_dim, scale, bias, thread_scratch, result
                )


@jit_parallel
def _pack_source_kv(
    kv: Array,
    lengths: Array,
    row_offsets: Array,
    slots: Array,
    keys: Array,
    values: Array,
    scratch: Array,
) -> None:
    head_count, head_stride, inner_size = keys.shape[1], keys.shape[2], kv.shape[1] // 2
    head_dim = inner_size // head_count
    for thread in prange(len(scratch)):
        thread_scratch = get_pointer(scratch, thread * scratch.shape[1])
        for task in range(thread, len(lengths) * head_count, len(scratch)):
            row, head = task // head_count, task % head_count
            k = get_pointer(kv, row_offsets[row] * 2 * inner_size + head * head_dim)
            offset = (slots[row] * head_count + head) * head_stride
            head_kv = get_pointer(keys, offset), get_pointer(values, offset)
            pack_kv(
                k,
                get_pointer(k, inner_size),
                2 * inner_size,
                lengths[row],
                head_dim,
                head_kv,
                thread_scratch,
            )


@jit_parallel
def _run_cross_attention(
    q: Array,
    keys: Array,
    values: Array,
    lengths: Array,
    max_length: int,
    scale: float,
    scratch: Array,
    output: Array,
) -> None:
    (slot_count, beam_size, inner_size), head_count, head_stride = (
        q.shape,
        keys.shape[1],
        keys.shape[2],
    )
    head_dim = inner_size // head_count
    for thread in prange(len(scratch)):
        thread_scratch = get_pointer(scratch, thread * scratch.shape[1])
        for task in range(thread, slot_count * head_count, len(scratch)):
            head_kv = get_pointer(keys, task * head_stride), get_pointer(values, task * head_stride)
            slot, head = task // head_count, task % head_count
            length = min(max(lengths[slot], 1), max_length)  # an idle slot's length is arbitrary
            for first_query in range(0, beam_size, QUERY_BLOCK_SIZE):
                offset = (slot * beam_size + first_query) * inner_size + head * head_dim
                queries = (
                    get_pointer(q, offset),
                    inner_size,
                    min(QUERY_BLOCK_SIZE, beam_size - first_query),
                )
                result = get_pointer(output, offset), inner_size
                attend_to_head(
                    queries,
                    head_kv,
                    length,
                    head_dim,
                    scale,
                    (thread_scratch, False),
                    thread_scratch,
                    result,
                )


def _get_rows(layout: RaggedLayout) -> tuple[Array, Array]:
    """Return the rows' lengths and offsets. In a kernel, `cumsum` would take long to compile."""
    lengths = to_numpy(layout.lengths)
    return lengths, lengths.cumsum() - lengths


class CpuMultiHeadAttention(MultiHeadAttention):
    def __init__(
        self, head_count: int, head_dim: int, scale: float, dtype: torch.dtype, quantized: bool
    ) -> None:
        super().__init__(head_count, head_dim, scale, dtype)
        self._is_int8 = quantized and head_dim % GROUP_SIZE == 0

    def _allocate_scratch(self, length: int) -> Array:
        size = get_scratch_size(pad_length(length), self.head_dim)
        return allocate_floats(torch.get_num_threads(), size)

    def _allocate_packed_kv(self, dtype: torch.dtype, *shape: int, length: int) -> Tensor:
        size = get_packed_head_size(length, self.head_dim, self._is_int8)
        return allocate_cache(*shape, size, dtype=torch.uint8 if self._is_int8 else dtype)

    def allocate_source_cache(self, slots: int, length: int, device: torch.device) -> Tensor:
        return self._allocate_packed_kv(self.dtype, slots, self.head_count, length=length)

    def allocate_history_cache(
        self, slots: int, length: int, beam: int, device: torch.device
    ) -> Tensor:
        return allocate_cache(
            slots, self.head_count, length, beam, 2, self.head_dim, dtype=self.dtype
        )

    def _apply_with_gradients(
        self,
        q: Tensor,
        kv: Tensor | None,
        table: Tensor | None,
        layout: RaggedLayout,
        source: RaggedLayout,
        causal: bool,
        dropout: float,
    ) -> Tensor:
        lengths = to_numpy(torch.stack([layout.lengths, source.lengths]))
        config = AttentionConfig(
            self.head_count,
            self.head_dim,
            self.scale,
            causal,
            dropout,
            generate_seed() if dropout else 0,
        )
        return AttentionFunction.apply(q, kv, table, lengths, config)

    def compute_cross_attention(
        self,
        q: Tensor,
        layout: RaggedLayout,
        kv: Tensor,
        source: RaggedLayout,
        dropout: float,
    ) -> Tensor:
        return self._apply_with_gradients(q, kv, None, layout, source, False, dropout)

    def compute_self_attention(
        self,
        qkv: Tensor,
        layout: RaggedLayout,
        table: Tensor | None,
        causal: bool,
        dropout: float,
    ) -> Tensor:
        if causal or dropout or torch.is_grad_enabled():
            return self._apply_with_gradients(qkv, None, table, layout, layout, causal, dropout)
        output, scratch = (
            torch.empty(len(qkv), self.head_count, self.head_dim),
            self._allocate_scratch(layout.max_length),
        )
        kv = self._allocate_packed_kv(
            torch.float32, len(scratch), 2, length=layout.max_length
        ).numpy()
        _run_self_attention(
            to_numpy(qkv),
            *_get_rows(layout),
            layout.max_length - 1,
            pad_bias_table(table),
            self.scale,
            kv,
            scratch,
            output.numpy(),
        )
        return output.flatten(1)

    def store_source_kv(
        self, kv: Tensor, source: RaggedLayout, slots: Tensor, keys: Tensor, values: Tensor
    ) -> None:
        _pack_source_kv(
            to_numpy(kv),
            *_get_rows(source),
            to_numpy(slots),
            view_cache(keys),
            view_cache(values),
            self._allocate_scratch(source.max_length),
        )

    def decode_cross_attention(
        self, q: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, max_source_length: int
    ) -> Tensor:
        output, scratch = allocate_floats(*q.shape), self._allocate_scratch(max_source_length)
        run_kernel(
            _run_cross_attention,
            to_numpy(q),
            view_cache(keys),
            view_cache(values),
            to_numpy(lengths),
            max_source_length,
            self.scale,
            scratch,
            output,
        )
        return torch.from_numpy(output)

    def decode_self_attention(
        self,
        qkv: Tensor,
        cache: Tensor,
        ancestors: Tensor,
        positions: Tensor,
        table: Tensor | None,
    ) -> Tensor:
        output = allocate_floats(*qkv.shape[:2], self.head_count * self.head_dim)
        run_kernel(
            run_history_attention,
            to_numpy(qkv),
            view_cache(cache),
            to_numpy(ancestors),
            to_numpy(positions),
            pad_bias_table(table),
            self.scale,
            self._allocate_scratch(cache.shape[2]),
            output,
        )
        return torch.from_numpy(output)

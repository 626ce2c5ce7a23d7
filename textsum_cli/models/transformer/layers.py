"""The Transformer's layers and stacks, which operate on unpadded [token, hidden] tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from textsum_cli.kernels.reference import Kernels, NormParameters
from textsum_cli.kernels.transfer import copy_to_device
from textsum_cli.models.linear import Affine
from textsum_cli.models.transformer.options import TransformerOptions
from textsum_cli.models.transformer.positions import (
    compute_relative_buckets,
    compute_rotary_frequencies,
    compute_sinusoids,
)
from textsum_cli.settings import MAX_SOURCE_TOKENS

type TensorFunction = Callable[[Tensor], Tensor]
# The residual, and a second tensor that lets one kernel do each addition with the following norm.
# With pre-norm it is a sublayer's output that has yet to be added; with post-norm, the residual in
# the dtype of GEMMs. It is None before the first sublayer.
type ResidualStream = tuple[Tensor, Tensor | None]
_MAX_INITIAL_OFFSET = 1024  # buckets beyond this offset are initialized to the minimum bias


def create_empty_parameter(*shape: int) -> nn.Parameter:
    """Create a parameter that uses no physical memory until it is written."""
    return nn.Parameter(torch.empty(shape))


class TransformerModule(nn.Module):
    """Bypasses nn.Module's hook checks, which slow single-document decoding by several percent."""

    kernels = Kernels()  # overridden per instance by `Model.set_kernels`

    def __init__(self, options: TransformerOptions) -> None:
        super().__init__()
        self.options = options

    def __call__(self, *arguments: Any) -> Any:
        return self.forward(*arguments)

    def apply_dropout(self, x: Tensor, probability: float) -> Tensor:
        return self.kernels.apply_dropout(x, probability) if self.training and probability else x


class Norm(TransformerModule):
    def __init__(self, options: TransformerOptions, is_per_head: bool = False) -> None:
        super().__init__(options)
        self.weight = create_empty_parameter(options.head_width if is_per_head else options.width)
        has_bias = options.norm_type == "layer" and not is_per_head
        self.bias = create_empty_parameter(options.width) if has_bias else None

    def get_parameters(self) -> NormParameters:
        return NormParameters(self.weight, self.bias, self.options.norm_epsilon)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.apply_norm(x, self.get_parameters())


class Layer(TransformerModule):
    """One Transformer layer. The caller passes the attention functions of training or search."""

    def __init__(self, options: TransformerOptions, has_cross_attention: bool) -> None:
        super().__init__(options)
        create_linear = partial(Affine, bias=options.bias, skip_init=True)
        attention_size = options.heads * options.head_width
        kv_head_count = options.kv_heads or options.heads
        self._head_counts = [options.heads, kv_head_count, kv_head_count]
        self.qkv = create_linear(
            options.width,
            sum(self._head_counts) * options.head_width,
            bias=options.bias or options.qkv_bias,
        )
        self.out = create_linear(attention_size, options.width)
        is_gated = options.activation.startswith("gated-")
        self.up = create_linear(
            options.width, 2 * options.feed_forward if is_gated else options.feed_forward
        )
        self.down = create_linear(options.feed_forward, options.width)
        self.self_norm, self.feed_norm = Norm(options), Norm(options)
        if options.qk_norm:
            self.q_norm, self.k_norm = Norm(options, True), Norm(options, True)
        if has_cross_attention:
            self.cross_q, self.cross_out = (
                create_linear(options.width, attention_size),
                create_linear(attention_size, options.width),
            )
            self.cross_kv, self.cross_norm = (
                create_linear(options.width, 2 * attention_size),
                Norm(options),
            )

    def forward(
        self,
        stream: ResidualStream,
        self_attention: TensorFunction,
        cross_attention: TensorFunction | None = None,
    ) -> ResidualStream:
        stream = self._apply_sublayer(
            stream, self.self_norm, lambda h: self.out(self_attention(self._project_qkv(h)))
        )
        if cross_attention:
            stream = self._apply_sublayer(
                stream, self.cross_norm, lambda h: self.cross_out(cross_attention(self.cross_q(h)))
            )
        return self._apply_sublayer(stream, self.feed_norm, self._apply_feed_forward)

    def project_input(self, stream: ResidualStream) -> Tensor:
        """Return only the argument that `forward` passes to `self_attention`, with pre-norm."""
        return cast(Tensor, self._apply_sublayer(stream, self.self_norm, self._project_qkv)[1])

    def _project_qkv(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x)
        if not self.options.qk_norm:
            return qkv
        q, k, v = qkv.unflatten(-1, (-1, self.options.head_width)).split(self._head_counts, -2)
        return torch.cat([self.q_norm(q), self.k_norm(k), v], -2).flatten(-2).to(qkv.dtype)

    def _apply_sublayer(
        self, stream: ResidualStream, norm: Norm, sublayer: TensorFunction
    ) -> ResidualStream:
        (residual, carried), add_and_normalize = stream, self.kernels.add_and_normalize
        dropout = self.options.dropout if self.training else 0.0
        if self.options.norm_position == "post":
            update = sublayer(residual if carried is None else carried)
            return add_and_normalize(residual, update, norm.get_parameters(), dropout, True)
        if carried is None:
            return residual, sublayer(norm(residual))
        residual, x = add_and_normalize(residual, carried, norm.get_parameters(), dropout, False)
        return residual, sublayer(x)

    def _apply_feed_forward(self, x: Tensor) -> Tensor:
        if self.options.is_decoder_only and not torch.is_grad_enabled():
            max_rows = self.kernels.max_feed_forward_elements // (2 * self.options.feed_forward)
            if len(x) > max_rows:
                return torch.cat([self._apply_feed_forward(rows) for rows in x.split(max_rows)])
        if self.options.activation == "gated-silu":
            x = self.kernels.apply_gated_silu(self.up(x))
        elif self.options.activation == "silu":
            x = F.silu(self.up(x))
        elif self.options.activation == "gated-gelu":
            gate, value = self.up(x).chunk(2, -1)
            x = F.gelu(gate.contiguous(), approximate="tanh") * value
        elif self.options.activation == "gelu":
            x = self.kernels.apply_gelu_linear(self.up, x)
        else:
            dropout = self.options.activation_dropout if self.training else 0.0
            return self.kernels.apply_relu_feed_forward(x, self.up, self.down, dropout)
        return self.down(self.apply_dropout(x, self.options.activation_dropout))


class Stack(TransformerModule):
    """The encoder's or the decoder's layers, with their position encoding and norms."""

    def __init__(self, options: TransformerOptions, causal: bool) -> None:
        super().__init__(options)
        self.causal = causal
        layer_count = options.decoder_layers if causal else options.encoder_layers
        has_cross_attention = causal and not options.is_decoder_only
        self.layers: Any = nn.ModuleList(
            Layer(options, has_cross_attention) for _ in range(layer_count)
        )
        # Checkpoints store a stack's only norm under the key `norm`, whether it is the embedding
        # norm or the final norm. `embedding_norm` exists only if the stack has both.
        self.norm = Norm(options) if options.embedding_norm or options.final_norm else None
        self.embedding_norm = (
            Norm(options) if options.embedding_norm and options.final_norm else None
        )
        if options.position_encoding == "learned":
            self.positions = create_empty_parameter(options.max_positions, options.width)
        elif options.position_encoding == "relative":
            self.positions = create_empty_parameter(options.buckets, options.heads)
        elif options.position_encoding == "rotary":
            with torch.device("cpu"):  # also in a model on the meta device
                self._frequencies = compute_rotary_frequencies(options)
        # Computed on the CPU, because a GPU's logarithm can round differently at a bucket's edge.
        # Larger distances are all in the last bucket.
        max_offset = min(options.max_distance, MAX_SOURCE_TOKENS)
        offsets = torch.arange(-max_offset, max_offset + 1, device="cpu")
        self._buckets = compute_relative_buckets(
            offsets, options.buckets, options.max_distance, causal
        )

    def initialize_positions(self) -> None:
        """Initialize relative biases to favour adjacent tokens, which speeds up convergence."""
        if self.options.position_encoding == "learned":
            self.positions.normal_(std=0.1)
        if self.options.position_encoding != "relative":
            return
        options, heads = self.options, torch.arange(self.options.heads)
        offsets = torch.arange(-_MAX_INITIAL_OFFSET, 1 if self.causal else _MAX_INITIAL_OFFSET + 1)
        peak_offsets = torch.where(heads % 2 == 0, -1, 0 if self.causal else 1)
        slopes = 4 / 3.0 ** (heads if self.causal else heads // 2)  # later heads decay more slowly
        biases = (-slopes * (offsets[:, None] - peak_offsets).abs()).clamp_min(-8)
        buckets = compute_relative_buckets(
            offsets, options.buckets, options.max_distance, self.causal
        )
        self.positions.fill_(-8).scatter_reduce_(
            0, buckets[:, None].expand_as(biases), biases, "amax"
        )

    def prepare_input(self, embedded: Tensor, positions: Tensor) -> ResidualStream:
        if self.options.scale_embeddings:
            embedded = embedded * self.options.width**0.5
        if self.options.position_encoding == "learned":
            embedded = embedded + F.embedding(positions, self.positions)
        elif self.options.position_encoding == "sinusoidal":
            embedded = embedded + compute_sinusoids(positions, self.options.width)
        if self.options.embedding_norm and (norm := self.embedding_norm or self.norm):
            embedded = norm(embedded)
        return self.apply_dropout(embedded, self.options.dropout), None

    def finalize_output(self, stream: ResidualStream) -> Tensor:
        x, carried = stream
        if self.options.norm_position == "pre" and carried is not None:
            dropout = self.options.dropout if self.training else 0.0
            x = self.kernels.add_residual(x, carried, dropout)
        norm = self.norm if self.options.final_norm else None
        return self.apply_dropout(norm(x), self.options.dropout) if norm else x

    def compute_rotation(self, positions: Tensor) -> Tensor:
        """Return [..., (cos | sin), head_dim / 2] for rotary positions."""
        self._frequencies = copy_to_device(self._frequencies, positions.device)
        angles = positions[..., None] * self._frequencies
        return torch.stack([angles.cos(), angles.sin()], -2) * self.options.rotary_amplitude

    def compute_bias_table(self, min_offset: int, max_offset: int) -> Tensor | None:
        """Return the relative biases [head, offset]; an offset is key minus query position."""
        if self.options.position_encoding != "relative":
            return None
        self._buckets = buckets = copy_to_device(self._buckets, self.positions.device)
        center = len(buckets) // 2
        offsets = torch.arange(center + min_offset, center + max_offset + 1, device=buckets.device)
        return F.embedding(buckets[offsets.clamp(0, 2 * center)], self.positions).t().contiguous()

"""Low-rank adapters (LoRA, Hu et al. 2022) for the Transformer's projections.

Each part of a fused projection has its own adapter, as if it were a separate layer:

        weight [N, K]              lora_b.i [N_i, rank]      lora_a [part, rank, K]
      q | frozen |                        | B0 |                  | A0 |
      k | frozen |  +  alpha / rank  *    | B1 |        @         | A1 |
      v | frozen |                        | B2 |                  | A2 |

The rows of tokens that were added to the vocabulary are trained in full, as `added_rows.TABLE`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from textsum_cli.data.vocab import Vocabulary
from textsum_cli.kernels.reference import FrozenLinear
from textsum_cli.kernels.runtime import Runtime
from textsum_cli.models.base import Batch, Readout
from textsum_cli.models.transformer.model import Transformer
from textsum_cli.models.transformer.network import is_projection
from textsum_cli.models.transformer.options import TransformerOptions
from textsum_cli.models.transformer.packed_weights import check_tensor_shape

VOCABULARY_TABLES = ("embedding", "output", "output_bias")
ADDED_ROWS_PREFIX = "added_rows."


def _disable_autocast(device_type: str) -> AbstractContextManager[object]:
    is_available = torch.amp.is_autocast_available(device_type)
    return torch.autocast(device_type, enabled=False) if is_available else nullcontext()


class _AdaptedLinearFunction(torch.autograd.Function):
    """Adds each low-rank product in place, and forms no gradient of the frozen weight."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, frozen: FrozenLinear, scale: float, lora_a: Tensor, *lora_b: Tensor
    ) -> Tensor:
        with _disable_autocast(x.device.type):
            output = frozen.forward(x)
            x, a, *b = (tensor.to(output.dtype) for tensor in (x, lora_a.flatten(0, 1), *lora_b))
            hidden = (x @ a.t()).mul_(scale)
            for output_part, hidden_part, b_part in _split_parts(output, hidden, b):
                output_part.addmm_(hidden_part, b_part.t())
        ctx.save_for_backward(x, hidden, a, *b)
        ctx.frozen, ctx.scale = frozen, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, hidden, a, *b = ctx.saved_tensors
        parts = _split_parts(grad, hidden, b)
        d_hidden = torch.cat([grad_part @ b_part for grad_part, _, b_part in parts], 1)
        d_hidden.mul_(ctx.scale)
        d_b = [(hidden_part.t() @ grad_part).t() for grad_part, hidden_part, _ in parts]
        d_x = ctx.frozen.backward(grad).addmm_(d_hidden, a) if ctx.needs_input_grad[0] else None
        return d_x, None, None, (d_hidden.t() @ x).unflatten(0, (len(b), -1)), *d_b


def _split_parts(
    output: Tensor, hidden: Tensor, lora_b: Sequence[Tensor]
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Return each part's columns of `output` and of `hidden`, with its matrix of `lora_b`."""
    output_parts = output.split([len(b) for b in lora_b], 1)
    return list(zip(output_parts, hidden.chunk(len(lora_b), 1), lora_b, strict=True))


class AdaptedLinear(nn.Module):
    """`lora_b` starts at zero, so the layer initially equals `frozen`."""

    def __init__(
        self, frozen: FrozenLinear, input_size: int, part_sizes: list[int], rank: int, scale: float
    ) -> None:
        super().__init__()
        self._frozen, self._scale, bound = frozen, scale, input_size**-0.5
        self.lora_a = nn.Parameter(
            torch.empty(len(part_sizes), rank, input_size).uniform_(-bound, bound)
        )
        self.lora_b = nn.ParameterList(torch.zeros(size, rank) for size in part_sizes)

    def forward(self, x: Tensor) -> Tensor:
        output = _AdaptedLinearFunction.apply(
            x.flatten(0, -2), self._frozen, self._scale, self.lora_a, *self.lora_b
        )
        return output if x.dim() == 2 else output.unflatten(0, x.shape[:-1])


def _get_part_sizes(name: str, output_size: int, options: TransformerOptions) -> list[int]:
    """Return the output sizes of the layers that the projection `name` fuses."""
    if name == "qkv":
        query_size = options.heads * options.head_width
        return [query_size, *[(output_size - query_size) // 2] * 2]
    if name == "cross_kv" or (name == "up" and output_size != options.feed_forward):
        return [output_size // 2] * 2
    return [output_size]


def read_merged_tensor(
    read_base_tensor: Callable[[str], Tensor],
    adapters: Mapping[str, Tensor],
    scale: float,
    base_vocab_size: int,
    name: str,
) -> Tensor:
    """Return the tensor `name` of a plain Transformer that equals the adapted one.

    `adapters` is the state dict of an `AdaptedTransformer`, and `scale` is alpha / rank.
    """
    if name in adapters:  # a table of ids that depends on the vocabulary
        return adapters[name]
    tensor, (prefix, _, attribute) = read_base_tensor(name), name.rpartition(".")
    if name in VOCABULARY_TABLES:
        tensor, added_rows = tensor[:base_vocab_size], adapters.get(ADDED_ROWS_PREFIX + name)
        return tensor if added_rows is None else torch.cat([tensor, added_rows.cpu()])
    if attribute != "weight" or (lora_a := adapters.get(f"{prefix}.lora_a")) is None:
        return tensor
    merged = tensor.to(torch.float32, copy=True)
    lora_b = [adapters[f"{prefix}.lora_b.{i}"].cpu() for i in range(len(lora_a))]
    for part, a, b in zip(merged.split(list(map(len, lora_b))), lora_a.cpu(), lora_b, strict=True):
        part.addmm_(b, a, alpha=scale)
    return merged


def concatenate_adapters(
    state_dicts: Sequence[Mapping[str, Tensor]], scales: Sequence[float]
) -> dict[str, Tensor]:
    """Return adapters for scale 1 whose update is the mean of the updates of `state_dicts`.

    The mean of the products B @ A is not the product of the means, so the ranks are concatenated.
    """
    result = {}
    for name, last_tensor in state_dicts[-1].items():
        tensors = [state_dict[name] for state_dict in state_dicts]
        if name.endswith(".lora_a"):
            result[name] = torch.cat(tensors, 1)
        elif ".lora_b." in name:
            scaled = [b * (scale / len(scales)) for b, scale in zip(tensors, scales, strict=True)]
            result[name] = torch.cat(scaled, 1)
        else:
            is_id_table = not last_tensor.is_floating_point()
            result[name] = last_tensor if is_id_table else torch.stack(tensors).mean(0)
    return result


class AdaptedTransformer(Transformer):
    """A Transformer whose parameters and state dict are only the adapters and the added rows.

    Base tensors are read one at a time, and are prepared for `runtime`, which cannot change
    afterwards. The caller loads the added rows.
    """

    def __init__(
        self,
        options: TransformerOptions,
        vocab: Vocabulary,
        read_base_tensor: Callable[[str], Tensor],
        rank: int,
        alpha: float,
        runtime: Runtime,
    ) -> None:
        super().__init__(options, vocab, skip_init=True)
        self._read_base_tensor, self._scale = read_base_tensor, alpha / rank
        added_rows = nn.ParameterDict()
        for prefix, module in list(self.named_modules()):
            tensors = {}
            for name, parameter in list(module.named_parameters(prefix, recurse=False)):
                tensor = read_base_tensor(name)
                if name in VOCABULARY_TABLES:
                    tensor, parameter = tensor[: vocab.base_size], parameter[: vocab.base_size]
                    if vocab.added_tokens:
                        added_rows[name] = torch.zeros(len(vocab.added_tokens), *tensor.shape[1:])
                check_tensor_shape(name, tensor, parameter)
                tensors[name.rpartition(".")[2]] = tensor.to(runtime.device, torch.float32)
            if is_projection(module):
                frozen = runtime.kernels.create_frozen_linear(
                    tensors["weight"], tensors.get("bias")
                )
                sizes = _get_part_sizes(prefix.rpartition(".")[2], module.out_features, options)
                self.set_submodule(
                    prefix, AdaptedLinear(frozen, module.in_features, sizes, rank, self._scale)
                )
                continue
            for attribute, tensor in tensors.items():
                delattr(module, attribute)
                module.register_buffer(attribute, tensor, persistent=False)
        if vocab.added_tokens:  # stored but frozen, since most families cannot export a bias
            added_rows["output_bias"].requires_grad_(False)
        self.added_rows = added_rows
        self.move_to_runtime(runtime)

    def load_vocabulary_tables(self, read_tensor: Callable[[str], Tensor]) -> None:
        """Load the added rows and the id tables from a plain model with the same vocabulary."""
        for name, tensor in self.state_dict().items():
            if name.startswith(ADDED_ROWS_PREFIX):
                table = read_tensor(name.removeprefix(ADDED_ROWS_PREFIX))
                tensor.copy_(table[self.vocab.base_size :])
            elif not tensor.is_floating_point():
                tensor.copy_(read_tensor(name))

    def load_factors(self, adapters: Mapping[str, Tensor], scale: float) -> None:
        """Load lora_a and lora_b from `adapters`, whose alpha / rank is `scale`."""
        for name, tensor in self.state_dict().items():
            if ".lora_" in name:
                tensor.copy_(adapters[name] * (scale / self._scale if ".lora_b." in name else 1))

    def read_out(self, batch: Batch) -> Readout:
        base_tables = {name: getattr(self, name) for name in self.added_rows}
        try:
            for name, table in base_tables.items():
                setattr(self, name, torch.cat([table, self.added_rows[name]]))
            return super().read_out(batch)
        finally:
            for name, table in base_tables.items():
                setattr(self, name, table)

    def create_tensor_reader(self) -> Callable[[str], Tensor]:
        return partial(
            read_merged_tensor,
            self._read_base_tensor,
            self.state_dict(),
            self._scale,
            self.vocab.base_size,
        )

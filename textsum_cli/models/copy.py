"""The pointer-generator's copy head (See, Liu and Manning 2017), for any architecture.

P(y) = p_gen * softmax(logits)[y] + (1 - p_gen) * (the attention on source tokens equal to y)
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from textsum_cli.data.vocab import PAD
from textsum_cli.kernels.pointer import MIN_COPY_PROBABILITY
from textsum_cli.kernels.reference import Kernels, Linear
from textsum_cli.models.linear import Affine
from textsum_cli.slots import Buffers, Capacity


class CopyHead(nn.Module):
    INDEX_BUFFERS = "first_occurrences", "unique_ids"  # from `build_index`
    kernels = Kernels()  # overridden per instance by `Model.set_kernels`

    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.gate = Affine(input_size, 1)

    def forward(self, features: Tensor) -> Tensor:
        """Return the logit of p_gen. Mixing in log space keeps a saturated gate finite."""
        return self.gate(features)[..., 0].float()

    @staticmethod
    def allocate(capacity: Capacity, device: torch.device) -> Buffers:
        shape = capacity.slots, capacity.source
        return {
            name: torch.zeros(shape, dtype=torch.long, device=device)
            for name in CopyHead.INDEX_BUFFERS
        }

    @staticmethod
    def build_index(source: Tensor) -> dict[str, Tensor]:
        """Return each token's first position in `source`, and `source` with duplicates as PAD."""
        sorted_ids, order = source.sort(stable=True)
        first_positions = order.gather(1, torch.searchsorted(sorted_ids, source))
        is_duplicate = first_positions != torch.arange(source.shape[1], device=source.device)
        return {
            "first_occurrences": first_positions,
            "unique_ids": source.masked_fill(is_duplicate, PAD),
        }

    def mix_distributions(
        self, gate: Tensor, logits: Tensor, normalizer: Tensor, attention: Tensor, index: Buffers
    ) -> Tensor:
        """Add copy probabilities to `logits` [slot, beam, vocab] in place; return the normalizer.

        Dividing P(y) by p_gen leaves the logits of tokens outside the source unchanged.
        """
        buffers = (index[name] for name in self.INDEX_BUFFERS)
        self.kernels.add_copy_probabilities(logits, normalizer - gate, attention, *buffers)
        return normalizer - F.logsigmoid(gate)


def compute_mixed_log_probs(
    vocab_log_probs: Tensor,
    gate: Tensor,
    attention: Tensor,
    source: Tensor,
    targets: Tensor,
    vocab_size: int,
) -> Tensor:
    """Return log P(y) for each of `targets`, given its log-probability under the softmax."""
    copy_scores = (attention * (source == targets[:, None])).sum(-1).clamp_min(MIN_COPY_PROBABILITY)
    vocab_log_probs = vocab_log_probs.masked_fill(targets >= vocab_size, -torch.inf)
    return torch.logaddexp(
        F.logsigmoid(gate) + vocab_log_probs, F.logsigmoid(-gate) + copy_scores.log()
    )


class OutputLayer:
    """The packed output layer. A copy head adds columns for out-of-vocabulary source tokens."""

    def __init__(self, weight: Tensor, bias: Tensor, kernels: Kernels, has_copy_head: bool) -> None:
        self._kernels, self._has_copy_head = kernels, has_copy_head
        if has_copy_head:  # otherwise the unpacked weight can be freed
            self._weight, self._bias = weight, bias
        self._packed: dict[int, Linear] = {} if has_copy_head else {0: kernels.linear(weight, bias)}

    def pack_for_capacity(self, capacity: Capacity) -> Linear:
        oov_count = capacity.unknown if self._has_copy_head else 0
        if oov_count not in self._packed:
            weight = F.pad(self._weight, (0, 0, 0, oov_count))
            bias = F.pad(self._bias, (0, oov_count), value=-torch.inf)
            self._packed[oov_count] = self._kernels.linear(weight, bias)
        return self._packed[oov_count]

"""Span cues: binary features that relate each source token to the summary prefix.

An LSTM needs many updates to learn to continue a copied span. Adding these features to the
attention scores, with weights that depend on the decoder state, speeds up convergence.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from textsum_cli.data.vocab import Vocabulary
from textsum_cli.kernels.pointer import CUE_COUNT, WeightedCues, fold_case
from textsum_cli.kernels.reference import Kernels
from textsum_cli.models.linear import Affine
from textsum_cli.slots import Buffers, Capacity


class SpanCues(nn.Module):
    folded: Tensor
    kernels = Kernels()  # overridden per instance by `Model.set_kernels`

    def __init__(self, state_size: int, vocab: Vocabulary) -> None:
        super().__init__()
        self.weights = Affine(state_size, CUE_COUNT)
        with torch.no_grad():
            self.weights.bias.copy_(torch.tensor([2.0, 1.0, -1.0]))
        # Stored with the weights, because case mappings change between Unicode versions.
        first_ids: dict[str, int] = {}
        folded = [first_ids.setdefault(token.lower(), i) for i, token in enumerate(vocab.tokens)]
        self.register_buffer("folded", torch.tensor(folded))

    def fold_case(self, ids: Tensor) -> Tensor:
        """Map tokens that differ only in case to the same id."""
        return fold_case(ids, self.folded)

    def compute_all_steps(self, source: Tensor, inputs: Tensor) -> Tensor:
        """Return the cues [batch, summary, cue, source] for teacher forcing."""
        is_match = self.fold_case(source)[:, None] == self.fold_case(inputs)[..., None]
        follows_last = F.pad(is_match, (1, -1))
        follows_last_two = F.pad(is_match & F.pad(follows_last, (0, 0, 1, -1)), (1, -1))
        was_generated = is_match.cumsum(1, dtype=torch.int16) > 0
        return torch.stack([follows_last, follows_last_two, was_generated], 2)

    def allocate(self, capacity: Capacity, fixed: Buffers, running: Buffers) -> None:
        slots, beam, source = capacity.slots, capacity.beam, capacity.source
        fixed["folded"] = self.folded.new_zeros(slots, source)
        running["cues"] = self.folded.new_zeros(slots, beam, CUE_COUNT, source, dtype=torch.bool)

    def build_index(self, source: Tensor) -> Buffers:
        return {"folded": self.fold_case(source)}

    def step(
        self, fixed: Buffers, running: Buffers, tokens: Tensor, max_source_length: int
    ) -> Tensor:
        """Advance the cues by `tokens` [slot, beam], and return their buffer."""
        cues = running["cues"]
        self.kernels.update_cues(cues, fixed["folded"], tokens, self.folded, max_source_length)
        return cues

    def forward(self, state: Tensor, cues: Tensor) -> WeightedCues:
        return WeightedCues(self.weights(state).float(), cues)

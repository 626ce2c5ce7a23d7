"""One step of the attention LSTM's decoder."""

import torch
from torch import Tensor

from textsum_cli.kernels.reference import AttentionMemory
from textsum_cli.models.lstm.network import LstmNetwork, StepOutput
from textsum_cli.slots import Buffers


class Cell:
    """One decoder step, shared by training and search."""

    def __init__(self, model: LstmNetwork) -> None:
        linear, lstm = model.kernels.linear, model.lstm
        self._model = model
        self._feed = linear(model.feed.weight, model.feed.bias) if model.feed else None
        span_feed = model.span_feed
        self._span_feed = linear(span_feed.weight, span_feed.bias) if span_feed else None
        weight = torch.cat([lstm.weight_ih_l0, lstm.weight_hh_l0], 1)
        self._gates = linear(weight, lstm.bias_ih_l0 + lstm.bias_hh_l0)
        self._queries = [linear(head.query.weight, head.query.bias) for head in model.heads]

    def __call__(
        self,
        x: Tensor,
        previous_state: Buffers,
        memories: list[AttentionMemory],
        cues: Tensor | None,
    ) -> tuple[StepOutput, Buffers]:
        """Return the step's outputs and the next recurrent state."""
        if self._span_feed and cues is not None:
            x = x + self._span_feed(self._model.apply_dropout(memories[0].read_continuation(cues)))
        if self._feed:
            x = self._feed(torch.cat([x, previous_state["context"]], -1)).float()
        gates = self._gates(torch.cat([x, previous_state["h"]], -1))
        h, c = self._model.kernels.apply_lstm_cell(gates, previous_state["c"])
        state, attention_sum = (
            torch.cat([c, h], -1) if self._feed else h,
            previous_state.get("attention_sum"),
        )
        context, attention = self._model.compute_attention(
            self._queries, memories, state, cues, attention_sum
        )
        next_state = {"h": h, "c": c} | ({"context": context} if self._feed else {})
        if attention_sum is not None:
            next_state["attention_sum"] = attention_sum + attention
        return StepOutput(x, h, state, context, attention), next_state

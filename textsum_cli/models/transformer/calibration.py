"""A sample document, whose activations tell the kernels how to pack each linear layer.

Only their rough magnitudes matter: they decide the rounding noise and the speed, and never what a
layer computes.
"""

import torch

from textsum_cli.models.base import Batch
from textsum_cli.models.transformer.network import TransformerNetwork

_SOURCE = (
    "The city council voted 7-2 on Tuesday to rebuild the harbor bridge, which has been closed "
    "since a storm damaged it in March 2019. Officials said that the work will cost $48 million "
    'and take about three years. "We can\'t wait any longer," the mayor told reporters. "Families '
    'and businesses need it now."\n\nOpponents argued that a study by the state university had '
    "found cheaper methods, and police arrested two protesters outside the hall. Engineers will "
    "test the new design in June. 市议会周二通过了重建大桥的计划，工程预计三年完成。"
)
_SUMMARY = (
    "The council approved a $48 million plan to rebuild a bridge that was closed after a storm. "
    "The mayor says that residents need it, but critics prefer a cheaper design. Two people were "
    "arrested, and tests begin in June."
)


def create_sample_batch(model: TransformerNetwork, device: torch.device) -> Batch:
    vocab = model.vocab
    max_length = model.max_positions and max(1, model.max_positions // 2)
    pair = vocab.encode_message(["Summarize this text: ", _SOURCE]), vocab.encode(_SUMMARY).ids
    source, summary = (ids[:max_length].clip(max=len(vocab) - 1) for ids in pair)
    return Batch.from_pairs([(source, summary)], len(vocab), device)

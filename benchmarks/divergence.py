"""Measure how far each precision's next-token distribution is from that of fp32.

The figure is the mean Kullback-Leibler divergence in nats, over the tokens of the reference
summaries of CNN/DailyMail. They pass through the decoder that search uses, with its caches.
"""

import argparse
from pathlib import Path

import torch
from common import DATA_DIRECTORY, print_hardware, print_markdown_table, read_jsonl

from textsum_cli.checkpoints.loading import open_model
from textsum_cli.kernels.runtime import Runtime
from textsum_cli.models.base import Batch
from textsum_cli.settings import RuntimeSettings
from textsum_cli.slots import Capacity


@torch.inference_mode()
def compute_log_probs(model_name: str, precision: str, examples: list[dict]) -> list[torch.Tensor]:
    """Return [token, vocabulary] for each example."""
    model = open_model(Path(model_name))
    runtime = Runtime.from_settings(RuntimeSettings(device="cpu", precision=precision))
    decoder, vocab, log_probs = model.load_decoder(runtime), model.vocab, []
    for example in examples:
        source = vocab.encode_source(example["source"], min(model.max_source_length, 1024))
        summary = vocab.encode_summary(example["summary"], 128, source).ids
        if vocab.start_token:
            summary = [vocab.start_token, *summary]
        batch = Batch.from_pairs([(source.ids, summary)], len(vocab), runtime.device)
        slot = position = torch.zeros(1, dtype=torch.long)
        decoder.allocate(Capacity.from_lengths(1, 1, len(source.ids), len(summary), 0))
        with runtime.autocast():
            encoded = decoder.encode(batch.sources)
        decoder.admit(slot, encoded)
        logits = decoder.score_draft(batch.inputs, position, len(source.ids)).logits
        log_probs.append(logits[0, bool(vocab.start_token) :].log_softmax(-1))
    return log_probs


def compute_divergence(expected: list[torch.Tensor], actual: list[torch.Tensor]) -> float:
    sums = [(p.exp() * (p - q)).double().sum() for p, q in zip(expected, actual, strict=True)]
    return float(sum(sums)) / sum(map(len, expected))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--precisions", nargs="+", default=["int8", "auto"])
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--split", default="test")
    args = parser.parse_args()
    examples = read_jsonl(DATA_DIRECTORY / f"cnndm_cased/{args.split}.jsonl.gz")[: args.count]
    print_hardware()
    rows = []
    for model in args.models:
        expected = compute_log_probs(model, "fp32", examples)
        divergences = (
            compute_divergence(expected, compute_log_probs(model, precision, examples))
            for precision in args.precisions
        )
        rows.append([model, sum(map(len, expected)), *(f"{x:.6f}" for x in divergences)])
    print_markdown_table(["Model", "Tokens", *args.precisions], rows)


if __name__ == "__main__":
    main()

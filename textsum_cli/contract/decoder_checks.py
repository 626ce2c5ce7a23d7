"""Checks that call a decoder's methods, and compare their scores with `Model.read_out`."""

import copy
import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from textsum_cli.contract.fixtures import CPU, VOCAB, compute_teacher_forced_log_probs
from textsum_cli.contract.subject import TEXTS, ContractError, Subject
from textsum_cli.data.vocab import BOS, EOS, UNK
from textsum_cli.models.base import Decoder, Sources
from textsum_cli.slots import Buffers, Capacity, StepScores

_SOURCE = VOCAB.encode("w1 w2 rare1 w3 w2 rare2 w0 w5")
_TARGET = VOCAB.encode("w2 rare1 w3 W0 w5 w9", None, _SOURCE.unknown_tokens).ids.tolist()
_MAX_SOURCE_LENGTH, _STEP_COUNT = 50, 6


def _create_decoder(subject: Subject, sources: Sequence[np.ndarray], beam: int) -> Decoder:
    """Return a decoder with one of `sources` in each slot."""
    decoder = copy.copy(subject.model.create_decoder(subject.summarizer.runtime))
    decoder.allocate(Capacity.from_lengths(len(sources), beam, _MAX_SOURCE_LENGTH, _STEP_COUNT, 3))
    decoder.admit(torch.arange(len(sources)), decoder.encode(Sources.from_rows(sources, CPU)))
    return decoder


def _run_step(decoder: Decoder, token: int, position: int) -> StepScores:
    return decoder.step(torch.tensor([[token]]), torch.tensor([position]), _MAX_SOURCE_LENGTH)


def _select_log_probs(scores: StepScores, tokens: Tensor) -> Tensor:
    """Return the log-probabilities of `tokens` [slot, beam], after validating `scores`."""
    logits, normalizer = scores.logits, scores.normalizer
    if not (logits.shape[:-1] == normalizer.shape == tokens.shape) or logits.shape[2] < len(VOCAB):
        raise ContractError(
            f"`step` returns logits of shape {tuple(logits.shape)} and a normalizer of shape "
            f"{tuple(normalizer.shape)}, but {(*tokens.shape, len(VOCAB))} and "
            f"{tuple(tokens.shape)} are required."
        )
    log_probs = logits - normalizer[..., None]
    if not (error := float((log_probs.exp().sum(2) - 1).abs().max())) <= 1e-4:
        raise ContractError(
            f"The sum of a step's probabilities differs from 1 by {error:.3g}. Return "
            "`kernels.log_normalizer(logits)` as the normalizer."
        )
    tokens = tokens.masked_fill(tokens >= logits.shape[2], UNK)
    return log_probs.gather(2, tokens[..., None])[..., 0]


def _get_tensor_attributes(decoder: Decoder) -> Buffers:
    return {name: value for name, value in vars(decoder).items() if isinstance(value, Tensor)}


def _describe_unchanged_state(decoder: Decoder, initial_state: Buffers) -> str | None:
    names = [
        f"running['{name}']"
        for name, buffer in decoder.running.items()
        if name in initial_state and torch.equal(buffer, initial_state[name])
    ]
    if not names:
        return None
    return (
        f"`step` does not update {', '.join(names)}. Write the new state into the buffer in "
        "place, as in `state.copy_(new_state)`: `state = new_state` changes only a local variable."
    )


@torch.inference_mode()
def check_steps(subject: Subject) -> None:
    """Steps give the probabilities of read_out."""
    decoder = _create_decoder(subject, [_SOURCE.ids], beam=1)
    initial_state = {name: buffer.clone() for name, buffer in decoder.running.items()}
    actual = []
    for position, (token, target) in enumerate(zip([BOS, *_TARGET], _TARGET, strict=False)):
        scores = _run_step(decoder, token, position)
        actual.append(float(_select_log_probs(scores, torch.tensor([[target]]))))
        decoder.reorder(torch.tensor([[0]]))
    expected = compute_teacher_forced_log_probs(subject.model, _SOURCE.ids, _TARGET).tolist()
    for position, pair in enumerate(zip(actual, expected, strict=True)):
        if subject.is_close(*pair):
            continue
        cause = "`encode` and `step` must compute the same function as `read_out`."
        if position:
            cause = _describe_unchanged_state(decoder, initial_state) or (
                "The first step is correct, so check the state that `step` stores in `running`, "
                "and that `read_out` does not read later tokens."
            )
        raise ContractError(
            f"At position {position}, `step` gives the log-probability {pair[0]:.4f}, but "
            f"`read_out` gives {pair[1]:.4f}. {cause}"
        )


@torch.inference_mode()
def check_beams(subject: Subject) -> None:
    """Beams follow their parents, and slots are independent."""
    rng, beam = random.Random(0), 3
    sources = [VOCAB.encode(text).ids for text in TEXTS[:3]]
    decoder, positions = _create_decoder(subject, sources, beam), torch.zeros(3, dtype=torch.long)
    initial_attributes, tokens = _get_tensor_attributes(decoder), torch.full((3, beam), BOS)
    # The tokens of each slot's beams, and their log-probabilities.
    histories, log_probs = (
        torch.zeros(3, beam, _STEP_COUNT, dtype=t) for t in (torch.long, torch.double)
    )
    slots = torch.arange(3)
    for step in range(_STEP_COUNT):
        if step == 2:  # from here, the slots are at different positions
            sources[1], positions[1], tokens[1] = _SOURCE.ids, 0, BOS
            decoder.admit(slots[1:2], decoder.encode(Sources.from_rows(sources[1:2], CPU)))
        scores = decoder.step(tokens, positions, _MAX_SOURCE_LENGTH)
        tokens = torch.tensor([rng.choices(source.tolist(), k=beam) for source in sources])
        histories[slots, :, positions] = tokens
        log_probs[slots, :, positions] = _select_log_probs(scores, tokens).double()
        parents = torch.tensor([rng.choices(range(beam), k=beam) for _ in sources])
        decoder.reorder(parents)
        tokens, histories, log_probs = (
            values[slots[:, None], parents] for values in (tokens, histories, log_probs)
        )
        positions += 1
    differences = [
        compute_teacher_forced_log_probs(subject.model, source, histories[slot, i, :length].numpy())
        - log_probs[slot, i, :length]
        for slot, (source, length) in enumerate(zip(sources, positions.tolist(), strict=True))
        for i in range(beam)
    ]
    if subject.is_close(error := float(torch.cat(differences).abs().max()), 0):
        return
    assigned_names = [
        f"self.{name}"
        for name, value in _get_tensor_attributes(decoder).items()
        if initial_attributes.get(name) is not value
    ]
    cause = "Mask the padding of sources, and use each slot's own entry of `positions`."
    if assigned_names:
        cause = f"The decoder assigns {', '.join(assigned_names)}, which is never reordered."
    raise ContractError(
        f"With several slots and reordered beams, a log-probability differs from that of "
        f"`read_out` by {error:.3g}. {cause} Keep each hypothesis's state in `running`, as "
        "[slot, beam, ...], and update it in place."
    )


@torch.inference_mode()
def check_declared_properties(subject: Subject) -> None:
    """The decoder's window and supports_drafts hold."""
    decoder, model = _create_decoder(subject, [_SOURCE.ids], beam=1), subject.model
    if decoder.window is not None:
        suffix = [*[EOS + 3] * decoder.window, EOS]
        first, second = (
            float(compute_teacher_forced_log_probs(model, _SOURCE.ids, [token, *suffix])[-1])
            for token in (EOS + 1, EOS + 2)
        )
        if not subject.is_close(first, second):
            raise ContractError(
                f"The decoder declares window={decoder.window}, but an earlier token changes its "
                "scores. Increase `window`, or set it to None."
            )
    if decoder.supports_drafts:
        tokens, positions = torch.tensor([[BOS, *_TARGET[:-1]]]), torch.tensor([0])
        scores = decoder.score_draft(tokens, positions, _MAX_SOURCE_LENGTH)
        actual = _select_log_probs(scores, torch.tensor([_TARGET]))[0]
        expected = compute_teacher_forced_log_probs(model, _SOURCE.ids, _TARGET)
        if not subject.is_close(error := float((actual - expected).abs().max()), 0):
            raise ContractError(
                f"A log-probability of `score_draft` differs from that of `read_out` by "
                f"{error:.3g}. Correct it, or set `supports_drafts = False`."
            )

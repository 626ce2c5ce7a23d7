"""The vocabulary of a decoder-only model, whose source is a whole prompt in its chat template."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np
import regex

from textsum_cli.data.readers.fields import Record
from textsum_cli.data.vocab import BOS, ChatConfig, EncodedText, TokenizerConfig
from textsum_cli.data.vocab.pretrained import ParsedTokenizer, PretrainedVocabulary
from textsum_cli.data.vocab.prompt import DEFAULT_PROMPT, Prompt
from textsum_cli.data.vocab.word_boundaries import find_grouped_word_boundaries
from textsum_cli.errors import UserError
lazy from textsum_cli.data.vocab.chat_template import ChatTemplate

BASE_MODEL_PROMPT = "Text:\n{source}\n\nSummary:"  # for a model without a chat template
REASONING_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]"}
_ALL_REASONING_TAGS = (*REASONING_TAGS, *REASONING_TAGS.values())
# Marks an offset that no token may span. Valid text has no unpaired surrogate.
_TOKEN_BREAK = "\ud800"
_PROBE_MESSAGE, _PROBE_REPLY = "Probe message.", "Probe reply."
_BLANK_LINE = regex.compile(r"\n\s*\n")


class DecoderOnlyVocabulary(PretrainedVocabulary):
    """PAD, UNK and BOS duplicate EOS, so each other token of the model has a regular id."""

    is_decoder_only = True
    chat_config: ChatConfig

    def __init__(
        self, parsed: ParsedTokenizer, config: TokenizerConfig, chat_config: ChatConfig
    ) -> None:
        super().__init__(parsed, config)
        self.chat_config, source = chat_config, chat_config.template
        self._template = ChatTemplate(source, chat_config.special_tokens) if source else None
        self.prompt = DEFAULT_PROMPT if source else BASE_MODEL_PROMPT
        self.extra_end_ids = tuple(self._native_to_id[chat_config.extra_end_ids].tolist())
        self.decoder_start_id = BOS  # which the model ignores
        self._anchor_ids = self._encode_markup("\n")
        self._hidden_ids = {
            i for i in self._control_ids if self.tokens[i] not in _ALL_REASONING_TAGS
        }.union(self.extra_end_ids)
        # Tags such as <think> control the model too, although they are not marked as special.
        control_tokens = [
            token.content
            for token in self._tokenizer.added_tokens.values()
            if len(token.content.strip()) > 1
            and (token.special or token.content in (source or "") + "".join(_ALL_REASONING_TAGS))
        ]
        self._control_pattern = regex.compile("|".join(map(regex.escape, control_tokens)) or "(?!)")
        self._read_reply_format()

    def __reduce__(self) -> tuple:
        return self._reduce_with_arguments(self._parsed, self.config, self.chat_config)

    def _read_reply_format(self) -> None:
        """Find the text between the prompt and a summary, and whether the model reasons there."""
        self._reply_prefix, self._open_reasoning_tag = " ", ""
        if not self._template:
            return
        prompt = self._template.render_messages([_PROBE_MESSAGE])
        if _PROBE_MESSAGE not in prompt:
            raise UserError("The model's chat template omits the user's message. Correct it.")
        conversation = self._template.render_messages([_PROBE_MESSAGE, _PROBE_REPLY])
        separator = conversation.partition(_PROBE_REPLY)[0].removeprefix(prompt)
        self._reply_prefix = "" if separator.strip() else separator
        for start_tag, end_tag in REASONING_TAGS.items():
            if prompt.rstrip().endswith(start_tag):
                self._open_reasoning_tag, self._reply_prefix = start_tag, f"{end_tag}\n\n"
        self.generates_reasoning = bool(self._open_reasoning_tag)

    def _encode_markup(self, text: str) -> np.ndarray:
        """Encode `text`, in which a control token is that token."""
        return self._native_to_id[self._tokenizer.encode(text, add_special_tokens=False).ids]

    def _encode_continuation(self, text: str) -> np.ndarray:
        """Encode `text` without the space that SentencePiece-style tokenizers put at the start."""
        ids, anchor_length = self._encode_markup("\n" + text), len(self._anchor_ids)
        if np.array_equal(ids[:anchor_length], self._anchor_ids):
            return ids[anchor_length:]
        return self._encode_markup(text)

    def _break_control_tokens(self, parts: Sequence[str]) -> str:
        """Join `parts`, with a break in each control token that is not within an even part."""
        text, offsets = "".join(parts), accumulate(map(len, parts), initial=0)
        intended_starts = {
            offset + match.start()
            for part, offset in list(zip(parts, offsets, strict=False))[::2]
            for match in self._control_pattern.finditer(part, overlapped=True)
        }
        matches = self._control_pattern.finditer(text, overlapped=True)
        ends = [match.start() + 1 for match in matches if match.start() not in intended_starts]
        return _TOKEN_BREAK.join(text[i:j] for i, j in zip([0, *ends], [*ends, None], strict=True))

    def _encode_segments(self, text: str, is_continuation: bool = False) -> np.ndarray:
        return np.concatenate(
            [
                self._encode_continuation(part)
                if i or is_continuation
                else self._encode_markup(part)
                for i, part in enumerate(text.split(_TOKEN_BREAK))
            ]
        )

    @cached_property
    def _base_start_ids(self) -> np.ndarray:
        """The tokens that the tokenizer puts before a text. A chat template writes its own."""
        ids = self._native_to_id[self._tokenizer.encode("a").ids]
        return ids[: ids.tolist().index(self._encode_markup("a")[0])]

    def encode_message(self, parts: Sequence[str]) -> np.ndarray:
        message = self._break_control_tokens(parts)
        if self._template:
            return self._encode_segments(self._template.render_messages([message]))
        return np.concatenate([self._base_start_ids, self._encode_segments(message)])

    def _tokenize_text(self, text: str) -> tuple[np.ndarray, list[str]]:
        return self._encode_segments(self._break_control_tokens(["", text])), []

    def encode_source(self, text: str, max_length: int | None = None) -> EncodedText:
        return Prompt(self.prompt or "", self).encode_record(Record("1", text), max_length)

    def encode_sources(
        self, texts: Sequence[str], max_length: int | None = None
    ) -> list[EncodedText]:
        return [self.encode_source(text, max_length) for text in texts]

    def encode_summary(self, text: str, max_length: int, source: EncodedText) -> EncodedText:
        if not (text := text.strip()):
            return self.encode("")
        text = text if self._template else _BLANK_LINE.sub("\n", text)  # see `decode`
        text = self._break_control_tokens([self._reply_prefix, text])
        ids = self._encode_segments(text, is_continuation=True)
        return EncodedText(ids[:max_length], [], len(ids))

    def _detokenize_ids(self, ids: Iterable[int], unknown_tokens: Sequence[str]) -> str:
        native_ids = self.native_ids[[i for i in ids if i not in self._hidden_ids]]
        return self._tokenizer.decode(native_ids.tolist(), skip_special_tokens=False)

    def decode(self, ids: Iterable[int], unknown_tokens: Sequence[str] = ()) -> str:
        """Convert a reply to its summary, which keeps its line breaks and has no reasoning."""
        text = (self._open_reasoning_tag + self._detokenize_ids(ids, unknown_tokens)).strip()
        for start_tag, end_tag in REASONING_TAGS.items():
            if text.startswith(start_tag):
                text = text.partition(end_tag)[2].strip()
        # A base model has no end of turn, and goes on with another text.
        return text if self._template else _BLANK_LINE.split(text, 1)[0].rstrip()

    def find_word_boundaries(self, source: EncodedText) -> np.ndarray:
        stream = self._tokenizer.decode_stream()
        native_ids = self.native_ids[source.ids].tolist()
        return find_grouped_word_boundaries([stream.step(i) for i in native_ids])

    def is_lossless(self, text: str) -> bool:
        """Always true, so that it is never extended: these tokenizers fall back to bytes."""
        return True

    def compute_unencodable_fraction(self, text: str) -> float:
        """Return 0: unlike BART, these models are trained on text that is split into bytes."""
        return 0.0

"""Prompts: an instruction with placeholders for the document and for other fields of its record."""

import logging
import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from textsum_cli.data.readers.fields import Record, get_text
from textsum_cli.data.readers.row_conversion import flatten_row
from textsum_cli.data.vocab import EncodedText, Vocabulary
from textsum_cli.errors import UserError

log = logging.getLogger(__name__)

_DEFAULT_LENGTH = "two or three sentences"
DEFAULT_PROMPT = (
    f"Summarize the following text in {_DEFAULT_LENGTH}, in the same language as the text. "
    "Reply with the summary only.\n\n{source}"
)
_SUMMARY_LABEL = re.compile(r"\A(?:\*\*)?(?:Summary|摘要|总结)(?:\*\*)?[:：](?:\*\*)?\s*(?=\S)")
SOURCE_FIELD = "source"
MAX_PROMPT_CHARACTERS = 1_000_000
# {name} is a placeholder, and {{name}} is the text "{name}". Any other brace is text, as in JSON.
_PLACEHOLDER = re.compile(r"\{(\{\w[\w .-]*\})\}|\{(\w[\w .-]*)\}")
# Field values that merge with the preceding text in different ways.
_PROBE_VALUES = ("a", "The", "1", " a", "\na", "(", "中")


def parse_prompt(text: str) -> list[str]:
    """Split `text` into literal text, at even indices, and field names, at odd indices."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"The prompt is not valid Unicode at offset {error.start}.") from None
    parts, offset = [""], 0
    for match in _PLACEHOLDER.finditer(text):
        parts[-1] += text[offset : match.start()] + (match[1] or "")
        parts += [match[2], ""] if match[2] else []
        offset = match.end()
    parts[-1] += text[offset:]
    if SOURCE_FIELD not in parts[1::2]:
        raise UserError(
            "The prompt has no {source}. Write {source} where the document goes, as in "
            "'Summarize this text: {source}'."
        )
    return parts


def read_prompt_file(path: Path) -> str:
    """Return the text of `path`, without the line break that ends its last line."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_PROMPT_CHARACTERS + 1)
    except OSError as error:
        raise UserError(f"Cannot read --prompt-file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"--prompt-file {path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise UserError(f"--prompt-file {path} has over {MAX_PROMPT_CHARACTERS:,} characters.")
    return text.removesuffix("\n")


@lru_cache(maxsize=64)
def _warn_about_reference(name: str) -> None:
    log.warning(
        f"The prompt's {{{name}}} equals the record's reference summary, which inflates scores. "
        "Remove it from the prompt, or select another reference with --summary-key."
    )


class Prompt:
    """Converts records to the sources of a pretrained model. Only the document is truncated."""

    def __init__(self, text: str, vocab: Vocabulary) -> None:
        if vocab.kind != "pretrained":
            raise UserError(
                "--prompt requires a pretrained model, such as "
                "HuggingFaceTB/SmolLM2-360M-Instruct: a model that is trained from scratch follows "
                "no instructions. Omit --prompt."
            )
        self._parts, self._vocab = parse_prompt(text), vocab
        self.is_default = text == DEFAULT_PROMPT
        self.field_names = [n for n in dict.fromkeys(self._parts[1::2]) if n != SOURCE_FIELD]

    def replace_length(self, words: int | None, sentences: int | None) -> Prompt:
        """Return the default prompt with this length in it. Any other prompt is unchanged."""
        if not self.is_default or not (words or sentences):
            return self
        length = "one sentence" if sentences == 1 else f"{sentences} sentences"
        if words:
            length = f"{length} of at most {words} words" if sentences else f"{words} words"
        prompt = Prompt(DEFAULT_PROMPT.replace(_DEFAULT_LENGTH, length), self._vocab)
        prompt.is_default = True
        return prompt

    def get_fields(self, record: Record) -> dict[str, str]:
        """Return the text of each of `field_names` in `record`, or raise UserError."""
        if not self.field_names or not record.source.strip():  # a blank source is never encoded
            return dict.fromkeys(self.field_names, "")
        columns: dict[str, Any] = {"id": record.id} | flatten_row(record.columns or {})
        row = {key.strip(): value for key, value in columns.items()}
        fields = {}
        for name in self.field_names:
            if name not in row:
                raise UserError(
                    f"Input {record.id} has no field '{name}' for the prompt, only "
                    f"{', '.join(row | {SOURCE_FIELD: ''})}. For the literal text, write "
                    f"{{{{{name}}}}}."
                )
            value = row[name]
            is_scalar = isinstance(value, bool) or hasattr(value, "isoformat")
            fields[name] = str(value) if is_scalar else get_text(row, name, f"Input {record.id}")
        return fields

    def check_length(self, max_length: int) -> None:
        """Raise UserError if the instruction alone fills `max_length`."""
        if (overhead := self.count_overhead(Record("", ""))) >= max_length:
            raise _create_length_error(overhead, max_length)

    def check_record(self, record: Record, max_length: int) -> None:
        """Raise UserError if `record` lacks a field, or its fields fill `max_length`."""
        if not (fields := self.get_fields(record)):
            return
        if (overhead := self.count_overhead(record)) >= max_length:
            raise UserError(f"Input {record.id}: {_create_length_error(overhead, max_length)}")
        for name, value in fields.items():
            if value.strip() and value in record.references:
                _warn_about_reference(name)

    def _encode_values(self, document: str, fields: Mapping[str, str]) -> np.ndarray:
        values = {**fields, SOURCE_FIELD: document}
        return self._vocab.encode_message(
            [values[part] if i % 2 else part for i, part in enumerate(self._parts)]
        )

    def count_overhead(self, record: Record) -> int:
        """Count the source tokens of `record` other than those of its document."""
        return len(self._encode_values("", self.get_fields(record)))

    def encode_record(self, record: Record, max_length: int | None = None) -> EncodedText:
        """Return at most `max_length` ids, which are none for a blank source."""
        document = record.source
        if not document.strip():
            return self._vocab.encode("")
        fields = self.get_fields(record)
        ids = self._encode_values(document, fields)
        full_length, occurrence_count = len(ids), self._parts[1::2].count(SOURCE_FIELD)
        # The text is truncated, not the ids, so that tokens merge across its end as usual.
        while max_length is not None and len(ids) > max_length:
            excess = -((max_length - len(ids)) // occurrence_count)
            document = self._vocab.drop_last_tokens(document, excess)
            if not document:
                raise _create_length_error(self.count_overhead(record), max_length)
            ids = self._encode_values(document, fields)
        return EncodedText(ids, [], full_length, document=document)

    def remove_label(self, reply: str) -> str:
        """Remove a leading "Summary:", unless the prompt is the user's, which may ask for one."""
        return _SUMMARY_LABEL.sub("", reply) if self.is_default else reply

    @cached_property
    def shared_prefix(self) -> np.ndarray:
        """The ids that the sources of all records start with."""
        rows = [
            self._encode_values(value, dict.fromkeys(self.field_names, value)).tolist()
            for value in _PROBE_VALUES
        ]
        shared_columns = takewhile(lambda ids: len(set(ids)) == 1, zip(*rows, strict=False))
        return np.array([ids[0] for ids in shared_columns], np.int32)


def _create_length_error(overhead: int, max_length: int) -> UserError:
    return UserError(
        f"The prompt has {overhead:,} tokens without the document, and the limit for both is "
        f"{max_length:,}. Shorten the prompt and its fields, or lower the summary's maximum length."
    )

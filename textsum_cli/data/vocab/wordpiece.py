"""A pretrained WordPiece vocabulary, whose tokens do not record the spaces between words.

Decoding infers the spaces from typographic conventions. In an extended vocabulary, a marker token
precedes each token for which that inference is wrong, so that decoding inverts encoding.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
import regex

from textsum_cli.data.vocab import UNK, UNSPACED_CHARACTER, TokenizerConfig
from textsum_cli.data.vocab.pretrained import ParsedTokenizer, PretrainedVocabulary

CONTINUATION_PREFIX = "##"
SPACE_MARKERS = {True: "<space>", False: "<no-space>"}
_HAS_SPACE_BY_MARKER = {marker: has_space for has_space, marker in SPACE_MARKERS.items()}
_MAX_TOKEN_LENGTH = 40
_PUNCTUATION = r"\p{P}!-/:-@\[-`{-~"  # as BERT defines it
# Matches at the offsets of a space-separated word sequence at which the space is removed.
# Models are fine-tuned on the markers that these rules imply, so they are a stored format.
_REMOVED_SPACE = regex.compile(
    r"""[ ][-.,;:!?%)\]}/_@”’»…°–]          # before closing or joining punctuation
    | (?<=[-(\[{/_@\#$£€¥“‘«¿¡–])[ ]        # after opening or joining punctuation
    | (?<=\d[ ][.:])[ ]\d                   # 7999.5, 12:30
    | (?<=\d[ ],)[ ]\d{3}\b                 # 7,999
    | (?<=\b\p{L}[ ]\.)[ ]\p{L}[ ]\.        # U.S.
    """,
    regex.VERBOSE,
)
_APOSTROPHE = regex.compile(r"(?i)(?<=\w )['’] (?:s|t|m|d|re|ve|ll)\b|(?<=\b[dlo] )['’] \w")


def _join_with_spaces(tokens: Sequence[str]) -> tuple[str, list[int]]:
    """Return the space-separated words of `tokens`, and the offset at which each token starts."""
    parts, offsets, offset = [], [], 0
    for token in tokens:
        is_continuation = token.startswith(CONTINUATION_PREFIX)
        parts.append(token.removeprefix(CONTINUATION_PREFIX) if is_continuation else " " + token)
        offsets.append(offset)
        offset += len(parts[-1])
    return "".join(parts), offsets


def infer_spaces(tokens: Sequence[str]) -> list[bool]:
    """Return whether a space conventionally precedes each of `tokens`."""
    text, offsets = _join_with_spaces(tokens)
    removed_offsets = {match.start() for match in _REMOVED_SPACE.finditer(text, overlapped=True)}
    quote_offsets: dict[str, list[int]] = {'"': [], "'": []}
    for token, offset in zip(tokens, offsets, strict=True):
        if token in ("'", "’") and _APOSTROPHE.match(text, offset + 1):
            removed_offsets |= {offset, offset + 2}
        elif token in quote_offsets:
            quote_offsets[token].append(offset)
    for quote, positions in quote_offsets.items():
        for index, offset in enumerate(positions):
            # An unpaired quote can be an inch mark or a plural possessive.
            is_suffix = text[offset - 1].isdigit() if quote == '"' else text[offset - 1] == "s"
            is_unpaired_suffix = is_suffix and offset and index == len(positions) - 1
            removed_offsets.add(offset if index % 2 or is_unpaired_suffix else offset + 2)
    is_unspaced_text = bool(UNSPACED_CHARACTER.search(text))

    def has_space(offset: int) -> bool:
        if offset in removed_offsets or text[offset : offset + 1] != " ":
            return False
        # In Chinese text, a space separates only two words of a spaced script.
        neighbors = text[offset - 1 : offset] + text[offset + 1 : offset + 2]
        return not is_unspaced_text or (
            neighbors.isalnum() and not UNSPACED_CHARACTER.search(neighbors)
        )

    return [has_space(offset) for offset in offsets]


class WordPieceVocabulary(PretrainedVocabulary):
    """Added tokens are space markers and characters, with or without the continuation prefix."""

    def __init__(self, parsed: ParsedTokenizer, config: TokenizerConfig) -> None:
        super().__init__(parsed, config)
        splits_chinese = getattr(parsed.specification.normalizer, "handle_chinese_chars", True)
        isolated = _PUNCTUATION + (r"\p{Unified_Ideograph}" if splits_chinese else "")
        self._word_pattern = regex.compile(f"( ?)([^ {isolated}]+|.)")
        self._base_ids = {
            token: i for i, token in enumerate(self.tokens) if token and i not in self._control_ids
        }
        self._split_word = lru_cache(100_000)(self._split_word_greedily)

    def _split_word_greedily(self, word: str) -> list[str]:
        """Apply WordPiece without normalization. A character without a match is its own token."""
        tokens: list[str] = []
        while word:
            prefix = CONTINUATION_PREFIX if tokens else ""
            lengths = range(min(len(word), _MAX_TOKEN_LENGTH), 1, -1)
            length = next((n for n in lengths if prefix + word[:n] in self._base_ids), 1)
            tokens.append(prefix + word[:length])
            word = word[length:]
        return tokens

    def _split_text(self, text: str, requires_ids: bool) -> Iterator[str]:
        """Yield the tokens and markers of `text`.

        If `requires_ids` is true, a word that needs a missing token is normalized instead.
        """
        tokens: list[str] = []
        spaces: list[bool] = []
        for space, word in self._word_pattern.findall(" ".join(text.split())):
            word_tokens = self._split_word(word)
            if requires_ids and None in map(self._find_id, word_tokens):
                word_tokens = [self.tokens[i] for i in self._encode_natively(word)]
            tokens += word_tokens
            spaces += [bool(space) and i == 0 for i in range(len(word_tokens))]
        for i, inferred_space in enumerate(infer_spaces(tokens)):
            if i and inferred_space != spaces[i]:
                yield SPACE_MARKERS[spaces[i]]
            yield tokens[i]

    def _find_id(self, token: str) -> int | None:
        return self._base_ids.get(token) or self._added_ids.get(token)

    def find_missing_tokens(self, text: str) -> list[str]:
        return [token for token in self._split_text(text, False) if not self._find_id(token)]

    def _encode_verbatim(self, text: str) -> np.ndarray:
        ids = [
            self._find_id(token) or UNK
            for token in self._split_text(text, True)
            if token not in _HAS_SPACE_BY_MARKER or token in self._added_ids
        ]
        return np.array(ids, np.int32)

    def _get_token_texts(self, ids: Iterable[int]) -> list[str]:
        tokens = ["" if i in self._control_ids else self.tokens[i] for i in ids]
        indices = [
            i for i, token in enumerate(tokens) if token and token not in _HAS_SPACE_BY_MARKER
        ]
        texts = [""] * len(tokens)
        for i, has_space in zip(indices, infer_spaces([tokens[i] for i in indices]), strict=True):
            has_space = _HAS_SPACE_BY_MARKER.get(tokens[i - 1], has_space) if i else True
            texts[i] = " " * has_space + tokens[i].removeprefix(CONTINUATION_PREFIX)
        return texts

    def get_token_bytes(self) -> list[bytes]:
        """Assume a space before every word, because inferring it needs the neighbors."""
        return [
            b""
            if i in self._control_ids or token in _HAS_SPACE_BY_MARKER
            else _join_with_spaces([token])[0].encode()
            for i, token in enumerate(self.tokens)
        ]

    def _detokenize_ids(self, ids: Iterable[int], unknown_tokens: Sequence[str]) -> str:
        return "".join(self._get_token_texts(ids))

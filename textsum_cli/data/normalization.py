"""NFKC with case folding for many texts at once, to compare sources whatever their spelling."""

import sys
import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

import numpy as np

_NO_MAPPING = "\uffff"  # a noncharacter
_COMBINING_LETTERS = {*range(0x1100, 0x1200), 0x16D67, 0x16D68}  # Hangul jamo, and Kirat Rai


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _map_character(character: str) -> str:
    """Return the normal form if it is one character that never combines with the previous one."""
    form = unicodedata.normalize("NFKC", character)
    is_combining = unicodedata.category(form[0])[0] == "M" or ord(form[0]) in _COMBINING_LETTERS
    return _NO_MAPPING if is_combining or len(form := form.casefold()) > 1 else form


@cache
def _get_character_table() -> np.ndarray:
    """Return the result of `_map_character` by code point. An entry is 0 until its first use."""
    return np.zeros(sys.maxunicode + 1, "<u4")


def normalize_texts(texts: Sequence[str]) -> list[str]:
    """Apply NFKC and `casefold` to each text. On Chinese, a table is several times faster."""
    content, table = "".join(x for x in texts if not x.isascii()), _get_character_table()
    code_points = np.frombuffer(content.encode("utf-32-le", "surrogatepass"), "<u4")
    mapped = table.take(code_points)
    new_code_points = code_points[is_new := mapped == 0]
    for code_point in np.unique(new_code_points).tolist():
        table[code_point] = ord(_map_character(chr(code_point)))
    mapped[is_new] = table.take(new_code_points)
    content = str(mapped.data, "utf-32-le", "surrogatepass")
    offsets = accumulate((0 if text.isascii() else len(text) for text in texts), initial=0)
    return [
        form if (form := content[start:end]) and _NO_MAPPING not in form else _normalize_text(text)
        for text, (start, end) in zip(texts, pairwise(offsets), strict=True)
    ]

"""Recognition of headings and list items in formats that do not mark them."""

import re

from textsum_cli.text import count_words

MAX_HEADING_WORDS = 30  # or characters, in Chinese
LIST_MARKER = re.compile(r"[•◦▪‣●○■・\uf0a7\uf0b7]\s*|[-*+–]\s+")
ITEM_NUMBER = re.compile(r"(\(?(\d{1,2}|[a-z])[.)]|\[\d+\])\s|（?\d{1,2}[、）]")
_DECIMAL_NUMBER = re.compile(r"\d{1,2}((?:\.\d{1,2})*)\.?\s+[^\W\d]")
_CHINESE_NUMERAL = "[一二三四五六七八九十百]+"
_NUMBER_PATTERNS = (
    (re.compile(rf"第(\d+|{_CHINESE_NUMERAL})(章|部分)|{_CHINESE_NUMERAL}、"), 1),
    (re.compile(r"(Chapter|CHAPTER|Part|PART) (\d+|[IVX]+)\b"), 1),
    (re.compile(rf"第(\d+|{_CHINESE_NUMERAL})节|[（(]{_CHINESE_NUMERAL}[）)]"), 2),
)


def can_be_heading(text: str) -> bool:
    """Return whether `text` is short, has a letter, and does not end like a sentence."""
    return (
        len(text) <= 200
        and count_words(text) <= MAX_HEADING_WORDS
        and any(map(str.isalpha, text))
        and not text.rstrip("\"'”’").endswith((*".,;。，；",))
        and not LIST_MARKER.match(text)
    )


def get_named_level(text: str) -> int:
    """Return the level of a heading such as "Chapter 2" or "一、概况", or else 0."""
    level = next((level for pattern, level in _NUMBER_PATTERNS if pattern.match(text)), 0)
    return level if level and can_be_heading(text) else 0


def get_numbered_level(heading: str) -> int:
    """Return the level that the number of `heading` implies: 2 for "3.1 Data", 1 without one."""
    match = _DECIMAL_NUMBER.match(heading)
    return 1 + match[1].count(".") if match else get_named_level(heading) or 1

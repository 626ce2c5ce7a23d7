"""The parts of an English sentence that can be removed without changing its statement.

Models that were trained on news invent a columnist's name or a person's age for a true statement.
"""

from collections.abc import Iterator

import regex

_NAME = r"\p{Lu}[\w.'’-]*(?: \p{Lu}[\w.'’-]*){0,4}"
# A pronoun would lose its antecedent.
_LEADING_ATTRIBUTION = regex.compile(
    rf"{_NAME}(?::| says(?: that)?+) (?!(?i:s?he|they|his|her|their|i|we)\b)"
)
_TRAILING_ATTRIBUTION = regex.compile(rf", (?:says {_NAME}|{_NAME} says)\.$")
_AGE = regex.compile(r"(?<=\p{Lu}\p{Ll}+), \d{1,3},(?= \p{Ll})")


def iterate_reduced_sentences(sentence: str) -> Iterator[str]:
    """Yield `sentence` without its attribution, and without an age in apposition."""
    if match := _LEADING_ATTRIBUTION.match(sentence):
        statement = sentence[match.end() :]
        yield statement[:1].upper() + statement[1:]
    if (match := _TRAILING_ATTRIBUTION.search(sentence)) and not sentence.startswith(('"', "“")):
        yield sentence[: match.start()] + "."
    for match in _AGE.finditer(sentence):
        yield sentence[: match.start()] + sentence[match.end() :]

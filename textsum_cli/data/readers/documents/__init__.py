"""Readers that parse a document format into blocks, from which `assembly` builds one record."""

from enum import StrEnum
from typing import NamedTuple

CELL_SEPARATOR = " | "


class Omission(StrEnum):
    """The reason why a block is left out of the source, as it is reported to the user."""

    NAVIGATION = "navigation and boilerplate"
    MARGINS = "running headers and page numbers"
    BIBLIOGRAPHY = "bibliography"
    CODE = "code"
    DELETED = "deleted or hidden text"
    NOTES = "notes and comments"
    REPEATED = "repeated subtitles"


class Block(NamedTuple):
    """A heading, a paragraph, a list item or a table row."""

    text: str
    level: int = 0  # the level of a heading, from 1; 0 for any other block
    omission: Omission | None = None

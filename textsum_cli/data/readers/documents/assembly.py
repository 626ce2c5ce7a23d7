"""Assembly of a document's blocks into a source with sections."""

import re
from collections import Counter
from collections.abc import Iterable

from textsum_cli.data.readers.documents import Block, Omission
from textsum_cli.data.readers.documents.line_joining import SOFT_HYPHEN, resolve_hyphens
from textsum_cli.data.readers.fields import Section
from textsum_cli.sentences.lines import has_terminal_punctuation
from textsum_cli.text import count_words

_BIBLIOGRAPHY_HEADING = re.compile(
    r"[\d.\s]*(references( cited)?|bibliography|(works|literature) cited|reference list)[:：]?"
    r"|([\d.\s]*|\w+、)(主要)?参\s*考\s*(文\s*献|资料)[:：]?",
    re.IGNORECASE,
)
_CONTENTS_HEADING = re.compile(r"(table of )?contents|目\s*录", re.IGNORECASE)
_CITATION = re.compile(r"(?<!\d)(1[89]|20)\d\d(?!\d)|https?://|\bdoi\b|\[\d+\]")
# A section named "References" with fewer years and links than this is prose.
_MAX_WORDS_PER_CITATION = 60
_INVISIBLE_CHARACTERS = re.compile(f"[{SOFT_HYPHEN}\u200b\ufeff]")


def _find_section_end(blocks: list[Block], start: int) -> int:
    """Return the index of the next heading that is not below `blocks[start]`."""
    level = blocks[start].level or 99
    indices = range(start + 1, len(blocks))
    return next((i for i in indices if 0 < blocks[i].level <= level), len(blocks))


def _mark_omitted_sections(blocks: list[Block]) -> None:
    """Set the omission of bibliographies and tables of contents, in place."""
    end = 0
    for start, block in enumerate(blocks):
        if start < end or block.omission or len(block.text) > 30:
            continue
        # Without a heading's format, an early "References" is an entry of a list of contents.
        if _BIBLIOGRAPHY_HEADING.fullmatch(block.text) and (block.level or 3 * start > len(blocks)):
            end, omission = _find_section_end(blocks, start), Omission.BIBLIOGRAPHY
            text = " ".join(block.text for block in blocks[start + 1 : end])
            if count_words(text) > _MAX_WORDS_PER_CITATION * len(_CITATION.findall(text)):
                continue
        elif _CONTENTS_HEADING.fullmatch(block.text):
            end, omission = start + 1, Omission.NAVIGATION
            while end < len(blocks) and (blocks[end].omission or _is_contents_entry(blocks[end])):
                end += 1
        else:
            continue
        blocks[start:end] = [x._replace(omission=x.omission or omission) for x in blocks[start:end]]


def _is_contents_entry(block: Block) -> bool:
    return not block.level and not has_terminal_punctuation(block.text)


def assemble_document(
    blocks: Iterable[Block],
) -> tuple[str, tuple[Section, ...], Counter[Omission]]:
    """Return the source, its sections, and the count of omitted words for each reason."""
    blocks = [
        block._replace(text=text)
        for block in blocks
        if (text := _INVISIBLE_CHARACTERS.sub("", block.text).strip())
    ]
    _mark_omitted_sections(blocks)
    omitted_counts: Counter[Omission] = Counter()
    for block in blocks:
        if block.omission:
            omitted_counts[block.omission] += count_words(block.text)
    blocks = [block for block in blocks if not block.omission]
    texts = resolve_hyphens([block.text for block in blocks])
    sections: list[Section] = []
    start = 0
    for block, text in zip(blocks, texts, strict=True):
        end = start + len(text)
        if block.level:
            sections.append(Section(text, block.level, end, end))
        elif not sections:
            sections.append(Section("", 0, start, end))
        else:
            heading, level, body_start, body_end = sections[-1]
            sections[-1] = Section(
                heading, level, body_start if body_start < body_end else start, end
            )
        start = end + 2
    has_headings = any(section.level for section in sections)
    return "\n\n".join(texts), tuple(sections) if has_headings else (), omitted_counts

"""The reader for Word documents, Transitional or Strict, with their tracked changes accepted."""

import re
from collections.abc import Iterator
from typing import IO, Any
from zipfile import ZipFile

lazy import lxml.etree

from textsum_cli.data.readers.documents import CELL_SEPARATOR, Block, Omission
from textsum_cli.data.readers.documents.headings import (
    can_be_heading,
    get_named_level,
    get_numbered_level,
)
from textsum_cli.data.readers.documents.plain import unwrap_paragraph
from textsum_cli.data.readers.text_io import check_uncompressed_size
from textsum_cli.errors import UserError

MAX_DOCX_BYTES = 2**27  # of uncompressed XML, which is parsed in memory; images do not count
_MAX_STYLE_DEPTH = 20
_CHARACTER_BY_TAG = {"tab": " ", "ptab": " ", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_DISABLED_VALUES = None, "0", "false", "off"
_HIDING_PROPERTIES = "vanish", "strike", "dstrike"
_HEADING_STYLE = re.compile(r"heading ?([1-9])|title")
_OMISSION_BY_STYLE = (
    (re.compile(r"toc ?(\d|heading)|contents (\d|heading)|table of figures"), Omission.NAVIGATION),
    (re.compile(r"(endnote ?)?bibliography( \d)?"), Omission.BIBLIOGRAPHY),
    (re.compile(r"(source ?)?code( block)?|html preformatted|preformatted text"), Omission.CODE),
)
_OMISSION_BY_PART = (
    (re.compile(r"word/(header|footer)\d*\.xml"), Omission.MARGINS),
    (re.compile(r"word/(footnotes|endnotes|comments)\.xml"), Omission.NOTES),
)


def _parse_part(archive: ZipFile, name: str) -> Any:
    parser = lxml.etree.XMLParser(resolve_entities=False, no_network=True)
    with archive.open(name) as part:
        return lxml.etree.parse(part, parser).getroot()


class _BodyParser:
    """Converts the body of a document to blocks. `styles` is the root of its styles.xml."""

    def __init__(self, namespace: str, styles: Any) -> None:
        self._prefix, self._namespaces = f"{{{namespace}}}", {"": namespace}
        self._styles = {
            style.get(f"{self._prefix}styleId"): style
            for style in (() if styles is None else styles.iterfind("style", self._namespaces))
        }
        self.bold_texts: set[str] = set()  # of the paragraphs that are entirely bold

    def _get_value(self, element: Any, path: str) -> str | None:
        """Return the `val` attribute at `path`: "" if it has none, or None if `path` is missing."""
        child = element.find(path, self._namespaces)
        return None if child is None else child.get(f"{self._prefix}val", "")

    def _is_enabled(self, element: Any, path: str) -> bool:
        return self._get_value(element, path) not in _DISABLED_VALUES

    def _get_run_properties(self, run: Any) -> dict[str, str]:
        """Return the `val` of each enabled property, by name. A path query for each is slower."""
        return {
            child.tag.removeprefix(self._prefix): value
            for properties in run.iterchildren(f"{self._prefix}rPr")
            for child in properties.iterchildren(f"{self._prefix}*")
            if (value := child.get(f"{self._prefix}val", "")) not in _DISABLED_VALUES
        }

    def _resolve_style(self, paragraph: Any) -> tuple[int, Omission | None]:
        """Return the heading level and the omission, from the first style that determines them."""
        element, style_id = paragraph, self._get_value(paragraph, "pPr/pStyle")
        for _ in range(_MAX_STYLE_DEPTH):
            if (outline_level := self._get_value(element, "pPr/outlineLvl") or "").isdigit():
                return (int(outline_level) + 1) % 10, None  # 9 is body text
            if (element := self._styles.get(style_id)) is None:
                break
            name = (self._get_value(element, "name") or "").lower()
            if match := _HEADING_STYLE.fullmatch(name):
                return int(match[1] or 1), None
            for pattern, omission in _OMISSION_BY_STYLE:
                if pattern.fullmatch(name):
                    return 0, omission
            style_id = self._get_value(element, "basedOn")
        return 0, None

    def _find_children(self, element: Any, *names: str) -> Iterator[Any]:
        """Yield the outermost descendants with one of `names`, through links and other wrappers."""
        for child in element.iterchildren("{*}*"):
            name = child.tag.rpartition("}")[2]
            if name in names:
                yield child
            elif name != "Fallback" and not name.endswith("Pr"):  # a fallback repeats its sibling
                yield from self._find_children(child, *names)

    def _parse_runs(self, paragraph: Any, other_blocks: list[Block]) -> str:
        """Return the visible text. Append deleted text and text boxes to `other_blocks`."""
        parts, is_bold = [], True
        for run in self._find_children(paragraph, "r", "del", "moveFrom"):
            properties = self._get_run_properties(run)
            if not run.tag.endswith("}r") or not properties.keys().isdisjoint(_HIDING_PROPERTIES):
                text = "".join(run.itertext("{*}t", "{*}delText", with_tail=False))
                other_blocks.append(Block(text, omission=Omission.DELETED))
                continue
            text = ""
            for child in self._find_children(run, "t", "txbxContent", "rt", *_CHARACTER_BY_TAG):
                if (name := child.tag.rpartition("}")[2]) == "txbxContent":
                    other_blocks += self.parse_blocks(child)
                elif name != "rt":
                    text += _CHARACTER_BY_TAG.get(name) or child.text or ""
            if text.isdigit() and properties.get("vertAlign") == "superscript":
                text = f"^{text}"
            is_bold = is_bold and (not text.strip() or "b" in properties)
            parts.append(text)
        if is_bold:
            self.bold_texts.add("".join(parts).strip())
        return "".join(parts)

    def _parse_row(self, row: Any) -> Iterator[Block]:
        cells = [list(self.parse_blocks(cell)) for cell in self._find_children(row, "tc")]
        blocks = [block for cell in cells for block in cell]
        if self._is_enabled(row, "trPr/del"):
            yield from (block._replace(omission=Omission.DELETED) for block in blocks)
        elif len(cells) == 1 or any(block.level for block in blocks):  # a page layout
            yield from blocks
        else:
            yield from (block for block in blocks if block.omission)
            texts = (" ".join(x.text for x in cell if not x.omission).strip() for cell in cells)
            yield Block(CELL_SEPARATOR.join(filter(None, texts)))

    def parse_blocks(self, container: Any) -> Iterator[Block]:
        text = ""
        other_blocks: list[Block] = []
        for element in self._find_children(container, "p", "tr"):
            if element.tag.endswith("}tr"):
                yield Block(text)
                text = ""
                yield from self._parse_row(element)
                continue
            text += self._parse_runs(element, other_blocks)
            # A paragraph whose mark is deleted continues in the next one.
            if not self._is_enabled(element, "pPr/rPr/del"):
                level, omission = self._resolve_style(element)
                text = " ".join(text.split()) if level else unwrap_paragraph(text.strip())
                yield from (Block(text, level, omission), *other_blocks)
                text, other_blocks = "", []
        yield from (Block(text), *other_blocks)


def _infer_level(block: Block, bold_texts: set[str]) -> int:
    if block.text in bold_texts and can_be_heading(block.text):
        return get_numbered_level(block.text)
    return get_named_level(block.text)


def parse_docx(file: IO[bytes]) -> list[Block]:
    archive = ZipFile(file)
    entries = [entry for entry in archive.infolist() if entry.filename.endswith(".xml")]
    check_uncompressed_size(entries, MAX_DOCX_BYTES, "", "Split it, or save it as plain text.")
    names = [entry.filename for entry in entries]
    # Word for the web writes document2.xml.
    main_name = min((x for x in names if re.fullmatch(r"word/document\d*\.xml", x)), default=None)
    if main_name is None:
        raise UserError("is a ZIP archive, but not a Word document. Save it as DOCX or PDF.")
    root = _parse_part(archive, main_name)
    styles = _parse_part(archive, "word/styles.xml") if "word/styles.xml" in names else None
    parser = _BodyParser(lxml.etree.QName(root).namespace, styles)
    blocks = list(parser.parse_blocks(root))
    if sum(block.level > 0 for block in blocks) <= 1:  # the headings are formatted without styles
        blocks = [x._replace(level=x.level or _infer_level(x, parser.bold_texts)) for x in blocks]
    for pattern, omission in _OMISSION_BY_PART:
        for name in filter(pattern.fullmatch, dict.fromkeys(names)):
            part_blocks = parser.parse_blocks(_parse_part(archive, name))
            blocks += (Block(block.text, omission=omission) for block in part_blocks)
    return blocks

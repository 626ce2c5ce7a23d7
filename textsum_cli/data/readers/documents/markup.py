"""The readers for HTML and Markdown. Neither loads any resource that a document refers to."""

import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import Any

import regex
lazy import lxml.etree
lazy import lxml.html
lazy from markdown_it import MarkdownIt
lazy from trafilatura import bare_extraction

from textsum_cli.data.readers.documents import CELL_SEPARATOR, Block, Omission
from textsum_cli.data.readers.documents.plain import unwrap_paragraph
from textsum_cli.errors import UserError
from textsum_cli.sentences.lines import has_terminal_punctuation
from textsum_cli.text import UNSPACED_CHARACTERS, UNSPACED_SCRIPTS

MAX_HTML_DEPTH = 256
MAX_MARKDOWN_DEPTH = 64
MAX_HTML_ELEMENTS = 500_000
_MAX_LINK_FRACTION = 0.6  # of the characters of a block that is not navigation
_HEADING_LEVELS = {f"h{level}": level for level in range(1, 7)}
_BLOCK_TAG = re.compile(
    r"h[1-6r]|p|div|li|[uod]l|d[dt]|t[rdh]|table|caption|blockquote|section|article|main|header"
    r"|figure|figcaption|details|summary|address|center|form|fieldset|body|pre|nav|aside|footer"
)
_NON_TEXT_TAGS = ("head", "script", "style", "template", "noscript", "svg", "annotation", "rt")
_OMISSION_BY_TAG = {
    **dict.fromkeys(("nav", "footer", "button", "select", "dialog"), Omission.NAVIGATION),
    **dict.fromkeys(("del", "s", "strike"), Omission.DELETED),
    "pre": Omission.CODE,
}
# The keys are ARIA roles and classes.
_OMISSION_BY_ROLE = {
    **dict.fromkeys(("navigation", "doc-toc", "headerlink", "mw-editsection"), Omission.NAVIGATION),
    **dict.fromkeys(("ad", "advert", "advertisement"), Omission.NAVIGATION),
    **dict.fromkeys(("doc-bibliography", "references"), Omission.BIBLIOGRAPHY),
    **dict.fromkeys(("doc-noteref", "doc-endnotes"), Omission.NOTES),
}
_BOILERPLATE_NAME = re.compile(
    r"\b(ads?|aside|form)\b|advert|promo|related|share|social|newsletter|subscri|comment|sidebar"
)
_HIDDEN_STYLE = re.compile(r"display:\s*none")
_CITATION_MARK = re.compile(r"\[[\w ]{1,20}\]")
_LINE_BREAK = "\ufdd0"  # a noncharacter that stands for <br> while whitespace is collapsed
# A line break in the markup is no space after a hyphen, or between Chinese characters.
_UNSPACED_NEWLINE = regex.compile(
    rf"(?<=[{UNSPACED_CHARACTERS}])\n\s*+(?=[{UNSPACED_CHARACTERS}])|(?<=\w-)\n\s*+(?!and |or )"
)
_TOKEN = regex.compile(rf"[{UNSPACED_SCRIPTS}]|[^\W{UNSPACED_SCRIPTS}]+")
_FRONT_MATTER = re.compile(r"(---|\+\+\+)\n\w+ ?[:=].*?\n(\1|\.\.\.)\n", re.DOTALL)


def _parse_tree(html: str) -> Any:
    parser = lxml.html.HTMLParser(
        encoding="utf-8", remove_comments=True, remove_pis=True, no_network=True, huge_tree=True
    )
    # The extra element keeps a page of only comments from being a parse error.
    root = lxml.html.document_fromstring(html.encode() + b"<p>", parser)
    depth = element_count = 0
    for event, _ in lxml.etree.iterwalk(root, ("start", "end")):
        depth += 1 if event == "start" else -1
        element_count += event == "start"
        if depth > MAX_HTML_DEPTH or element_count > MAX_HTML_ELEMENTS:
            raise UserError(
                f"exceeds the limit of {MAX_HTML_ELEMENTS:,} elements, nested at most "
                f"{MAX_HTML_DEPTH} deep. Save it as plain text."
            )
    lxml.etree.strip_elements(root, *_NON_TEXT_TAGS, with_tail=False)
    return root


def _get_omission(element: Any) -> Omission | None:
    if element.tag in ("html", "body"):  # scripts often reveal a hidden body
        return None
    if element.get("hidden") in ("", "hidden") or _HIDDEN_STYLE.search(element.get("style", "")):
        return Omission.DELETED
    if element.tag == "sup" and _CITATION_MARK.fullmatch(element.text_content()):
        return Omission.BIBLIOGRAPHY
    if element.tag == "a" and element.text in ("#", "¶") and not len(element):
        return Omission.NAVIGATION
    if element.tag == "sup" and element.find("a") is not None:
        return Omission.NOTES
    roles = f"{element.get('role', '')} {element.get('class', '')}".split()
    return _OMISSION_BY_TAG.get(element.tag) or next(
        filter(None, map(_OMISSION_BY_ROLE.get, roles)), None
    )


def _create_blocks(text: str, level: int, link_length: int) -> Iterator[Block]:
    if not (text := " ".join(_UNSPACED_NEWLINE.sub("", text).split())):
        return
    lines = list(map(str.strip, text.split(_LINE_BREAK)))
    if level:
        yield Block(" ".join(filter(None, lines)), level)
    elif link_length > _MAX_LINK_FRACTION * len(
        text.replace(" ", "")
    ) and not has_terminal_punctuation(text):
        yield Block(" ".join(lines), omission=Omission.NAVIGATION)
    else:
        yield from (Block(unwrap_paragraph(x.strip())) for x in "\n".join(lines).split("\n\n"))


def _is_data_row(element: Any) -> bool:
    """Return whether `element` is a table row with one paragraph per cell, unlike a page layout."""
    return (
        element.tag == "tr"
        and next(element.iter("table", "div", *_HEADING_LEVELS), None) is None
        and all(len(cell.findall("p")) <= 1 and len(cell.findall("br")) <= 3 for cell in element)
    )


def _get_selector(element: Any) -> str:
    """Describe `element` and its parent. The paragraphs of one article have equal selectors."""
    elements = (element, *islice(element.iterancestors(), 1))
    return str([(x.tag, x.get("class") or x.get("id")) for x in elements])


def _extract_blocks(root: Any, link_prefix: str) -> Iterator[tuple[Block, str]]:
    """Yield the blocks of the tree in document order, each with the selector of its element.

    A block that consists of links whose targets start with `link_prefix` is navigation.
    """
    parts: list[str] = []
    link_length = 0
    container = None  # the heading or table row whose descendants form one block
    open_elements = [root]
    walker = lxml.etree.iterwalk(root, ("start", "end"))
    for event, element in walker:
        tag, is_start = element.tag, event == "start"
        if _BLOCK_TAG.fullmatch(tag):
            if container is None or container is element:
                level = _HEADING_LEVELS.get(tag, 0) if container is element else 0
                for block in _create_blocks("".join(parts), level, link_length):
                    yield block, _get_selector(open_elements[-1])
                parts, link_length = [], 0
                is_container = is_start and (tag in _HEADING_LEVELS or _is_data_row(element))
                container = element if is_container else None
            else:
                is_next_cell = is_start and element.getprevious() is not None
                parts.append(CELL_SEPARATOR if is_next_cell and tag in ("td", "th") else " ")
            if is_start:
                open_elements.append(element)
            else:
                open_elements.pop()
        if not is_start:
            parts.append(element.tail or "")
        elif omission := _get_omission(element):
            yield Block(" ".join(element.itertext()), omission=omission), ""
            walker.skip_subtree()
        elif tag == "br":
            parts.append(_LINE_BREAK)
        else:
            if (
                tag == "a"
                and "href" in element.attrib
                and element.get("href").startswith(link_prefix)
            ):
                link_length += len("".join(element.text_content().split()))
            # Without the caret, 10<sup>6</sup> would become 106.
            is_exponent = tag == "sup" and (element.text or "").lstrip("-−").isdigit()
            parts.append("^" * is_exponent + (element.text or ""))


def _get_bigrams(text: str) -> list[tuple[str, str]]:
    return list(pairwise(_TOKEN.findall(text)))


def _find_main_content(blocks: Sequence[Block], root: Any) -> list[int]:
    """Return the indices of the `blocks` that trafilatura considers main content."""
    logging.getLogger("trafilatura").setLevel(logging.CRITICAL)
    with warnings.catch_warnings(action="ignore"):  # its import warns about proxy support
        document: Any = bare_extraction(root, include_comments=False)
    content = set(_get_bigrams(" ".join(document.body.itertext()))) if document else set()
    bigram_lists = ([] if x.omission or x.level else _get_bigrams(x.text) for x in blocks)
    return [
        index
        for index, bigrams in enumerate(bigram_lists)
        if len(bigrams) > 2 and sum(x in content for x in bigrams) > 0.8 * len(bigrams)
    ]


def parse_html(text: str) -> list[Block]:
    """Return the page's blocks. Those outside its main content are marked as navigation.

    trafilatura only locates that content, because its own output loses headings and some prose.
    """
    root = _parse_tree(text)
    pairs = list(_extract_blocks(root, link_prefix=""))
    blocks = [block for block, _ in pairs]
    if not (content_indices := _find_main_content(blocks, root)):
        return blocks
    content_selectors = {pairs[index][1] for index in content_indices}
    is_next_retained = has_title = False
    for index, (block, selector) in reversed(list(enumerate(pairs))):
        if block.omission:
            continue
        is_inside = content_indices[0] <= index <= content_indices[-1]
        if block.level:
            # A byline often separates the title from the content.
            is_title = block.level == 1 and index < content_indices[0] and not has_title
            is_retained, has_title = is_next_retained or is_title, has_title or is_title
        else:
            is_retained = selector in content_selectors or (
                is_inside and not _BOILERPLATE_NAME.search(selector)
            )
        if not is_retained:
            blocks[index] = block._replace(omission=Omission.NAVIGATION)
        is_next_retained = is_retained
    return blocks


def parse_markdown(text: str) -> Iterator[Block]:
    if match := _FRONT_MATTER.match(text):
        yield Block(match[0], omission=Omission.NAVIGATION)
        text = text[match.end() :]
    parser = MarkdownIt("commonmark", {"maxNesting": MAX_MARKDOWN_DEPTH}).enable(
        ["table", "strikethrough"]
    )
    tokens = parser.parse(text)
    if any(token.level >= MAX_MARKDOWN_DEPTH - 1 for token in tokens):  # deeper text is lost
        raise UserError(f"reaches the nesting limit of {MAX_MARKDOWN_DEPTH}. Save it as .txt.")
    root = _parse_tree(parser.renderer.render(tokens, parser.options, {}))
    yield from (block for block, _ in _extract_blocks(root, link_prefix="#"))

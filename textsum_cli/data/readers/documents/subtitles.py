"""The reader for SubRip (SRT) and WebVTT subtitles."""

import html
import re
from collections.abc import Iterator
from typing import NamedTuple

from textsum_cli.data.readers.documents import Block, Omission
lazy from textsum_cli.data.readers.documents.line_joining import join_lines
lazy from textsum_cli.sentences.lines import has_terminal_punctuation

_TIMESTAMP = r"((?:\d{1,3}:)?\d\d?:\d\d?(?:[.,]\d{1,3})?)"
CUE_TIMING = re.compile(rf"^[ \t]*{_TIMESTAMP}[ \t]*-->[ \t]*{_TIMESTAMP}.*\n?", re.MULTILINE)
_VOICE = re.compile(r"<v(?:\.[\w.]+)?\s([^<>]+)>")
_TAG = re.compile(r"<rt>[^<]*|</?[a-zA-Z\d][^<>]*>|\{\\[^{}]*\}")
_SOUND = re.compile(r"\[[^\[\]]*\]|♪+")
_TURN_MARKER = re.compile(r"(>>|-)\s*(?=\D)")
_SPEAKER = re.compile(r"\w[\w .]{0,24}: ")
_MAX_ROLLING_GAP_SECONDS = 0.5
_MIN_PARAGRAPH_GAP_SECONDS = 2.0
_MAX_ROLLING_LINES = 8


class _Cue(NamedTuple):
    gap_seconds: float  # since the end of the previous cue
    lines: list[str]


def _parse_seconds(timestamp: str) -> float:
    parts = reversed(timestamp.replace(",", ".").split(":"))
    return sum(float(part) * 60**index for index, part in enumerate(parts))


def _parse_cues(text: str) -> Iterator[_Cue]:
    parts, previous_end = CUE_TIMING.split(text), 0.0
    for start, end, body in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        # An empty line ends the payload. The next cue's identifier, or a NOTE, follows it.
        payload, separator, _ = f"\n{body}".partition("\n\n")
        lines = _TAG.sub("", _VOICE.sub(r"\1: ", payload)).split("\n")
        lines = [text for line in lines if (text := " ".join(html.unescape(line).split()))]
        if not separator and lines and lines[-1].isdigit() and body is not parts[-1]:
            lines.pop()
        yield _Cue(_parse_seconds(start) - previous_end, lines)
        previous_end = _parse_seconds(end)


def _count_repeated_lines(previous_lines: list[str], lines: list[str]) -> int:
    """Count the last `previous_lines` that `lines` starts with. The last one may have grown."""
    for count in range(min(len(previous_lines), len(lines), _MAX_ROLLING_LINES), 0, -1):
        last_line = previous_lines[-1]
        has_grown = not has_terminal_punctuation(last_line) and lines[count - 1].startswith(
            last_line + " " * last_line.isascii()
        )
        if previous_lines[-count:-1] == lines[: count - 1] and (
            has_grown or lines[count - 1] == last_line
        ):
            return count
    return 0


def parse_subtitles(text: str) -> Iterator[Block]:
    """Yield one paragraph for each speaker's turn, or for the speech between two pauses."""
    lines: list[str] = []
    pause_indices = set()
    for gap_seconds, cue_lines in _parse_cues(text):
        is_adjacent = gap_seconds <= _MAX_ROLLING_GAP_SECONDS
        if is_adjacent and (count := _count_repeated_lines(lines, cue_lines)):
            yield Block(" ".join(lines[-count:]), omission=Omission.REPEATED)
            del lines[-count:]
        elif gap_seconds >= _MIN_PARAGRAPH_GAP_SECONDS:
            pause_indices.add(len(lines))
        lines += cue_lines
    is_punctuated = any(map(has_terminal_punctuation, lines))
    paragraph: list[str] = []
    speaker = None
    for index, line in enumerate(lines):
        yield from (Block(sound, omission=Omission.NOTES) for sound in _SOUND.findall(line))
        line = " ".join(_SOUND.sub("", line).split())
        is_complete = not is_punctuated or (paragraph and has_terminal_punctuation(paragraph[-1]))
        is_new_paragraph = bool(index in pause_indices and is_complete)
        if match := _TURN_MARKER.match(line):
            is_new_paragraph, line = True, line[match.end() :]
        if match := _SPEAKER.match(line):
            if match[0] == speaker and not is_new_paragraph:
                line = line[match.end() :]
            else:
                is_new_paragraph, speaker = is_new_paragraph or line[0].isupper(), match[0]
        if is_new_paragraph:
            yield Block(join_lines(paragraph))
            paragraph = []
        paragraph += [line] if line else []
    yield Block(join_lines(paragraph))

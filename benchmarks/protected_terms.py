"""Count the summaries with a broken term, and compare the CPU time, with and without 1,000 terms.

The terms are names or phrases from the sources, so most documents have one. The checker reads
only text, and shares no code with textsum. The exit status is 1 if a protected term is broken.
"""

import argparse
import gc
import random
import re
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from common import (
    DATA_DIRECTORY,
    format_median_and_range,
    print_hardware,
    print_markdown_table,
    read_jsonl,
)

from textsum_cli import Summarizer
from textsum_cli.results import Summary

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="t5-small")
parser.add_argument("--records", type=Path, default=DATA_DIRECTORY / "cnndm_cased/test.jsonl.gz")
parser.add_argument("--precision", default="auto")
parser.add_argument("--count", type=int, default=500)
parser.add_argument("--term-count", type=int, default=1000)
parser.add_argument("--repeats", type=int, default=3)
args = parser.parse_args()

HAN = "\u4e00-\u9fff"
LETTER = rf"[^\W\d_{HAN}]"
UNIT = re.compile(rf"[{HAN}]|\d+|{LETTER}+")
NAME = re.compile(r"(?<=[a-z,] )[A-Z][a-zA-Z]+(?: [A-Z][a-zA-Z]+\b| \d+\b)+")
INSIDE_UNIT = re.compile(rf"(?<={LETTER}){LETTER}|(?<=\d)\d")


def list_candidates(text: str) -> list[str]:
    """Return the names of `text`, and its Chinese phrases between function words."""
    phrases = re.split(f"[^{HAN}]|的|与|和|及|在|对|了|是|基于", text)
    return NAME.findall(text) + [phrase for phrase in phrases if 4 <= len(phrase) <= 8]


def select_terms(records: list[dict[str, str]]) -> list[str]:
    """Sample --term-count terms, preferring those that the decoded documents' references use."""
    decoded, rng, terms = records[: args.count], random.Random(0), dict[str, None]()
    for group, field in ((decoded, "summary"), (decoded, "source"), (records, "source")):
        candidates = {t for r in group for t in list_candidates(r[field]) if t in r["source"]}
        terms |= dict.fromkeys(rng.sample(sorted(candidates), len(candidates)))
    return list(terms)[: args.term_count]


def list_parts(term: str) -> Iterator[tuple[str, bool]]:
    """Yield each identifying part of `term`, and whether it must end where a unit does."""
    units = list(UNIT.finditer(term))
    for index, unit in enumerate(units):
        word = unit[0]
        if word.isdigit() or (word.lower() != word and (index or not word.istitle())):
            if len(word) > 7 and not word.isdigit():
                yield word[:7], False
            elif len(word) >= 3:
                yield word, True
        for last_unit in units[index + 1 :]:
            if (part := term[unit.start() : last_unit.end()]) != term:
                yield part, True


def find_spans(text: str, part: str, ends_unit: bool) -> Iterator[tuple[int, int]]:
    start = -1
    while (start := text.find(part, start + 1)) >= 0:
        end = start + len(part)
        if not INSIDE_UNIT.match(text, start) and not (ends_unit and INSIDE_UNIT.match(text, end)):
            yield start, end


def occurs_outside_terms(text: str, part: str, ends_unit: bool, keys: list[str]) -> bool:
    term_spans = [span for key in keys for span in find_spans(text, key, key[-1].isdigit())]
    return any(
        not any(term_start <= start and end <= term_end for term_start, term_end in term_spans)
        for start, end in find_spans(text, part, ends_unit)
    )


def find_terms(text: str) -> list[str]:
    return [term for term in terms if any(find_spans(text, convert_case(term), True))]


def has_broken_term(summary: str, source: str) -> bool:
    """Whether `summary` has a part of a term by itself, and `source` does not."""
    summary, source = (convert_case(" ".join(text.split())) for text in (summary, source))
    source_terms = find_terms(source)
    keys = [convert_case(term) for term in source_terms]
    return any(
        occurs_outside_terms(summary, convert_case(part), ends_unit, keys)
        and not occurs_outside_terms(source, convert_case(part), False, keys)
        for term in source_terms
        for part, ends_unit in list_parts(term)
    )


def time_decoding(protected_terms: list[str]) -> tuple[float, list[Summary]]:
    """Return the CPU seconds of all threads, and the summaries."""
    gc.collect()  # so that neither side pays for a full collection that the other made due
    start = time.process_time()
    results = summarizer.stream(texts, protected_terms=protected_terms)
    summaries = [result.best for result in results]
    return time.process_time() - start, summaries


records = read_jsonl(args.records)
texts, terms = [record["source"] for record in records[: args.count]], select_terms(records)
summarizer = Summarizer.load(args.model, device="cpu", precision=args.precision)
convert_case = str.lower if summarizer.vocab.casing else str

print_hardware()
# Compiles the kernels, and indexes the vocabulary.
summarizer.summarize(texts[:2], protected_terms=["a warm-up term"], min_length=4, max_length=4)
seconds: dict[bool, list[float]] = {False: [], True: []}
summaries: dict[bool, list[Summary]] = {}
for repeat in range(args.repeats):
    for is_enabled in (True, False) if repeat % 2 else (False, True):
        elapsed, summaries[is_enabled] = time_decoding(terms if is_enabled else [])
        seconds[is_enabled].append(elapsed)

counts: dict[bool, Counter[str]] = {False: Counter(), True: Counter()}
for is_enabled, count in counts.items():
    for summary, source in zip(summaries[is_enabled], texts, strict=True):
        count["broken"] += has_broken_term(summary.text, source)
        count["whole"] += bool(find_terms(convert_case(summary.text)))
        count["repaired"] += summary.removed_fragment_count > 0
term_counts = [len(find_terms(convert_case(" ".join(text.split())))) for text in texts]
print(
    f"{len(terms):,} terms. {sum(map(bool, term_counts)):,} of {len(texts):,} sources have one, "
    f"and the mean is {statistics.mean(term_counts):.1f}.\n"
)
print_markdown_table(
    ["Terms", "With a broken term", "With a whole term", "Repaired", "CPU seconds"],
    [
        [
            "protected" if key else "unprotected",
            *count.values(),
            format_median_and_range(seconds[key], 2),
        ]
        for key, count in counts.items()
    ],
)
ratios = [protected / plain for plain, protected in zip(*seconds.values(), strict=True)]
print(f"Time ratio: {format_median_and_range(ratios, 3)}.")
print(f"In the first run, which also compiles the terms: {ratios[0]:.3f}.")
sys.exit(counts[True]["broken"] > 0)

"""Measure lengths in words and sentences, the coverage of sections, and time by document length."""

import argparse
import time
from collections.abc import Sequence
from itertools import batched, cycle, islice

from common import DATA_DIRECTORY, print_hardware, print_markdown_table, read_jsonl

from textsum_cli import Summarizer
from textsum_cli.data.readers.fields import Record, Section
from textsum_cli.decoding.extractive.methods import extract_terms
from textsum_cli.sentences import has_terminal_punctuation, split_sentences
from textsum_cli.text import count_words, truncate_words

SUMMARIZE_SETTINGS = {"long": "chunk", "whole_sentences": True}
SECTION_COUNT, REPORT_WORDS = 6, 200
MIN_SPECIFIC_TERMS = 3  # that a sentence must share with one article alone, to represent it

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--only", choices=["lengths", "sections", "time"], action="append")
parser.add_argument("--split", default="test")
parser.add_argument("--count", type=int, default=100, help="articles; a tenth as many reports")
parser.add_argument("--document-words", type=int, default=5000, help="and ten times as many")
parser.add_argument("--precision", default="int8")
parser.add_argument("--check-faithfulness", action="store_true", help="as `summarize` does")
parser.add_argument("--show", action="store_true", help="print the summaries")
args = parser.parse_args()


def summarize_documents(
    documents: Sequence[str | Record], **length: int
) -> tuple[list[str], float]:
    """Return the summaries, and the wall time."""
    settings = SUMMARIZE_SETTINGS | length
    if args.check_faithfulness:
        settings["check_faithfulness"] = True
    start = time.perf_counter()
    summaries = [result.best.text for result in summarizer.stream(documents, **settings)]
    seconds = time.perf_counter() - start
    for summary in summaries if args.show else ():
        print(f"{length}, {count_words(summary)} words: {summary!r}", flush=True)
    return summaries, seconds


def create_report(bodies: Sequence[str]) -> Record:
    source, sections = "", []
    for number, body in enumerate(bodies, 1):
        source += f"Part {number}\n\n"
        sections.append(Section(f"Part {number}", 1, len(source), len(source) + len(body)))
        source += body + "\n\n"
    return Record("report", source, sections=tuple(sections))


def count_represented(summary: str, bodies: Sequence[str]) -> int:
    """Count the `bodies` that are the closest, by the terms that no other has, to a sentence."""
    terms = [set(extract_terms(body)) for body in bodies]
    specific = [own.difference(*terms[:i], *terms[i + 1 :]) for i, own in enumerate(terms)]
    represented = set()
    for sentence in split_sentences(summary):
        counts = [len(own.intersection(extract_terms(sentence))) for own in specific]
        if max(counts) >= MIN_SPECIFIC_TERMS:
            represented.add(counts.index(max(counts)))
    return len(represented)


def measure_lengths() -> None:
    rows = []
    for unit, limit in (("words", 40), ("words", 120), ("sentences", 2)):
        summaries, seconds = summarize_documents(articles[: args.count], **{unit: limit})
        counts = [count_words(s) if unit == "words" else len(split_sentences(s)) for s in summaries]
        rows.append(
            [
                f"`--{unit} {limit}`",
                sum(count > limit for count in counts),
                sum(count >= 0.7 * limit for count in counts),
                sum(map(has_terminal_punctuation, summaries)),
                f"{sum(counts) / len(counts):.1f}",
                f"{seconds:.0f}",
            ]
        )
    header = "Over the limit", "At least 70% of it", "Whole sentence", "Mean length", "Seconds"
    print_markdown_table([f"{args.count} articles", *header], rows)


def measure_sections() -> None:
    report_count = max(1, args.count // 10)
    # Neighboring articles are often about the same event, so a report takes distant ones.
    stride = len(articles) // SECTION_COUNT
    reports = [articles[start::stride][:SECTION_COUNT] for start in range(report_count)]
    summaries, seconds = summarize_documents(list(map(create_report, reports)), words=REPORT_WORDS)
    counts = list(map(count_represented, summaries, reports, strict=True))
    word_counts = list(map(count_words, summaries))
    row = counts.count(SECTION_COUNT), counts, f"{min(word_counts)}-{max(word_counts)}"
    print_markdown_table(
        ["Reports", "With all six represented", "Represented in each", "Words", "Seconds"],
        [[report_count, *row, f"{seconds:.0f}"]],
    )


def measure_time() -> None:
    rows = []
    summarize_documents(articles[:1], words=20)  # compiles the kernels
    for has_headings in (True, False):
        timings = []
        for word_count in (args.document_words, 10 * args.document_words):
            bodies, remaining = [], word_count
            for pair in batched(islice(cycle(articles), word_count), 2, strict=False):
                bodies.append(truncate_words("\n\n".join(pair), remaining))
                if (remaining := remaining - count_words(bodies[-1])) <= 0:
                    break
            document = create_report(bodies) if has_headings else "\n\n".join(bodies)
            timings.append(summarize_documents([document], words=REPORT_WORDS)[1])
        name = "with headings" if has_headings else "without headings"
        rows.append([name, *(f"{s:.1f}" for s in timings), f"{timings[1] / timings[0]:.1f}x"])
    header = (f"{factor * args.document_words:,} words (s)" for factor in (1, 10))
    print_markdown_table(["Document", *header, "Ratio"], rows)


print_hardware()
rows = read_jsonl(DATA_DIRECTORY / "cnndm_cased" / f"{args.split}.jsonl.gz")
articles = [row["source"] for row in rows]
summarizer = Summarizer.load(args.model, precision=args.precision)
measurements = {"lengths": measure_lengths, "sections": measure_sections, "time": measure_time}
for name in args.only or measurements:
    measurements[name]()

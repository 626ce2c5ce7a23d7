"""Measure the faithfulness check: on planted errors and true sentences, or on a model's output."""

import argparse
import json
import random
import time
from collections import defaultdict
from pathlib import Path

from common import (
    DATA_DIRECTORY,
    create_empty_directory,
    print_hardware,
    print_markdown_table,
    read_jsonl,
    run_textsum,
    write_jsonl,
)
from faithfulness_cases import (
    CHINESE_PARAPHRASES,
    ENGLISH_PARAPHRASES,
    apply_rule,
    create_error_rules,
    list_chinese_names,
    list_english_names,
)

from textsum_cli import Summarizer
from textsum_cli.metrics.evidence import SourceIndex, find_sentence_spans
from textsum_cli.settings.config import parse_assignments

CORPORA = {"English": ["cnndm_cased"], "Chinese": ["csl", "csl_3k"]}


def iterate_cases(rows, is_chinese, split):
    """Yield (row label, index, text, span of the planted error or None) for each case.

    A document has at most one edit of each kind in its reference, and one in a source sentence.
    """
    rng = random.Random(1)
    if is_chinese:
        name_pools = list(list_chinese_names(split, rng))
    else:
        name_pools = [[name for row in rows for name in list_english_names(row["source"])]]
    paraphrases = CHINESE_PARAPHRASES if is_chinese else ENGLISH_PARAPHRASES
    for row in rows:
        index = SourceIndex(row["source"])
        sentences = {
            key: [row[key][slice(*span)] for span in find_sentence_spans(row[key])]
            for key in ("source", "summary")
        }
        for sentence in sentences["summary"]:
            yield "unchanged reference sentence", index, sentence, None
        error_rules = create_error_rules(row["source"], is_chinese, name_pools, rng)
        for kind, rules in [*error_rules.items(), ("paraphrase", paraphrases)]:
            for key, origin in ("source", "source"), ("summary", "reference"):
                shuffled = rng.sample(sentences[key], len(sentences[key]))
                case = next(filter(None, (apply_rule(s, rules, rng) for s in shuffled)), None)
                if case and kind != "paraphrase":
                    yield f"wrong {kind} in a {origin} sentence", index, *case
                elif case and key == "source":
                    yield "paraphrased source sentence", index, case.text, None


def measure_detection(args):
    outcomes, cases_to_read = defaultdict(lambda: defaultdict(list)), []
    for language, corpora in CORPORA.items():
        paths = [DATA_DIRECTORY / corpus / f"{args.split}.jsonl.gz" for corpus in corpora]
        rows = [row for path in paths for row in read_jsonl(path)[: args.count]]
        for label, index, text, edit in iterate_cases(rows, language == "Chinese", args.split):
            spans = index.find_unsupported_spans(text)
            if edit:  # another flagged span does not count
                spans = [(start, end) for start, end in spans if start < edit[1] and edit[0] < end]
            outcomes[label][language].append(bool(spans))
            if bool(spans) != bool(edit):
                entities = [text[slice(*span)] for span in spans or [edit]]
                case = {"language": language, "label": label, "text": text, "entities": entities}
                cases_to_read.append(case | {"source": index.source})
    table = [
        [label, *(format_rate(outcomes[label][language]) for language in CORPORA)]
        for label in sorted(outcomes)
    ]
    print_markdown_table([f"Flagged, on {args.split}", *CORPORA], table)
    path = create_empty_directory(f"faithfulness-{args.split}") / "cases.jsonl"
    print(f"Missed errors and flagged true sentences: {write_jsonl(path, cases_to_read)}")


def format_rate(flags):
    return f"{sum(flags):,} of {len(flags):,} ({sum(flags) / max(len(flags), 1):.1%})"


def measure_model(args):
    """Compare the check on and off. It changes only flagged summaries, so only those run twice."""
    print_hardware()
    directory = create_empty_directory(f"faithfulness-{Path(args.model).name}")
    rows = read_jsonl(args.records)[: args.count]
    summarizer = Summarizer.load(args.model, precision=args.precision)
    settings = parse_assignments(args.assignments) | {"long": "truncate"}

    def summarize_rows(indices, is_checked):
        start, sources = time.perf_counter(), [rows[index]["source"] for index in indices]
        results = summarizer.stream(sources, check_faithfulness=is_checked, **settings)
        return dict(zip(indices, results, strict=True)), time.perf_counter() - start

    timed_count = min(args.timed_count, len(rows))
    summarize_rows([0], False)  # compiles the kernels
    unchecked, unchecked_seconds = summarize_rows(range(timed_count), False)
    checked, checked_seconds = summarize_rows(range(timed_count), True)
    unchecked |= summarize_rows(range(timed_count, len(rows)), False)[0]
    flagged = [
        index
        for index, row in enumerate(rows)
        if SourceIndex(row["source"]).find_unsupported_spans(unchecked[index].best.text)
    ]
    checked |= summarize_rows([index for index in flagged if index not in checked], True)[0]

    for name, results in ("off", unchecked), ("on", unchecked | checked):
        records = (
            row | {"hypothesis": results[index].best.text, "is_flagged": index in flagged}
            for index, row in enumerate(rows)
        )
        write_jsonl(directory / f"{name}.jsonl", records)
    arguments = directory / "on.jsonl", "--compare", directory / "off.jsonl", "--json"
    scores = json.loads(
        run_textsum("evaluate", *arguments, "--metrics", "rouge,unsupported").stdout
    )
    table = []
    for name, difference in scores["differences"].items():
        values = [
            s[name]["f1"] if "rouge" in name else s[name] for s in (scores["compared"], scores)
        ]
        interval = "{:+.2f} to {:+.2f}".format(*difference["interval"])
        table.append([name, *(f"{value:.2f}" for value in values), interval])
    seconds = f"{unchecked_seconds:.1f}", f"{checked_seconds:.1f}"
    table.append(
        [f"seconds for {timed_count}", *seconds, f"{checked_seconds / unchecked_seconds:.2f}x"]
    )
    print_markdown_table([f"{len(rows)} articles", "Off", "On", "Change (95% interval)"], table)
    print(
        f"{len(flagged)} summaries were flagged. "
        f"{sum(result.repair_count > 0 for result in checked.values())} were repaired, "
        f"and {sum(result.fallback_count > 0 for result in checked.values())} fell back, in "
        f"{sum(result.fallback_count for result in checked.values())} sentences. "
        f"The summaries are in {directory}/on.jsonl and off.jsonl."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(required=True)
    planted = modes.add_parser("planted", help="detection and false positive rates")
    planted.add_argument("--split", choices=["valid", "test"], default="valid")
    planted.add_argument("--count", type=int, help="documents per corpus")
    planted.set_defaults(measure=measure_detection)
    model = modes.add_parser("model", help="ROUGE and time with the check on and off")
    model.add_argument("model")
    model.add_argument("--records", type=Path, default=DATA_DIRECTORY / "cnndm_cased/test.jsonl.gz")
    model.add_argument("--count", type=int)
    model.add_argument("--timed-count", type=int, default=16)
    model.add_argument("--precision", default="int8")
    model.add_argument("--set", dest="assignments", action="append", default=[])
    model.set_defaults(measure=measure_model)
    args = parser.parse_args()
    args.measure(args)


if __name__ == "__main__":
    main()

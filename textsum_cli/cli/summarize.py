"""The `summarize` command."""

import logging
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from textsum_cli.cli.options import (
    Assignments,
    OutputFile,
    Overwrite,
    PromptFile,
    PromptText,
    Quiet,
    TermsFile,
    UserDir,
    add_settings_options,
    read_prompt,
    read_protected_terms,
)
from textsum_cli.errors import UserError
from textsum_cli.settings import DecodeSettings, ReadSettings, RuntimeSettings, config
lazy from textsum_cli.cli.display import Progress, escape_terminal_output, log_message, set_quiet
lazy from textsum_cli.cli.process import configure_allocator
lazy from textsum_cli.data.readers.fields import Record
lazy from textsum_cli.decoding.document_job import (
    create_document_job,
    expand_directories,
    read_input_files,
)
lazy from textsum_cli.decoding.error_policy import FileErrorPolicy
lazy from textsum_cli.decoding.formats import JsonlFormat, ReaderFormat, resolve_format_name
lazy from textsum_cli.decoding.writers import open_writer
lazy from textsum_cli.output_policy import check_output_path
lazy from textsum_cli.registry import load_user_dir
lazy from textsum_cli.reports.evidence_report import ReportedDocument
lazy from textsum_cli.reports.outputs import check_report_path, write_evidence_report
lazy from textsum_cli.results import Result


class Format(StrEnum):
    text = "text"
    jsonl = "jsonl"


@add_settings_options(
    "lengths", DecodeSettings, "words", "sentences", "sections", "max_length", "language"
)
@add_settings_options("runtime", RuntimeSettings, "device", "precision", "threads")
@add_settings_options("read_overrides", ReadSettings, "encoding")
def run_summarize(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="PDF, DOCX, HTML, Markdown, subtitle or text files, directories, or - for "
            "standard input.",
        ),
    ],
    *,
    model: Annotated[
        Path | None,
        typer.Option(
            "--model",
            metavar="MODEL",
            help="A Hugging Face id, a run, or an extractive method such as textrank. By default "
            "selected by language and memory.",
        ),
    ] = None,
    lengths: config.Values,
    prompt: PromptText = None,
    prompt_file: PromptFile = None,
    terms_file: TermsFile = None,
    output_path: OutputFile = None,
    overwrite: Overwrite = False,
    output_format: Annotated[
        Format | None, typer.Option("--format", help="Default: text, unless --out ends in .jsonl.")
    ] = None,
    report_path: Annotated[
        Path | None,
        typer.Option(
            "--report", metavar="FILE.html", help="Write each summary beside its evidence."
        ),
    ] = None,
    assignments: Assignments = None,
    runtime: config.Values,
    read_overrides: config.Values,
    user_dir: UserDir = None,
    quiet: Quiet = False,
) -> None:
    """Summarize each file as one document, and check its numbers and names."""
    set_quiet(quiet)
    overrides, runtime = config.split_runtime_settings(
        config.parse_assignments(assignments or []) | lengths | runtime
    )
    if prompt := read_prompt(prompt, prompt_file):
        overrides["prompt"] = prompt
    read_settings = config.build_settings(ReadSettings, read_overrides)
    overrides |= read_protected_terms(terms_file, read_settings.encoding)
    format_name = resolve_format_name(output_path, output_format, supports_csv=False)
    files = expand_directories(paths)
    input_paths = [model, prompt_file, terms_file, *files]
    check_output_path(output_path, input_paths)
    if report_path:
        check_report_path(report_path, input_paths)
        if output_path and output_path.resolve() == report_path.resolve():
            raise UserError(f"--out and --report are both {report_path}. Specify different files.")
    load_user_dir(user_dir)
    configure_allocator()
    documents, error_policy = [], FileErrorPolicy(_print_error)

    def on_result(number: int, record: Record, result: Result) -> None:
        if report_path and not record.error_message:
            documents.append(
                ReportedDocument.from_result(record, result, overrides.get("language"))
            )
        progress.advance()

    # A resumed job would leave the earlier documents out of the report.
    with open_writer(output_path, overwrite, restart=bool(report_path or user_dir)) as writer:
        if not (records := list(read_input_files(files, read_settings, error_policy))):
            raise typer.Exit(1)
        job = create_document_job(records, model, overrides, runtime, error_policy)
        if job.nbest > 1 and format_name != "jsonl":
            raise UserError("nbest requires --format jsonl: text has one summary for each file.")
        log_message(f"Summarizing {job.input.description} with {job.model_description}.")
        if writer.is_terminal:
            writer.stream = escape_terminal_output(writer.stream)
        formatter = (
            JsonlFormat(job.nbest > 1)
            if format_name == "jsonl"
            else ReaderFormat(includes_names=len(files) > 1 or files != paths)
        )
        with Progress("Summarizing", "documents", len(records), not writer.is_terminal) as progress:
            statistics = job.write_summaries(
                writer, formatter, lambda count: progress.advance(count, True), on_result
            )
    job.log_warnings(statistics)
    if report_path:
        write_evidence_report(report_path, documents)
        log_message(f"Next: open {report_path} in a browser.")
    if failed_count := len(files) - len(records) + statistics.invalid_count:
        raise UserError(f"{failed_count:,} of {len(files):,} files could not be summarized.")


def _print_error(record: Record) -> None:
    log_message(f"Error: {record.error_message}", "red", logging.ERROR)

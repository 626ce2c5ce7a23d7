"""The `decode` command."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from textsum_cli.cli.options import (
    Assignments,
    Devices,
    OutputFile,
    Overwrite,
    PromptFile,
    PromptText,
    Quiet,
    SplitName,
    TermsFile,
    UserDir,
    add_settings_options,
    format_flags,
    read_prompt,
    read_protected_terms,
)
from textsum_cli.errors import UserError
from textsum_cli.platforms import format_relative_path
from textsum_cli.settings import (
    DecodeSettings,
    ReadSettings,
    RuntimeSettings,
    config,
)
lazy from textsum_cli.cli.display import (
    Progress,
    escape_terminal_output,
    log_message,
    set_quiet,
    suggest_command,
)
lazy from textsum_cli.cli.launch import launch_processes
lazy from textsum_cli.cli.process import configure_allocator
lazy from textsum_cli.data.inputs import is_whole_file_input
lazy from textsum_cli.data.readers.fields import Record
lazy from textsum_cli.data.readers.file_groups import create_file_group
lazy from textsum_cli.data.readers.text_io import STDIN, require_input
lazy from textsum_cli.data.shards import Manifest
lazy from textsum_cli.data.vocab.protected_terms import describe_terms
lazy from textsum_cli.decoding.formats import FORMATS, resolve_format_name
lazy from textsum_cli.decoding.job import DecodeJob, open_job_input
lazy from textsum_cli.decoding.writers import open_writer
lazy from textsum_cli.distributed import DistributedContext
lazy from textsum_cli.output_policy import check_output_path
lazy from textsum_cli.registry import load_user_dir
lazy from textsum_cli.reports.heat_maps import open_heat_maps
lazy from textsum_cli.results import Result
lazy from textsum_cli.training.watching import watch_run

log = logging.getLogger(__name__)

InputPath = Annotated[
    Path | None,
    typer.Argument(
        metavar="[INPUT]",
        help="A file, a directory, or - for standard input. Default: the model's bin/.",
    ),
]
WholeFile = Annotated[
    bool, typer.Option("--whole-file", help="Read each file as one document, not one per line.")
]
DEFAULT_MODEL = Path("checkpoints")
DECODE_FLAGS = (
    "search",
    "beam",
    "nbest",
    "min_length",
    "max_length",
    "words",
    "sentences",
    "check_faithfulness",
    "length_penalty",
    "no_repeat_ngram",
    "long",
    "whole_sentences",
    "extractive",
    "max_bytes",
    "language",
    "batch_size",
)


class Format(StrEnum):
    text = "text"
    jsonl = "jsonl"
    csv = "csv"


@add_settings_options("decode_overrides", DecodeSettings, *DECODE_FLAGS)
@add_settings_options("runtime", RuntimeSettings, "device", "precision", "threads")
@add_settings_options("read_overrides", ReadSettings)
def run_decode(
    context: typer.Context,
    input_path: InputPath = None,
    *,
    models: Annotated[
        list[Path] | None,
        typer.Option(
            "--model",
            metavar="MODEL",
            help=(
                "A run, a checkpoint, a Hugging Face id, or lead, textrank, lexrank, teaser "
                "or oracle. Repeat it for an ensemble. Default: checkpoints."
            ),
        ),
    ] = None,
    prompt: PromptText = None,
    prompt_file: PromptFile = None,
    terms_file: TermsFile = None,
    output_path: OutputFile = None,
    overwrite: Overwrite = False,
    split: SplitName = None,
    output_format: Annotated[
        Format | None,
        typer.Option("--format", help="Default: text, unless --out ends in .jsonl or .csv."),
    ] = None,
    whole_file: WholeFile = False,
    attention: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write attention heat maps to this directory."),
    ] = None,
    attention_limit: Annotated[
        int, typer.Option(min=1, metavar="N", help="Plot only the first N documents.")
    ] = 100,
    decode_overrides: config.Values,
    assignments: Assignments = None,
    runtime: config.Values,
    devices: Devices = None,
    watch: Annotated[
        bool,
        typer.Option(
            "--watch",
            help="Decode and score each new checkpoint of a run. --out is then a directory.",
        ),
    ] = False,
    read_overrides: config.Values,
    user_dir: UserDir = None,
    quiet: Quiet = False,
) -> None:
    """Write a summary of each input, in input order."""
    set_quiet(quiet)
    models = models or [DEFAULT_MODEL]
    read_settings = config.build_settings(ReadSettings, read_overrides)
    overrides, runtime = config.split_runtime_settings(
        config.parse_assignments(assignments or []) | decode_overrides | runtime
    )
    if prompt := read_prompt(prompt, prompt_file):
        overrides["prompt"] = prompt
    overrides |= read_protected_terms(terms_file, read_settings.encoding)
    if whole_file or (input_path and is_whole_file_input(input_path, read_settings)):
        overrides.setdefault("long", "chunk")
    input_paths = [*models, prompt_file, terms_file]
    input_paths += create_file_group(input_path).paths if input_path else ()
    check_output_path(output_path, input_paths)
    if attention:
        check_output_path(attention, [*input_paths, user_dir], "--attention")
    format_name = resolve_format_name(None if watch else output_path, output_format)
    load_user_dir(user_dir)
    configure_allocator()
    distributed = DistributedContext.from_environment()
    if watch and (devices or distributed.world_size > 1 or attention):
        raise UserError("--watch cannot be combined with --devices or --attention. Omit them.")
    if watch and len(set(models)) > 1:
        raise UserError("--watch follows one run. Specify --model once.")
    if attention and output_path and output_path.resolve().is_relative_to(attention.resolve()):
        raise UserError(f"{attention} is reserved for heat maps. Specify an --out outside it.")
    if watch and input_path and not (input_path.is_file() or input_path.is_dir()):
        raise UserError("--watch requires a file or directory that it can read repeatedly.")
    if watch and not split and (not input_path or Manifest.exists_in(input_path)):
        split = "valid"

    def create_job(model_paths: Sequence[Path]) -> DecodeJob:
        if input_path:
            require_input(input_path)  # before a possible download of the model
        open_input = partial(
            open_job_input, input_path, split, whole_file, read_settings, model_paths[0]
        )
        return DecodeJob(model_paths, open_input, overrides, runtime)

    # A resume marker covers neither the heat maps nor the code of a plug-in.
    restart = overwrite and bool(attention or user_dir)
    run_job = partial(_run_job, create_job, overwrite=overwrite, restart=restart)
    if watch:
        name = input_path.name if input_path and not split else split
        # Stored in the output directory, and compared when watching resumes.
        identity = config.format_values(
            {"input": input_path and input_path.resolve(), "split": split}
            | {"precision": runtime.get("precision")}
            | dict(sorted(overrides.items()))
            | {"protected_terms": terms_file and describe_terms(overrides["protected_terms"])}
            | config.get_values(read_settings)
            | {key: getattr(read_settings, key) or None for key in ("extra_summary_keys", "lines")}
        )

        def decode_checkpoint(checkpoint_path: Path, summaries_path: Path) -> None:
            run_job([checkpoint_path], summaries_path, "jsonl")

        output_directory = output_path or models[0] / f"decoded-{name}"
        for row in watch_run(models[0], output_directory, identity, decode_checkpoint):
            print(json.dumps(row), flush=True)
        return
    launch_processes(context, devices)
    with distributed.init_process_group():
        plot_options = (attention, attention_limit) if attention else None
        reference_path, trained_on_count = run_job(models, output_path, format_name, plot_options)
    if reference_path:
        flags = config.get_changed_values(read_settings) | ({"split": split} if split else {})
        flags |= {"language": overrides["language"]} if "language" in overrides else {}
        flags = {key: value for key, value in flags.items() if key not in ("title_key", "lines")}
        if trained_on_count and format_name != "jsonl":  # only JSONL marks those records
            flags["model"] = str(models[0])
        default_name = "test.hyp" if format_name == "text" else f"test.{format_name}"
        arguments = "--ref", format_relative_path(reference_path, Path()), *format_flags(flags)
        suggest_command("evaluate", output_path or default_name, *arguments)
    elif distributed.is_main_process:
        log_message(
            f"Next: read {output_path or 'them'}. With references, `textsum evaluate` scores them."
        )


def _run_job(
    create_job: Callable[[Sequence[Path]], DecodeJob],
    model_paths: Sequence[Path],
    output_path: Path | None,
    format_name: str,
    plot_options: tuple[Path, int] | None = None,
    *,
    overwrite: bool,
    restart: bool,
) -> tuple[Path | None, int]:
    """Run one job, and report progress. The outputs are opened before the models load.

    `plot_options` are a directory and a maximum count. On the main process, returns the input
    path if `evaluate` can read a reference for every summary from it, and the number of inputs
    that the model was trained on.
    """
    is_main = DistributedContext.from_environment().is_main_process
    with (
        open_heat_maps(*plot_options) if is_main and plot_options else nullcontext() as maps,
        open_writer(output_path, overwrite, restart) if is_main else nullcontext() as writer,
    ):
        job = create_job(model_paths)
        if job.nbest > 1 and format_name != "jsonl":
            raise UserError(
                f"--nbest requires --format jsonl: {format_name} has one summary for each input."
            )
        if plot_options and not job.model:
            raise UserError(f"{model_paths[0]} has no attention weights to plot. Omit --attention.")
        if plot_options and job.model and job.model.vocab.is_decoder_only:
            raise UserError(
                f"{model_paths[0]} is decoder-only, so it has no cross-attention to plot. "
                "Omit --attention."
            )
        output_format = FORMATS[format_name](job.nbest > 1)
        if not writer:
            job.write_summaries(None, output_format)
            return None, 0
        log_message(f"Decoding {job.input.description} with {job.model_description}.")
        log_message(f"Settings: {job.settings_description}")
        if output_format.has_input_columns:
            job.input.collect_columns()
        elif writer.is_resumable:
            job.input.compute_checksum()
        if writer.is_terminal:
            writer.stream = escape_terminal_output(writer.stream)

        def on_start(resumed_count: int) -> None:
            progress.advance(resumed_count, True)
            if maps and resumed_count:
                log.warning(
                    f"The heat maps begin at input {resumed_count + 1:,}. To plot the earlier "
                    "inputs, add --overwrite."
                )

        def on_result(number: int, record: Record, result: Result) -> None:
            if maps:
                maps.write_heat_map(number, record, result, job.compute_attention)
            progress.advance(1, False)

        with Progress(
            "Decoding", "documents", job.input.record_count, not writer.is_terminal
        ) as progress:
            statistics = job.write_summaries(writer, output_format, on_start, on_result)
    job.log_warnings(statistics)
    count = statistics.document_count
    mean_length = statistics.summary_token_count / max(count, 1)
    length = f"{mean_length:.1f} tokens on average, " if job.model else ""
    log_message(f"Wrote {count:,} summaries, {length}{progress.rate:,.1f} per second.")
    has_references = statistics.with_reference_count == count > 0 and job.input.path != STDIN
    return job.input.path if has_references else None, statistics.trained_on_count

from pathlib import Path
from typing import Annotated

import typer

from textsum_cli.cli.options import (
    READ_OPTIONS,
    PresetName,
    PromptFile,
    PromptText,
    RawPaths,
    add_settings_options,
    format_flags,
    read_prompt,
)
from textsum_cli.errors import UserError
from textsum_cli.output_policy import check_output_path
from textsum_cli.settings import MAX_SOURCE_TOKENS, PreprocessSettings, ReadSettings, config
lazy from textsum_cli.checkpoints.checkpoint import is_checkpoint
lazy from textsum_cli.checkpoints.continuation import create_continuation_arguments
lazy from textsum_cli.checkpoints.loading import find_vocabulary, is_model
lazy from textsum_cli.cli.display import Progress, print_report, suggest_command
lazy from textsum_cli.cli.process import configure_allocator
lazy from textsum_cli.data.preprocess import preprocess_corpus

VOCABULARY_KEYS = ("vocab_kind", "vocab_size", "fold_case")


def _divide_positions(max_positions: int, requested: config.Values) -> config.Values:
    """Return length limits that fit a decoder-only model together with the end token."""
    default_summary_length = min(PreprocessSettings().max_summary_length, max_positions // 4)
    values = {"max_summary_length": default_summary_length} | requested
    settings = config.build_settings(PreprocessSettings, values)
    summary_length = settings.max_summary_length
    source_length = min(max_positions - summary_length - 1, MAX_SOURCE_TOKENS)
    if (settings.max_source_length if "max_source_length" in requested else 1) > source_length:
        raise UserError(
            f"The model has {max_positions:,} positions for a prompt, its summary of up to "
            f"{summary_length:,} tokens and the end token. Lower --max-source-length or "
            "--max-summary-length."
        )
    return {"max_source_length": source_length, "max_summary_length": summary_length}


@add_settings_options("overrides", PreprocessSettings)
@add_settings_options("read_overrides", ReadSettings, *READ_OPTIONS)
def run_preprocess(
    raw_paths: RawPaths,
    *,
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="The output directory.")
    ] = Path("bin"),
    preset: PresetName = None,
    vocab: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR|FILE|MODEL",
            help="Use this vocabulary; that of a model is extended as needed.",
        ),
    ] = None,
    prompt: PromptText = None,
    prompt_file: PromptFile = None,
    language: Annotated[
        str | None,
        typer.Option(metavar="CODE", help="The texts' language, such as de, for mBART's --vocab."),
    ] = None,
    overrides: config.Values,
    workers: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Worker processes; by default one per core."),
    ] = None,
    read_overrides: config.Values,
) -> None:
    """Tokenize raw pairs into binary shards for training."""
    check_output_path(output_directory, [*raw_paths, vocab, prompt_file])
    prompt = read_prompt(prompt, prompt_file)
    read_settings = config.build_settings(ReadSettings, read_overrides)
    preset_values = config.select_group(config.read_preset(preset), "preprocess")
    max_vocab_size = config.build_settings(PreprocessSettings, preset_values | overrides).vocab_size
    vocabulary, max_positions = (
        find_vocabulary(vocab, read_settings.encoding, max_vocab_size, language)
        if vocab
        else (None, None)
    )
    if language and not (vocabulary and vocabulary.language):
        raise UserError("--language requires a --vocab model with language codes, such as mBART.")
    is_too_large = (
        max_vocab_size
        and "vocab_size" in overrides
        and vocabulary
        and len(vocabulary) > max_vocab_size
    )
    if is_too_large or (vocab and overrides.keys() & {"vocab_kind", "fold_case"}):
        raise UserError(
            f"--vocab {vocab} is an existing vocabulary. Omit --vocab-kind, --vocab-size and "
            "--fold-case."
        )
    if prompt:
        if not vocabulary:
            raise UserError("--prompt requires --vocab MODEL, the pretrained model to fine-tune.")
        vocabulary.prompt = prompt
    model_limits = {}
    if max_positions and vocabulary and vocabulary.is_decoder_only:
        model_limits = _divide_positions(max_positions, preset_values | overrides)
    elif max_positions:
        model_limits = {
            "max_source_length": max_positions,
            "max_summary_length": max(
                1, min(max_positions - 1, PreprocessSettings().max_summary_length)
            ),
        }
    settings = config.build_settings(PreprocessSettings, model_limits | preset_values | overrides)
    flag_values = {"preset": preset, "language": language} | read_overrides | overrides
    flags = format_flags({k: v for k, v in flag_values.items() if v and k not in VOCABULARY_KEYS})
    configure_allocator()
    with Progress("Preprocessing", "pairs", None) as progress:
        manifest = preprocess_corpus(
            raw_paths,
            output_directory,
            settings,
            read_settings,
            vocabulary,
            workers,
            progress.advance,
            extends_vocab=bool(vocab and is_model(vocab)),
            max_extended_size=max_vocab_size if "vocab_size" in overrides else None,
            flags=flags,
        )
    print_report(output_directory, manifest)
    preset_flags = ["--preset", preset] if preset else []
    if vocab and is_checkpoint(vocab):
        suggest_command(*create_continuation_arguments(vocab, [output_directory]), *preset_flags)
    else:
        init_flags = ["--init", vocab] if max_positions else []
        suggest_command("train", output_directory, *preset_flags, *init_flags)

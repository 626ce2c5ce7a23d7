from pathlib import Path
from typing import Annotated

import typer

from textsum_cli.cli.options import READ_OPTIONS, RawPaths, add_settings_options, format_flags
from textsum_cli.output_policy import check_output_path
from textsum_cli.settings import PreprocessSettings, ReadSettings, config
lazy from textsum_cli.cli.display import suggest_command
lazy from textsum_cli.data import preprocess


@add_settings_options(
    "overrides", PreprocessSettings, "fold_case", vocab_kind="kind", vocab_size="size"
)
@add_settings_options("read_overrides", ReadSettings, *READ_OPTIONS)
def build_vocab(
    raw_paths: RawPaths,
    *,
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="The output directory.")
    ] = Path("vocab"),
    overrides: config.Values,
    read_overrides: config.Values,
) -> None:
    """Learn a vocabulary from the training split."""
    check_output_path(output_directory, raw_paths)
    settings = config.build_settings(PreprocessSettings, overrides)
    vocab = preprocess.build_vocab(
        raw_paths, output_directory, settings, config.build_settings(ReadSettings, read_overrides)
    )
    print(f"{output_directory}: {vocab}")
    suggest_command(
        "preprocess",
        *raw_paths,
        "--vocab",
        output_directory,
        "--out",
        "bin/",
        *format_flags(read_overrides),
    )

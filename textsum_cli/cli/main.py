"""The `textsum` command."""

import io
import logging
import os
import sys
from typing import Annotated

import typer

from textsum_cli.cli import (
    average,
    build_vocab,
    check_plugin,
    decode,
    evaluate,
    export,
    inspect,
    listing,
    preprocess,
    score,
    serve,
    summarize,
    train,
    tune,
)
from textsum_cli.cli.command import Command
from textsum_cli.cli.process import configure_garbage_collector
from textsum_cli.errors import UserError
from textsum_cli.memory_errors import convert_memory_errors
from textsum_cli.platforms import is_broken_pipe
from textsum_cli.version import __version__
lazy from textsum_cli.cli.display import LogHandler, log_message, set_quiet
lazy from textsum_cli.distributed import DistributedContext

_MEMORY_HINT = (
    "Lower --batch-size, --beam, --workers or --devices, where the command has them, or use a "
    "smaller model or input."
)

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,  # rich's help pages would double the start-up time
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("summarize", cls=Command)(summarize.run_summarize)
app.command(cls=Command)(build_vocab.build_vocab)
app.command("preprocess", cls=Command)(preprocess.run_preprocess)
app.command("train", cls=Command)(train.run_train)
app.command("decode", cls=Command)(decode.run_decode)
app.command("serve", cls=Command)(serve.run_serve)
app.command("evaluate", cls=Command)(evaluate.run_evaluate)
app.command("score", cls=Command)(score.run_score)
app.command("average", cls=Command)(average.run_average)
app.command("export", cls=Command)(export.run_export)
app.command("tune", cls=Command)(tune.run_tune)
app.command("list", cls=Command)(listing.list_components)
app.command("inspect", cls=Command)(inspect.inspect_path)
app.command(cls=Command)(check_plugin.check_plugin)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"textsum {__version__}")
        raise typer.Exit


@app.callback()
def configure_logging(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Neural summarization: summarize a document, or train a model and score it.

    \b
      textsum summarize report.pdf

    \b
      textsum preprocess raw/ --out bin/
      textsum train bin/ --arch lstm-attn
      textsum decode --beam 4 > test.hyp
      textsum evaluate test.hyp --ref bin/
    """
    log = logging.getLogger("textsum_cli")
    log.handlers, log.propagate = [LogHandler()], False
    set_quiet(False)
    log.setLevel(
        logging.INFO if DistributedContext.from_environment().is_main_process else logging.ERROR
    )


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        configure_garbage_collector()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="\n")  # the input format of `evaluate`
    try:
        with convert_memory_errors("running the command", _MEMORY_HINT):
            app(
                arguments, prog_name="textsum", obj=sys.argv[1:] if arguments is None else arguments
            )
    except UserError as error:
        _exit_with_error(str(error))
    except OSError as error:
        if is_broken_pipe(error):  # typer does the same for EPIPE
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the last flush
            sys.exit(1)
        _exit_with_error(f"{error.filename}: {error.strerror}." if error.filename else str(error))


def _exit_with_error(message: str) -> None:
    log_message(f"Error: {message}", "red", logging.ERROR)
    sys.exit(1)

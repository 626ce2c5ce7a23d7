"""Shared command-line options, and options generated from the fields of `Settings` classes."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import msgspec
import typer

from textsum_cli.errors import UserError
from textsum_cli.settings import Settings, config
lazy from textsum_cli.data.vocab.prompt import parse_prompt, read_prompt_file
lazy from textsum_cli.data.vocab.protected_terms import read_terms_file

type CommandFunction = Callable[..., None]

Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any setting that `textsum list` shows."),
]
PresetName = Annotated[
    str | None, typer.Option("--preset", metavar="NAME", help="Settings from `textsum list`.")
]
Devices = Annotated[
    int | None,
    typer.Option(
        min=1, max=1024, metavar="N", help="Run in N processes: one per GPU, or on the CPU."
    ),
]
READ_OPTIONS = (
    "source_key",
    "summary_key",
    "summary_list",
    "id_key",
    "split_key",
    "sheet",
    "encoding",
    "skip_bad",
)
RawPaths = Annotated[
    list[Path],
    typer.Argument(
        metavar="RAW...", help="Directories with train, valid and test files, or files of pairs."
    ),
]
SplitName = Annotated[
    str | None,
    typer.Option("--split", metavar="NAME", help="The split of a directory: test, valid or train."),
]
PromptText = Annotated[
    str | None,
    typer.Option(
        "--prompt",
        metavar="TEXT",
        help="A pretrained model's instruction, with {source} and the record's other {fields}.",
    ),
]
PromptFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Read --prompt from a UTF-8 text file.")
]
OutputFile = Annotated[
    Path | None,
    typer.Option("--out", metavar="FILE", help="Output file. Default: standard output."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing --out file.")]
Quiet = Annotated[
    bool, typer.Option("--quiet", "-q", help="Print only results, warnings and errors.")
]
TermsFile = Annotated[
    Path | None,
    typer.Option(
        "--protected-terms",
        metavar="FILE",
        help="Phrases, one per line, that a summary has whole or not at all.",
    ),
]
UserDir = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Import custom architectures and searchers from DIR."),
]


def read_prompt(text: str | None, path: Path | None) -> str | None:
    """Return the validated prompt of --prompt or --prompt-file, if either is specified."""
    if path:
        if text is not None:
            raise UserError("--prompt cannot be combined with --prompt-file. Omit one of them.")
        text = read_prompt_file(path)
    if text is not None:
        parse_prompt(text)
    return text


def read_protected_terms(path: Path | None, encoding: str = "utf-8") -> config.Values:
    """Return the override of --protected-terms, if it is specified."""
    return {"protected_terms": read_terms_file(path, encoding)} if path else {}


def format_flags(values: config.Values) -> list[str]:
    """Convert `values` back to command-line arguments."""
    arguments: list[str] = []
    for key, value in values.items():
        if key == "extra_summary_keys":
            arguments += [argument for name in value for argument in ("--summary-key", name)]
        else:
            arguments += [f"--{key.replace('_', '-')}", *([] if value is True else [value])]
    return arguments


def _flatten_type_hint(hint: Any) -> list[Any]:
    if get_origin(hint) is Annotated:
        return _flatten_type_hint(get_args(hint)[0])
    if get_origin(hint) is Literal or not get_args(hint):
        return [hint]
    return [leaf for part in get_args(hint) for leaf in _flatten_type_hint(part)]


def describe_fields(settings_class: type[Settings]) -> dict[str, tuple[str, Any, str]]:
    """Map each field name to its metavar, default and help text."""
    hints, descriptions = get_type_hints(settings_class, include_extras=True), {}
    for field in msgspec.structs.fields(settings_class):
        hint = hints[field.name]
        leaf = _flatten_type_hint(hint)[0]
        metavars = {int: "N", float: "X", bool: "true|false"}
        metavar = "|".join(map(str, get_args(leaf))) or metavars.get(leaf, "TEXT")
        help_texts = [getattr(meta, "description", None) for meta in get_args(hint)[1:]]
        descriptions[field.name] = metavar, field.default, next(filter(None, help_texts), "")
    return descriptions


def add_settings_options(
    group: str, settings_class: type[Settings], *names: str, **renamed: str
) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that replaces the parameter `group` with options for `settings_class`.

    `names` selects fields (default: all), and `renamed` maps a field to a different flag name.
    The command receives the explicitly passed options as the dict `group`.
    """
    fields = describe_fields(settings_class)
    flags = {name: name for name in names or ([] if renamed else fields)} | renamed
    flags = {name: flags[name] for name in flags if name not in settings_class.REPEATABLE.values()}

    def create_parameter(name: str) -> inspect.Parameter:
        metavar, default, help_text = fields[name]
        flag = "--" + flags[name].replace("_", "-")
        help_text += "" if default is None else f" Default: {default}."
        option = typer.Option(flag, metavar=metavar, help=help_text)
        annotation: Any = Annotated[str | None, option]
        if name in settings_class.REPEATABLE:
            annotation = Annotated[list[str] | None, option]
        if default is False:
            annotation = Annotated[bool | None, typer.Option(flag, help=fields[name][2])]
        return inspect.Parameter(
            f"{group}_{name}", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )

    def decorate_command(command: CommandFunction) -> CommandFunction:
        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            overrides = {name: arguments.pop(f"{group}_{name}") for name in flags}
            overrides = {
                name: value for name, value in overrides.items() if value not in (None, False)
            }
            for name, extra_name in settings_class.REPEATABLE.items():
                if values := overrides.pop(name, None):
                    overrides[name], *extra_values = dict.fromkeys(values)
                    overrides |= {extra_name: extra_values} if extra_values else {}
            config.build_settings(settings_class, overrides)  # validate before any slow import
            command(**arguments, **{group: overrides})

        parameters = list(inspect.signature(command).parameters.values())
        index = [parameter.name for parameter in parameters].index(group)
        parameters[index : index + 1] = map(create_parameter, flags)
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        return run_command

    return decorate_command

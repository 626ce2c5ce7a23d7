"""Parsing and validation of settings from presets, config files and the command line."""

import re
import tomllib
from collections.abc import Hashable, Iterable, Mapping
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

import msgspec

from textsum_cli.errors import UserError, create_unknown_name_error
from textsum_cli.settings import RuntimeSettings, Settings

Values = dict[str, Any]
Groups = Mapping[str, type[Settings]]


def _normalize_number(value: Any) -> Any:
    """Rewrite the forms .5, 5. and +1, which msgspec rejects, as JSON numbers."""
    is_non_json_number = isinstance(value, str) and re.fullmatch(
        r"[+-]?(\.\d+(e-?\d+)?|\d+\.)|\+\d+(\.\d+)?", value
    )
    return str(float(value)).removesuffix(".0") if is_non_json_number else value


def _normalize_value(value: Any, hint: Any) -> Any:
    """Prepare a command-line string for a field of type `hint`. Commas separate a tuple's items."""
    if hint in (str, str | None):
        return value
    if isinstance(value, str) and any(get_origin(arg) is tuple for arg in get_args(hint)):
        return [_normalize_number(item.strip()) for item in value.split(",")]
    return _normalize_number(value)


def _unwrap_scalar(value: Any) -> Any:
    """Convert a NumPy scalar or a 0-dimensional tensor to the Python value that msgspec expects."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _list_keys(settings_class: type[Settings]) -> tuple[str, ...]:
    return settings_class.__struct_fields__ + settings_class.ALIASES


def _expand_aliases(settings_class: type[Settings], values: Mapping[str, Any]) -> Values:
    """Expand the aliases in one layer of settings. An explicit field overrides an alias."""
    explicit = {key: value for key, value in values.items() if key not in settings_class.ALIASES}
    return settings_class.expand_aliases(dict(values)) | explicit


def build_settings[S: Settings](settings_class: type[S], values: Mapping[str, Any]) -> S:
    """Validate `values`, which may be command-line strings, and convert to `settings_class`."""
    for key in values:
        if key not in _list_keys(settings_class):
            raise create_unknown_name_error("setting", key, _list_keys(settings_class))
    values = {key: _unwrap_scalar(value) for key, value in values.items()}
    values, hints = _expand_aliases(settings_class, values), get_type_hints(settings_class)
    normalized = {key: _normalize_value(value, hints.get(key)) for key, value in values.items()}
    try:
        return msgspec.convert(normalized, settings_class, strict=False)
    except msgspec.ValidationError as error:
        reason, _, json_path = str(error).partition(" - at `$.")
        key = json_path.rstrip("`").partition("[")[0]
        subject = f"{key} = {values[key]!r}" if key in values else "the settings"
        raise UserError(f"Cannot use {subject}: {reason.replace('`', '')}.") from None


def get_values(settings: Settings) -> Values:
    return msgspec.structs.asdict(settings)


def get_changed_values(settings: Settings) -> Values:
    """Return the fields of `settings` that differ from their defaults."""
    defaults = get_values(type(settings)())
    return {key: value for key, value in get_values(settings).items() if value != defaults[key]}


def format_values(values: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items() if value is not None)


def parse_assignments(assignments: Iterable[str]) -> Values:
    """Parse the KEY=VALUE strings of --set."""
    values = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise UserError(f"--set takes KEY=VALUE, not '{assignment}'.")
        values[key.strip()] = value.strip()
    return values


def _parse_value(value: Any) -> Any:
    """Return `value` in a form in which 4, "4" and "4.0" are equal, as are True and "true"."""
    if str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    try:
        return Decimal(str(value))
    except InvalidOperation:
        return value


def reject_conflicts(assignments: Iterable[tuple[Hashable, str, Any]]) -> None:
    """Raise UserError if two (destination, description, value) entries set different values."""
    first_entries: dict[Hashable, tuple[str, Any]] = {}
    for destination, description, value in assignments:
        first_description, first_value = first_entries.setdefault(destination, (description, value))
        if value != first_value and _parse_value(value) != _parse_value(first_value):
            raise UserError(
                f"{first_description} conflicts with {description}: the setting takes one value. "
                "Remove one of them."
            )


def read_config(path: Path) -> Values:
    """Read a TOML file into keys of the form `group.key`."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not a TOML file in UTF-8: {error}.") from None
    values: Values = {}
    for name, value in table.items():
        if isinstance(value, dict):
            values |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            values[name] = value
    return values


def mark_explicit_min_length(values: Mapping[str, Any]) -> Values:
    """Return user-specified decoding `values`, with strict_min_length if they set min_length."""
    is_explicit = values.get("min_length") is not None
    return ({"strict_min_length": True} if is_explicit else {}) | dict(values)


def list_presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.toml"))}


def read_preset(name: str | None) -> Values:
    if name is None:
        return {}
    if name not in list_presets():
        raise create_unknown_name_error("preset", name, list_presets())
    return read_config(list_presets()[name])


def select_group(values: Mapping[str, Any], group: str) -> Values:
    prefix = f"{group}."
    return {
        key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)
    }


def get_field_name(key: str) -> str:
    """Return `key` without its group and with underscores: `max_length` for `decode.max-length`."""
    return key.replace("-", "_").rpartition(".")[2]


def partition_by_group(
    groups: Groups, values: Mapping[str, Any], allows_conflicts: bool = False
) -> dict[str, Values]:
    """Split one layer of settings by group, and expand its aliases.

    `group.key` belongs to the named group, and a bare `key` to the first group that accepts it.
    Two keys for one field must have the same value. If `allows_conflicts`, the later one applies.
    """
    destinations: dict[str, tuple[str, str]] = {}
    for group, settings_class in groups.items():
        for field in _list_keys(settings_class):
            destinations.setdefault(field, (group, field))
            destinations[f"{group}.{field}"] = (group, field)
    partitions: dict[str, Values] = {group: {} for group in groups}
    assignments = []
    for key, value in values.items():
        destination = destinations.get(key.replace("-", "_"))
        if destination is None:
            known_keys = [known for known in destinations if ("." in known) == ("." in key)]
            raise create_unknown_name_error("setting", key, known_keys)
        partitions[destination[0]][destination[1]] = value
        assignments.append((destination, f"{key}={value}", value))
    if not allows_conflicts:
        reject_conflicts(assignments)
    return {group: _expand_aliases(groups[group], partitions[group]) for group in groups}


def split_runtime_settings(values: Values) -> tuple[Values, Values]:
    """Split `values` into decoding settings and runtime settings."""
    runtime = {key: values[key] for key in values.keys() & RuntimeSettings.__struct_fields__}
    return {key: value for key, value in values.items() if key not in runtime}, runtime

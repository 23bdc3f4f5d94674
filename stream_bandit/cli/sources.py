"""Merges the sources of settings: flags, then STREAM_BANDIT_* variables, then a TOML file."""

import difflib
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_origin

from pydantic import ValidationError

from stream_bandit.cli.terminal import warn
from stream_bandit.errors import InvalidInput, explain
from stream_bandit.settings import Settings

VARIABLE_PREFIX = "STREAM_BANDIT_"
TABLES = [name for name, field in Settings.model_fields.items() if get_origin(field.annotation) is dict]
LISTS = [name for name, field in Settings.model_fields.items() if get_origin(field.annotation) is list]
_PROPERTY_TABLES = ("kafka", "registry_config")


def load_settings(flags: Mapping[str, Any], config: Path | None) -> Settings:
    given = {name: parse_pairs(name, value) if name in TABLES else value for name, value in flags.items()}
    merged: dict[str, Any] = {}
    for source in (_from_file(config) if config else {}, _from_variables(), given):
        for name, value in source.items():
            merged[name] = {**merged.get(name, {}), **value} if name in TABLES else value
    try:
        return Settings.model_validate(merged)
    except ValidationError as error:
        raise InvalidInput(f"Bad setting: {explain(error)}") from None


def parse_pairs(name: str, items: Iterable[str]) -> dict[str, str]:
    pairs = [item.partition("=") for item in items]
    if not all(key.strip() and equals for key, equals, _ in pairs):
        raise InvalidInput(f"Write each entry of {name} as NAME=VALUE.")
    return {key.strip(): value for key, _, value in pairs}


def _from_variables() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for variable, value in os.environ.items():
        name = variable.removeprefix(VARIABLE_PREFIX).lower()
        if not variable.startswith(VARIABLE_PREFIX) or not value or name == "config":
            continue
        if table := next((table for table in TABLES if name.startswith(f"{table}_")), None):
            key = name.removeprefix(f"{table}_").replace("_", "." if table in _PROPERTY_TABLES else "-")
            found.setdefault(table, {})[key] = value
        elif name in TABLES:
            raise InvalidInput(f"Bad setting: {variable}: give each entry a variable of its own, {variable}_NAME.")
        elif name in Settings.model_fields:
            found[name] = value.split(",") if name in LISTS else value
        elif meant := _nearest(name):
            # Not an error: Kubernetes makes variables with this prefix for a service named stream-bandit.
            warn(f"{variable} is not a setting. Did you mean {VARIABLE_PREFIX}{meant.upper()}?")
    return found


def _from_file(path: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InvalidInput(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InvalidInput(f"The settings file {path} is not TOML in UTF-8: {error}") from None
    found = {key.replace("-", "_"): value for key, value in document.items()}
    for name, value in found.items():
        if name not in Settings.model_fields:
            hint = f" Did you mean {meant}?" if (meant := _nearest(name)) else ""
            raise InvalidInput(f"{path}: {name} is not a setting.{hint}")
        if name in TABLES:
            if not isinstance(value, dict):
                raise InvalidInput(f"{path}: {name} must be a table, [{name}].")
            found[name] = _dotted(value)
    return found


def _dotted(table: dict[str, Any], start: str = "") -> dict[str, Any]:
    """TOML reads an unquoted `sasl.username` as a table in a table."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _dotted(value, f"{start}{key}.") if isinstance(value, dict) else {start + key: value}
    return flat


def _nearest(name: str) -> str | None:
    return next(iter(difflib.get_close_matches(name, Settings.model_fields, 1, 0.75)), None)

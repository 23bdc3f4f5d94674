"""Gives a command its Settings, from flags, then STREAM_BANDIT_* variables, then a TOML file."""

import difflib
import functools
import inspect
import os
import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer
from pydantic import ValidationError
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from stream_bandit import logs
from stream_bandit.cli.options import parse_pairs
from stream_bandit.cli.output import warn
from stream_bandit.errors import InvalidInput, explain
from stream_bandit.settings import Settings

Command = Callable[..., None]
KAFKA = ("brokers", "kafka", "topics", "registry", "registry_config", "writer_schemas", "bare_schemas")
EVERYTHING = tuple(Settings.model_fields)
VARIABLE_PREFIX = "STREAM_BANDIT_"
TABLES = [name for name, field in Settings.model_fields.items() if get_origin(field.annotation) is dict]
LISTS = [name for name, field in Settings.model_fields.items() if get_origin(field.annotation) is list]
_PROPERTY_TABLES = ("kafka", "registry_config")

_ENGINE_HELP = {
    "policy": "How ads are chosen: NAME, NAME:key=value,... or your own module:Class.",
    "window_s": "A click counts for this many seconds after its request.",
    "floor": "The share of traffic spread evenly over the eligible ads.",
    "seed": "Makes the random draws repeatable.",
}
_SHORT_FLAGS = {"kafka": ["-X"], "topics": ["--topic"], "writer_schemas": ["--writer-schema"]}
_SHORT_FLAGS |= {"bare_schemas": ["--bare-schema"]}


def with_settings(*shown: str) -> Callable[[Command], Command]:
    """Give a command a flag for every setting, and pass it the result as `settings`.

    Every command takes every flag, so that one set of flags serves them all, but its help lists only `shown`.
    If the command has a parameter with a setting's name, that flag is the command's own.
    """

    def decorate(command: Command) -> Command:
        def call(context: typer.Context, flags: dict[str, Any], own: dict[str, Any]) -> None:
            flags = {**(context.obj or {}), **flags}
            config = flags.pop("config", None)
            settings = load_settings(flags, config)
            logs.configure(settings.log_level, settings.log_format)
            command(settings=settings, **own)

        return _add_flags(command, {"config", "prefix", *shown}, call)

    return decorate


def remember_settings(root: Command) -> Command:
    """Let the settings' flags come before the command's name too."""

    def call(context: typer.Context, flags: dict[str, Any], _own: dict[str, Any]) -> None:
        context.obj = flags

    return _add_flags(root, (), call, config_variable=f"{VARIABLE_PREFIX}CONFIG")


def _add_flags(command: Command, shown: Collection[str], call: Command, config_variable: str | None = None) -> Command:
    own = {name: p for name, p in inspect.signature(command).parameters.items() if name != "settings"}
    config = typer.Option(help="A TOML file of settings.", envvar=config_variable, hidden="config" not in shown)
    added = {name: _flag(name, name in shown) for name in Settings.model_fields if name not in own}
    added["config"] = Annotated[Path | None, config]

    @functools.wraps(command)
    def wrapper(invocation: typer.Context, **given: Any) -> None:
        flags = {name: given[name] for name in added if given[name] is not None}
        call(invocation, flags, {name: given[name] for name in own})

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [
        inspect.Parameter("invocation", keyword, annotation=typer.Context),
        *(parameter.replace(kind=keyword) for parameter in own.values()),
        *(inspect.Parameter(name, keyword, default=None, annotation=flag) for name, flag in added.items()),
    ]
    # Typer finds a command's options in its signature.
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _flag(name: str, shown: bool) -> Any:
    """Return a setting's flag. Its value stays text, since `Settings` converts and checks values from every source."""
    field = Settings.model_fields[name]
    flag, text = name.replace("_", "-"), field.description or _ENGINE_HELP.get(name, "")
    if field.annotation is bool:
        return Annotated[bool | None, typer.Option(f"--{flag}/--no-{flag}", help=text, hidden=not shown)]
    names = [*_SHORT_FLAGS.get(name, []), f"--{flag}"]
    if name in TABLES or name in LISTS:
        metavar = "NAME=VALUE" if name in TABLES else "FILE"
        return Annotated[
            list[str] | None, typer.Option(*names, help=f"{text} Repeatable.", metavar=metavar, hidden=not shown)
        ]
    text += f"  [default: {field.default}]" if field.default not in (None, "") else ""
    return Annotated[str | None, typer.Option(*names, help=text, metavar="VALUE", hidden=not shown)]


def load_settings(flags: Mapping[str, Any], config: Path | None) -> Settings:
    """Merge the flags, the variables and the file. A table such as `kafka` takes entries from all three."""
    given: dict[str, Any] = {
        name: dict(parse_pairs(name, value)) if name in TABLES else value for name, value in flags.items()
    }
    _check_variable_names()
    try:
        return _LayeredSettings(**given, config=config)  # type: ignore[call-arg]
    except ValidationError as error:
        raise InvalidInput(f"Bad setting: {explain(error)}") from None


class _LayeredSettings(Settings, BaseSettings):
    """Only the command line uses this class, so that a program's own `Settings(...)` reads no variables."""

    model_config = SettingsConfigDict(
        env_prefix=VARIABLE_PREFIX,
        env_ignore_empty=True,
        env_nested_delimiter="_",
        env_nested_max_split=1,
        defer_build=True,  # --help does not need the validator.
    )

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: Any, *_: Any, **__: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        config = init_settings.init_kwargs.pop("config")
        file = InitSettingsSource(settings_cls, _from_file(config) if config else {})
        return init_settings, _Variables(settings_cls), file


class _Variables(EnvSettingsSource):
    def decode_complex_value(self, field_name: str, field: Any, value: Any) -> Any:
        return value  # A password that looks like JSON must stay text.

    def __call__(self) -> dict[str, Any]:
        """A variable's name cannot hold a dot or a dash, so STREAM_BANDIT_KAFKA_LINGER_MS sets linger.ms."""
        found = super().__call__()
        for table in found.keys() & TABLES:
            separator = "." if table in _PROPERTY_TABLES else "-"
            found[table] = {key.replace("_", separator): value for key, value in found[table].items()}
        return found | {name: found[name].split(",") for name in found.keys() & LISTS}


def _check_variable_names() -> None:
    for variable, value in os.environ.items():
        name = variable.removeprefix(VARIABLE_PREFIX).lower()
        if not variable.startswith(VARIABLE_PREFIX) or not value:
            continue
        if name in TABLES:
            raise InvalidInput(f"Bad setting: {variable}: give each entry a variable of its own, {variable}_NAME.")
        is_known = name in (*Settings.model_fields, "config") or any(name.startswith(f"{table}_") for table in TABLES)
        if not is_known and (meant := _nearest(name)):
            # This is not an error, since Kubernetes makes variables with this prefix for a service named stream-bandit.
            warn(f"{variable} is not a setting. Did you mean {VARIABLE_PREFIX}{meant.upper()}?")


def _from_file(path: Path) -> dict[str, Any]:
    """Read a TOML file. The library's own reader would pass over a missing file, and refuse a byte order mark."""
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
    """Flatten nested tables, since TOML reads an unquoted `sasl.username` as a table in a table."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _dotted(value, f"{start}{key}.") if isinstance(value, dict) else {start + key: value}
    return flat


def _nearest(name: str) -> str | None:
    return next(iter(difflib.get_close_matches(name, Settings.model_fields, 1, 0.75)), None)

"""Gives a command one flag for each field of `Settings`."""

import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from stream_bandit import logs
from stream_bandit.cli.sources import LISTS, TABLES, VARIABLE_PREFIX, load_settings
from stream_bandit.settings import Settings

Command = Callable[..., None]
KAFKA = ("brokers", "kafka", "topics", "registry", "registry_config", "writer_schemas", "bare_schemas")
EVERYTHING = tuple(Settings.model_fields)

_ENGINE_HELP = {
    "policy": "How ads are chosen: NAME or NAME:key=value,...",
    "window_s": "A click counts for this many seconds after its request.",
    "floor": "The share of traffic spread evenly over the eligible ads.",
    "seed": "Makes the random draws repeatable.",
}
_SHORT_FLAGS = {"kafka": ["-X"], "topics": ["--topic"], "writer_schemas": ["--writer-schema"]}
_SHORT_FLAGS |= {"bare_schemas": ["--bare-schema"]}


def with_settings(*shown: str) -> Callable[[Command], Command]:
    """The command gets `settings`. It takes every flag, so that one set serves all commands; help lists `shown`.

    Where the command has a parameter of a setting's name, that flag is the command's own.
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
    """Lets the flags stand before the command's name too."""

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
    """Values stay text here: `Settings` converts and checks them, whichever source they came from."""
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

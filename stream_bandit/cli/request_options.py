"""The flags that describe one request, for `request` and `why`."""

from typing import Annotated, Any

import typer
from pydantic import TypeAdapter, ValidationError

from stream_bandit.cli.sources import parse_pairs
from stream_bandit.errors import InvalidInput, explain

Placement = Annotated[str, typer.Option(help="Where the ad would be shown.")]
UserId = Annotated[str | None, typer.Option(help="Who would see it.")]
Context = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A feature. Repeatable.")]
Numbers = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A quantity. Repeatable.")]
Candidates = Annotated[list[str] | None, typer.Option(metavar="ID", help="Choose among these. Repeatable.")]
Exclude = Annotated[list[str] | None, typer.Option(metavar="ID", help="Never this ad. Repeatable.")]


def parsed(flag: str, kind: Any, value: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise InvalidInput(f"{flag}: {explain(error)}") from None


def features_of(context: Context, numbers: Numbers) -> dict[str, Any]:
    """A request's `context` and `numbers`."""
    return {
        "context": parse_pairs("--context", context or ()),
        "numbers": parsed("--number", dict[str, float], parse_pairs("--number", numbers or ())),
    }

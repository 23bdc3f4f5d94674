"""The options that several commands share: those that describe a log, and those that describe a request."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import TypeAdapter, ValidationError

from stream_bandit.cli.times import time_ago
from stream_bandit.errors import InvalidInput, explain
from stream_bandit.timing import SystemClock

if TYPE_CHECKING:
    from stream_bandit.backtest import Layout, Period
    from stream_bandit.backtest.sources.file import Propensities

FORMATS = "CSV, Parquet, JSON Lines, Avro or DSJSON"
Columns = Annotated[
    list[str] | None, typer.Option(metavar="NAME=YOURS", help="Say which column is which: ad_id=item_id. Repeatable.")
]
ContextColumns = Annotated[
    list[str] | None, typer.Option("--context", metavar="NAME,...", help="Columns to use as text features.")
]
NumberColumns = Annotated[
    list[str] | None, typer.Option(metavar="NAME,...", help="Columns to use as numeric features.")
]
Uniform = Annotated[bool, typer.Option("--uniform", help="The file has no propensities: all ads had the same chance.")]
Start = Annotated[str | None, typer.Option("--from", metavar="TIME", help="ISO 8601, epoch, or how long ago: 2h.")]
End = Annotated[str | None, typer.Option("--to", metavar="TIME", help="Use only impressions before this time.")]

Placement = Annotated[str, typer.Option(help="Where the ad would be shown.")]
UserId = Annotated[str | None, typer.Option(help="Who would see it.")]
Context = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A feature. Repeatable.")]
Numbers = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A quantity. Repeatable.")]
Candidates = Annotated[list[str] | None, typer.Option(metavar="ID", help="Choose among these. Repeatable.")]
Exclude = Annotated[list[str] | None, typer.Option(metavar="ID", help="Never this ad. Repeatable.")]


def layout_of(
    columns: list[str] | None, context: list[str] | None, numbers: list[str] | None, propensities: "Propensities"
) -> "Layout":
    from stream_bandit.backtest import Layout

    pairs = [column.partition("=") for column in columns or ()]
    if not all(theirs.strip() for _, _, theirs in pairs):
        raise InvalidInput("Write --column as NAME=YOUR_COLUMN, such as ad_id=item_id.")
    context, numbers = ([n.strip() for item in given or () for n in item.split(",")] for given in (context, numbers))
    return Layout({ours.strip(): theirs for ours, _, theirs in pairs}, context, numbers, propensities)


def period_of(start: str | None, end: str | None) -> "Period":
    from stream_bandit.backtest import Period
    from stream_bandit.backtest.sources.cells import parse_moment

    def moment(flag: str, text: str) -> int:
        return time_ago(text, SystemClock().now_ms()) or parse_moment(flag, text)

    given = {"start": ("--from", start), "end": ("--to", end)}
    period = Period(**{name: moment(flag, text) for name, (flag, text) in given.items() if text is not None})
    if period.start >= period.end:
        raise InvalidInput("--from must be before --to.")
    return period


def parse_pairs(name: str, items: Iterable[str]) -> dict[str, str]:
    pairs = [item.partition("=") for item in items]
    if not all(key.strip() and equals for key, equals, _ in pairs):
        raise InvalidInput(f"Write each entry of {name} as NAME=VALUE.")
    return {key.strip(): value for key, _, value in pairs}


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

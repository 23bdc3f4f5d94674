"""What the commands that read a log have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from stream_bandit.cli.times import time_ago
from stream_bandit.errors import InvalidInput
from stream_bandit.timing import SystemClock

if TYPE_CHECKING:
    from stream_bandit.backtest import Layout, Period
    from stream_bandit.backtest.layout import Propensities
    from stream_bandit.backtest.log import Progress

FORMATS = "CSV, Parquet, JSON Lines, Avro or DSJSON"
Columns = Annotated[
    list[str] | None, typer.Option(metavar="NAME=YOURS", help="Say which column is which: ad_id=item_id. Repeatable.")
]
Context = Annotated[
    list[str] | None, typer.Option("--context", metavar="NAME,...", help="Columns to use as text features.")
]
Numbers = Annotated[list[str] | None, typer.Option(metavar="NAME,...", help="Columns to use as numeric features.")]
Uniform = Annotated[bool, typer.Option("--uniform", help="The file has no propensities: all ads had the same chance.")]
Start = Annotated[str | None, typer.Option("--from", metavar="TIME", help="ISO 8601, epoch, or how long ago: 2h.")]
End = Annotated[str | None, typer.Option("--to", metavar="TIME", help="Use only impressions before this time.")]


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
    from stream_bandit.backtest.cells import parse_moment

    def moment(flag: str, text: str) -> int:
        return time_ago(text, SystemClock().now_ms()) or parse_moment(flag, text)

    given = {"start": ("--from", start), "end": ("--to", end)}
    period = Period(**{name: moment(flag, text) for name, (flag, text) in given.items() if text is not None})
    if period.start >= period.end:
        raise InvalidInput("--from must be before --to.")
    return period


@contextmanager
def progress_bar() -> Iterator["Progress"]:
    from rich import console, progress

    errors = console.Console(stderr=True)
    columns = ("{task.description}", progress.BarColumn(), "{task.completed:,} rows", progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("Reading", total=None)
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total)

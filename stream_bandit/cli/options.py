"""The options that several commands share: times, and those that describe a log or a request."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from pydantic import TypeAdapter, ValidationError

from stream_bandit.engine import YEAR_9000
from stream_bandit.errors import InvalidInput, explain
from stream_bandit.times import DateOrder, UnclearTime, iso_time, parse_time

TIME_HELP = "An ISO 8601 time (UTC unless it has an offset), or how long ago: 90s, 15m, 2h, 1d."
FORMATS = "CSV, .xlsx, Parquet, JSON Lines, Avro or Vowpal Wabbit's: a file, a folder or a glob"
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
DateOrderFlag = Annotated[
    DateOrder | None, typer.Option(help="Whether 01/07/2025 in the file has its day or its month first.")
]
Start = Annotated[str | None, typer.Option("--from", metavar="TIME", help="ISO 8601, epoch, or how long ago: 2h.")]
End = Annotated[str | None, typer.Option("--to", metavar="TIME", help="Use only impressions before this time.")]

Placement = Annotated[str, typer.Option(help="Where the ad would be shown.")]
UserId = Annotated[str | None, typer.Option(help="Who would see it.")]
Context = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUE", help="A feature. Repeat a name to give it several values.")
]
Numbers = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A quantity. Repeatable.")]
Candidates = Annotated[list[str] | None, typer.Option(metavar="ID", help="Choose among these. Repeatable.")]
Exclude = Annotated[list[str] | None, typer.Option(metavar="ID", help="Never this ad. Repeatable.")]


def columns_of(columns: list[str] | None) -> dict[str, str]:
    """Return the file's own name for each column that --column names."""
    pairs = [column.partition("=") for column in columns or ()]
    if not all(theirs.strip() for _, _, theirs in pairs):
        raise InvalidInput("Write --column as NAME=YOUR_COLUMN, such as ad_id=item_id.")
    named = {ours.strip(): theirs for ours, _, theirs in pairs}
    if len(named) < len(set(pairs)):
        raise InvalidInput("--column gives one name two columns. For several features, write --context a,b.")
    return named


def past_time(flag: str, text: str, now_ms: int) -> int:
    """Return a flag's time in epoch milliseconds, and refuse one that is in the future."""
    with _explaining_time(flag, text):
        epoch_ms = parse_time(text, "utc", now_ms)
    if epoch_ms > now_ms:
        raise InvalidInput(f"{text} is in the future: it is now {iso_time(now_ms)}. A time with no offset is UTC.")
    return epoch_ms


def request_time(flag: str, text: str, now_ms: int) -> int:
    """Return a flag's time in epoch milliseconds. It is compared with ads' flights, so like them it needs an offset."""
    with _explaining_time(flag, text, "is not a time with an offset"):
        epoch_ms = parse_time(text, "refuse", now_ms)
        if not 0 <= epoch_ms <= YEAR_9000:
            raise ValueError("no flight can hold this time")
    return epoch_ms


@contextmanager
def _explaining_time(flag: str, text: str, fault: str = "is not a time") -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        cause = (
            "is not a time with one meaning: its day or its month may come first"
            if isinstance(error, UnclearTime)
            else fault
        )
        raise InvalidInput(f"{flag}: {text!r} {cause}. Write 2025-07-01T09:30:00Z, or 15m for so long ago.") from None


def parse_pairs(name: str, items: Iterable[str]) -> list[tuple[str, str]]:
    """Return the NAME=VALUE entries of the flag or setting called `name`."""
    pairs = [item.partition("=") for item in items]
    if not all(key.strip() and equals for key, equals, _ in pairs):
        raise InvalidInput(f"Write each entry of {name} as NAME=VALUE.")
    return [(key.strip(), value) for key, _, value in pairs]


def features_of(context: Context, numbers: Numbers) -> dict[str, Any]:
    """Return a request's `context`, `tags` and `numbers`. A name that --context gives several values is a tag."""
    values, given = defaultdict(list), parse_pairs("--number", numbers or ())
    for name, value in dict.fromkeys(parse_pairs("--context", context or ())):
        values[name].append(value)
    if repeated := [name for name, count in Counter(name for name, _ in given).items() if count > 1]:
        raise InvalidInput(f"--number gives {repeated[0]} more than once. A number has one value.")
    try:
        quantities = TypeAdapter(dict[str, float]).validate_python(dict(given))
    except ValidationError as error:
        raise InvalidInput(f"--number: {explain(error)}") from None
    if unusable := [name for name, value in quantities.items() if not math.isfinite(value)]:
        raise InvalidInput(f"--number gives {unusable[0]} as NaN or infinity. Leave out a number that is not known.")
    return {
        "context": {name: own[0] for name, own in values.items() if len(own) == 1},
        "tags": {name: own for name, own in values.items() if len(own) > 1},
        "numbers": quantities,
    }

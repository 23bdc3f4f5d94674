"""`run_backtest`, which the command calls too, and the opening of a log from plain arguments."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import date
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError

from stream_bandit.admin.ad_file import read_ads
from stream_bandit.backtest.log import Log, Period, Progress, no_progress
from stream_bandit.backtest.replay.candidate import load_contenders
from stream_bandit.backtest.report.result import Result
from stream_bandit.backtest.run import evaluate
from stream_bandit.backtest.sources.file import open_file
from stream_bandit.backtest.sources.layout import Layout, Propensities
from stream_bandit.backtest.sources.topics import open_topics
from stream_bandit.engine import Ad, Options, ads_from
from stream_bandit.errors import InvalidInput, explain
from stream_bandit.policies import DEFAULT_POLICY, Policy, PolicyLike
from stream_bandit.settings import Settings
from stream_bandit.times import DateOrder, parse_time
from stream_bandit.timing import SystemClock

Names: TypeAlias = str | Iterable[str]  # Text may hold several, with commas between them.
Moment: TypeAlias = str | int | date | None


def _names(given: Names | None) -> list[str]:
    items = [given] if isinstance(given, str) else given if given is not None else ()
    return list(dict.fromkeys(name.strip() for item in items for name in str(item).split(",") if name.strip()))


def period_of(start: Moment, end: Moment) -> Period:
    """Return the period that --from and --to give. Either may be left out."""
    now_ms = SystemClock().now_ms()

    def parse(flag: str, given: Moment) -> int:
        try:
            return parse_time(str(given), "utc", now_ms, allow_small_numbers=True)
        except ValueError:
            raise InvalidInput(
                f"{flag}: {given!r} is not a time with one meaning. Write 2025-07-01T09:30:00Z, or 15m for so long ago."
            ) from None

    ends = {"start": ("--from", start), "end": ("--to", end)}
    period = Period(**{name: parse(flag, given) for name, (flag, given) in ends.items() if given is not None})
    if period.start >= period.end:
        raise InvalidInput("--from must be before --to.")
    return period


def _ads(given: Any, timezone: str, date_order: DateOrder | None) -> list[Ad]:
    if isinstance(given, str | PathLike):
        return read_ads(Path(given), timezone, date_order)
    return ads_from(() if given is None else given)


def open_history(
    log: Any,
    options: Options,
    *,
    columns: Mapping[str, str] | None = None,
    context: Names | None = None,
    numbers: Names | None = None,
    start: Moment = None,
    end: Moment = None,
    date_order: DateOrder | None = None,
    progress: Progress = no_progress,
) -> AbstractContextManager[Log]:
    """Open a log to learn from. It needs no propensities, and its rows may be counts of impressions and clicks."""
    layout = Layout(columns or {}, _names(context), _names(numbers), "optional", date_order)
    return open_file(log, options, layout, period_of(start, end), progress=progress)


def run_backtest(
    log: Any,
    policies: PolicyLike | Sequence[PolicyLike] = DEFAULT_POLICY,
    by: Names | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    context: Names | None = None,
    numbers: Names | None = None,
    uniform: bool = False,
    ads: str | PathLike[str] | Iterable[Mapping[str, Any]] | None = None,
    start: Moment = None,
    end: Moment = None,
    date_order: DateOrder | None = None,
    window_s: float | None = None,
    floor: float | None = None,
    seed: int | None = None,
    timezone: str | None = None,
    on_open: Callable[[Log], object] | None = None,
    progress: Progress = no_progress,
) -> Result:
    """Estimate what each policy would have earned on logged traffic, and say whether any beats what was served.

    `log` is a pandas, polars or Arrow table; a file, a folder, a glob or a list of those; or a deployment's
    `Settings`, to replay its topics. A policy is a built-in one's name, "module:Class", a class, an instance, or
    "column:NAME" for a column that holds a policy's probability of each logged ad. `by` names the columns, or day,
    hour or weekday, whose values make segments. The other arguments are the options of `stream-bandit backtest`, with
    `columns` as in {"ad_id": "item_id"}, and `start` and `end` for --from and --to. `on_open` is called with the
    joined log before the replay.
    """
    contenders = load_contenders([policies] if isinstance(policies, str | Policy | type) else policies)
    in_columns, keys = [own for own in contenders.values() if isinstance(own, str)], _names(by)
    given = {"window_s": window_s, "floor": floor, "seed": seed, "timezone": timezone}
    given = {name: value for name, value in given.items() if value is not None}
    try:
        options = Options.model_validate(given)
    except ValidationError as error:
        raise InvalidInput(explain(error)) from None
    period = period_of(start, end)
    if isinstance(log, Settings):
        if columns or context or numbers or uniform or ads is not None or date_order or in_columns:
            raise InvalidInput(
                "--column, --context, --numbers, --uniform, --ads, --date-order and column: policies describe a file, "
                "and none was given."
            )
        options = log.model_copy(update=options.model_dump(exclude_unset=True))
        opening = open_topics(options, period, progress)
    else:
        propensities: Propensities = "uniform" if uniform else "logged"
        layout = Layout(columns or {}, _names(context), _names(numbers), propensities, date_order, keys, in_columns)
        opening = open_file(log, options, layout, period, _ads(ads, options.timezone, date_order), progress)
    with opening as opened:
        if on_open:
            on_open(opened)
        return evaluate(opened, contenders, options, keys, progress)

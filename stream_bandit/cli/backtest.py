"""`backtest` and `warm-start`: the commands that read a log."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream_bandit.cli.options import KAFKA, with_settings
from stream_bandit.cli.terminal import AsJson, print_json, print_table, say
from stream_bandit.errors import InvalidInput
from stream_bandit.policies import parse_policy
from stream_bandit.settings import Settings

if TYPE_CHECKING:
    from stream_bandit.backtest import Layout, Period, Result
    from stream_bandit.backtest.files import Propensities
    from stream_bandit.backtest.log import Progress

_FORMATS = "CSV, Parquet, JSON Lines, Avro or DSJSON"
Columns = Annotated[
    list[str] | None, typer.Option(metavar="NAME=YOURS", help="Say which column is which: ad_id=item_id. Repeatable.")
]
Context = Annotated[
    list[str] | None, typer.Option("--context", metavar="NAME,...", help="Columns to use as text features.")
]
Numbers = Annotated[list[str] | None, typer.Option(metavar="NAME,...", help="Columns to use as numeric features.")]
Uniform = Annotated[bool, typer.Option("--uniform", help="The file has no propensities: all ads had the same chance.")]
Start = Annotated[str | None, typer.Option("--from", metavar="TIME", help="The first time to use: ISO 8601 or epoch.")]
End = Annotated[str | None, typer.Option("--to", metavar="TIME", help="Use only impressions before this time.")]


def _layout(
    columns: list[str] | None, context: list[str] | None, numbers: list[str] | None, propensities: "Propensities"
) -> "Layout":
    from stream_bandit.backtest import Layout

    pairs = [column.partition("=") for column in columns or ()]
    if not all(theirs.strip() for _, _, theirs in pairs):
        raise InvalidInput("Write --column as NAME=YOUR_COLUMN, such as ad_id=item_id.")
    context, numbers = ([n.strip() for item in given or () for n in item.split(",")] for given in (context, numbers))
    return Layout({ours.strip(): theirs for ours, _, theirs in pairs}, context, numbers, propensities)


def _period(start: str | None, end: str | None) -> "Period":
    from stream_bandit.backtest import Period
    from stream_bandit.backtest.cells import parse_moment

    given = {"start": ("--from", start), "end": ("--to", end)}
    period = Period(**{name: parse_moment(flag, text) for name, (flag, text) in given.items() if text is not None})
    if period.start >= period.end:
        raise InvalidInput("--from must be before --to.")
    return period


@contextmanager
def _progress_bar() -> Iterator["Progress"]:
    from rich import console, progress

    errors = console.Console(stderr=True)
    columns = ("{task.description}", progress.BarColumn(), "{task.completed:,} rows", progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("Reading", total=None)
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total)


def check_outputs(file: Path | None, *outputs: Path | None) -> None:
    taken = {file.resolve()} if file else set()
    for path in filter(None, outputs):
        if path.is_dir() or not path.parent.is_dir():
            raise InvalidInput(f"Cannot write {path}: it must name a file in a folder that exists.")
        if path.resolve() in taken:
            raise InvalidInput(f"Cannot write {path}: this command uses that file already.")
        taken.add(path.resolve())


def _save(path: Path, write: Callable[[Path], object]) -> None:
    """A file of that name is replaced only by a whole new one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        write(partial)
        partial.replace(path)
    except OSError as error:
        raise InvalidInput(f"Cannot write {path}: {error.strerror or error}") from None
    finally:
        partial.unlink(missing_ok=True)


def save_report(path: Path, result: "Result") -> None:
    from stream_bandit.backtest import html_report

    _save(path, lambda partial: partial.write_text(html_report(result), "utf-8", "backslashreplace"))


def _print(result: "Result") -> None:
    from stream_bandit.backtest.result import ESTIMATORS, spell

    rows = []
    for finding in result.findings:
        estimates = {ESTIMATORS[name]: spell(estimate) for name, estimate in finding.estimates.items()}
        for at, (name, cells) in enumerate({**estimates, "Difference": spell(finding.difference, "+")}.items()):
            rows.append(("", name, *cells, "") if at else (finding.policy, name, *cells, f"{finding.ess:,.0f}"))
    say(result.summary)
    say()
    print_table(("policy", "estimate", "click rate", "95% interval", "effective sample"), rows, "<<")
    say()
    for caution in result.cautions:
        say(caution)
    say(result.verdict)


@with_settings(*KAFKA, "window_s", "floor", "seed", "renders")
def backtest(
    settings: Settings,
    file: Annotated[Path | None, typer.Argument(help=f"{_FORMATS}. Without one, the topics are replayed.")] = None,
    policy: Annotated[list[str] | None, typer.Option(help="A policy to try: NAME[:key=value,...]. Repeatable.")] = None,
    start: Start = None,
    end: End = None,
    column: Columns = None,
    context_columns: Context = None,
    numbers: Numbers = None,
    uniform: Uniform = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Write an HTML report.")] = None,
    export: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the joined log as Parquet.")] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate what other policies would have earned on past traffic. Changes nothing in Kafka or the database.

    Example: stream-bandit backtest --from 2025-07-01 --policy thompson --policy ucb1 --report out.html
    """
    from stream_bandit import backtest as backtests

    policies = list(dict.fromkeys(policy or [settings.policy]))
    for name in policies:
        parse_policy(name)
    layout, period = _layout(column, context_columns, numbers, "uniform" if uniform else "logged"), _period(start, end)
    if not file and (column or context_columns or numbers or uniform):
        raise InvalidInput("--column, --context, --numbers and --uniform describe a file, and none was given.")
    check_outputs(file, report, export)
    with (
        _progress_bar() as progress,
        backtests.open_file(file, settings.window_s, layout, period, progress)
        if file
        else backtests.open_topics(settings, period, progress) as log,
    ):
        if export:
            _save(export, lambda path: backtests.export(log, path, progress))
        result = backtests.evaluate(log, policies, settings, progress)
    if as_json:
        print_json(result.as_json())
    else:
        _print(result)
    if report:
        save_report(report, result)


@with_settings("database", "policy", "window_s")
def warm_start(
    settings: Settings,
    file: Annotated[Path, typer.Argument(help=f"{_FORMATS}.")],
    start: Start = None,
    end: End = None,
    column: Columns = None,
    context_columns: Context = None,
    numbers: Numbers = None,
    add: Annotated[bool, typer.Option("--add", help="Add to a model that has learned something already.")] = False,
) -> None:
    """Learn a first model from another system's log. The log needs no propensities.

    Example: stream-bandit warm-start last_week.csv --column ad_id=creative --context geo,device
    """
    from stream_bandit.backtest import evidence_from, open_file
    from stream_bandit.store import Store
    from stream_bandit.store.evidence_log import total

    settings.require("database")
    layout, period = _layout(column, context_columns, numbers, "optional"), _period(start, end)
    with closing(Store(settings.database, settings.prefix)) as store:
        store.check()
        if not add and total(store.news(None)).ads.sums.any():
            raise InvalidInput(
                "This deployment has learned something already, and a log loaded twice would count twice. "
                "Pass --add if this one is new to it."
            )
        with _progress_bar() as progress, open_file(file, settings.window_s, layout, period, progress) as log:
            store.add_evidence(evidence_from(log, settings, progress))
    for note in log.notes:
        say(note)
    say(f"Learned from {log.rows:,} impressions of {len(log.shown):,} ads.")

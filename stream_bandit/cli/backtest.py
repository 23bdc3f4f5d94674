"""`stream-bandit backtest`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream_bandit.cli.options import (
    FORMATS,
    Columns,
    ContextColumns,
    End,
    NumberColumns,
    Start,
    Uniform,
    layout_of,
    period_of,
)
from stream_bandit.cli.output import (
    AsJson,
    check_outputs,
    print_json,
    print_line,
    print_table,
    progress_bar,
    save,
    save_report,
)
from stream_bandit.cli.settings import KAFKA, with_settings
from stream_bandit.errors import InvalidInput
from stream_bandit.policies import parse_policy
from stream_bandit.settings import Settings

if TYPE_CHECKING:
    from stream_bandit.backtest import Result


def _print(result: "Result") -> None:
    print_line(result.summary)
    for measure in result.earned if result.log.rows else ():
        rows = [
            ("", name, *cells, "") if at else (finding.policy, name, *cells, f"{finding.ess:,.0f}")
            for finding in result.findings
            for at, (name, cells) in enumerate(finding.formatted(measure).items())
        ]
        print_line()
        print_table(("policy", "estimate", measure.title, "95% interval", "effective sample"), rows, "<<")
    print_line()
    for caution in result.cautions:
        print_line(caution)
    print_line(result.verdict)


@with_settings(*KAFKA, "window_s", "floor", "seed", "renders")
def backtest(
    settings: Settings,
    file: Annotated[Path | None, typer.Argument(help=f"{FORMATS}. Without one, the topics are replayed.")] = None,
    policy: Annotated[list[str] | None, typer.Option(help="A policy to try: NAME[:key=value,...]. Repeatable.")] = None,
    start: Start = None,
    end: End = None,
    column: Columns = None,
    context_columns: ContextColumns = None,
    numbers: NumberColumns = None,
    uniform: Uniform = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Write an HTML report.")] = None,
    export: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the joined log as Parquet.")] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate what other policies would have earned on past traffic. Changes nothing in Kafka or the database.

    Example: stream-bandit backtest --from 2025-07-01 --policy thompson --policy ucb1 --report out.html
    """
    from stream_bandit import backtest as backtests  # Importing this here lets other commands start sooner.

    policies = list(dict.fromkeys(policy or [settings.policy]))
    for name in policies:
        parse_policy(name)
    layout = layout_of(column, context_columns, numbers, "uniform" if uniform else "logged")
    period = period_of(start, end)
    if not file and (column or context_columns or numbers or uniform):
        raise InvalidInput("--column, --context, --numbers and --uniform describe a file, and none was given.")
    check_outputs(file, report, export)
    with (
        progress_bar() as progress,
        backtests.open_file(file, settings.window_s, layout, period, progress)
        if file
        else backtests.open_topics(settings, period, progress) as log,
    ):
        if export:
            save(export, lambda path: backtests.export(log, path, progress))
        result = backtests.evaluate(log, policies, settings, progress)
    if as_json:
        print_json(result.as_json())
    else:
        _print(result)
    if report:
        save_report(report, result)

"""`stream-bandit backtest`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream_bandit.cli.options import (
    FORMATS,
    Columns,
    ContextColumns,
    DateOrderFlag,
    End,
    NumberColumns,
    Start,
    Uniform,
    columns_of,
)
from stream_bandit.cli.output import (
    AsJson,
    check_outputs,
    print_json,
    print_line,
    print_reading,
    print_table,
    progress_bar,
    save,
    save_report,
)
from stream_bandit.cli.settings import KAFKA, with_settings
from stream_bandit.settings import Settings

if TYPE_CHECKING:
    from stream_bandit.backtest import Log, Result

_MOST_SEGMENT_ROWS = 60
_POLICY_HELP = "A policy to try: NAME[:key=value,...], module:Class or column:NAME. Repeatable."


def _print_segments(result: "Result") -> None:
    """Print a row for each segment and policy. Of many, print those that settle something, and then the largest."""
    pairs = [(segment, finding) for segment in result.segments for finding in segment.findings]
    ranks = [(finding.outcome not in ("better", "worse"), -segment.rows) for segment, finding in pairs]
    shown = sorted(sorted(range(len(pairs)), key=ranks.__getitem__)[:_MOST_SEGMENT_ROWS])
    rows = [
        (segment.label, finding.policy, f"{segment.rows:,}", *finding.formatted_lift(), finding.answer)
        for segment, finding in map(pairs.__getitem__, shown)
    ]
    print_line()
    print_table(("segment", "policy", "rows", "lift", "interval", "answer"), rows, "<<>>><")
    if len(pairs) > len(shown):
        print_line(f"--json has the other {len(pairs) - len(shown):,} rows.")


def _print(result: "Result") -> None:
    """Print what was read, the answer, the reasons for doubt, and last the estimates behind the answer."""
    print_reading(result.reading)
    print_line()
    print_line(result.verdict)
    if any(finding.lift for finding in result.findings):
        answers = [(finding.policy, *finding.formatted_lift(), finding.answer) for finding in result.findings]
        print_line()
        print_table(("policy", "lift", "interval", "answer"), answers, "<>><")
    if result.cautions:
        print_line()
    for caution in result.cautions:
        print_line(caution)
    if result.segments:
        _print_segments(result)
    print_line()
    print_line(result.summary)
    for measure in result.earned if result.log.rows else ():
        rows = [
            ("", name, *cells, "") if at else (finding.policy, name, *cells, f"{finding.ess:,.0f}")
            for finding in result.findings
            for at, (name, cells) in enumerate(finding.formatted(measure).items())
        ]
        print_line()
        print_table(("policy", "estimate", measure.title, "95% interval", "effective sample"), rows, "<<")


@with_settings(*KAFKA, "window_s", "floor", "seed", "renders", "timezone", "invalid_click_factor")
def backtest(
    settings: Settings,
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE]...", help=f"{FORMATS}. Without one, the topics are replayed.")
    ] = None,
    policy: Annotated[list[str] | None, typer.Option(help=_POLICY_HELP)] = None,
    by: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="Judge segments too: columns, day, hour or weekday.")
    ] = None,
    start: Start = None,
    end: End = None,
    column: Columns = None,
    context_columns: ContextColumns = None,
    numbers: NumberColumns = None,
    uniform: Uniform = False,
    ads: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The file's ads, with flights and targeting.")
    ] = None,
    date_order: DateOrderFlag = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Write an HTML report.")] = None,
    export: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the joined log as Parquet.")] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate what other policies would have earned on past traffic. Changes nothing in Kafka or the database.

    Example: stream-bandit backtest --from 2025-07-01 --policy thompson --policy ucb1 --report out.html
    """
    from stream_bandit import backtest as backtests  # Importing this here lets other commands start sooner.

    def save_export(log: "Log") -> None:
        if export:
            save(export, lambda path: backtests.export(log, path, progress))

    check_outputs(backtests.files_in([*(files or ()), *([ads] if ads else ())]), report, export)
    with progress_bar() as progress:
        result = backtests.run_backtest(
            files or settings,
            policy or [settings.policy],
            by,
            columns=columns_of(column),
            context=context_columns,
            numbers=numbers,
            uniform=uniform,
            ads=ads,
            start=start,
            end=end,
            date_order=date_order,
            **settings.model_dump(include={"window_s", "floor", "seed", "timezone"}, exclude_unset=True),
            on_open=save_export,
            progress=progress,
        )
    if as_json:
        print_json(result.to_dict())
    else:
        _print(result)
    if report:
        save_report(report, result)

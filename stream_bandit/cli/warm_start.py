"""`stream-bandit warm-start`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from stream_bandit.cli.options import (
    FORMATS,
    Columns,
    ContextColumns,
    DateOrderFlag,
    End,
    NumberColumns,
    Start,
    columns_of,
)
from stream_bandit.cli.output import print_line, print_reading, progress_bar
from stream_bandit.cli.settings import with_settings
from stream_bandit.errors import InvalidInput
from stream_bandit.settings import Settings


@with_settings("database", "policy", "window_s", "timezone")
def warm_start(
    settings: Settings,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help=f"{FORMATS}.")],
    start: Start = None,
    end: End = None,
    column: Columns = None,
    context_columns: ContextColumns = None,
    numbers: NumberColumns = None,
    date_order: DateOrderFlag = None,
    add: Annotated[bool, typer.Option("--add", help="Add to a model that has learned something already.")] = False,
) -> None:
    """Learn a first model from another system's log. It needs no propensities, and may be a table of totals.

    Example: stream-bandit warm-start last_week.csv --column ad_id=creative --context geo,device
    """
    from stream_bandit.backtest import evidence_from, open_history
    from stream_bandit.store import Store

    settings.require("database")
    columns, policy = columns_of(column), settings.load_policy()
    with closing(Store(settings.database, settings.prefix)) as store:
        store.check()
        if not add and store.read_evidence().total().ads.sums.any():
            raise InvalidInput(
                "This deployment has learned something already, and a log loaded twice would count twice. "
                "Pass --add if this one is new to it."
            )
        with (
            progress_bar() as progress,
            open_history(
                files,
                settings,
                columns=columns,
                context=context_columns,
                numbers=numbers,
                start=start,
                end=end,
                date_order=date_order,
                progress=progress,
            ) as log,
        ):
            store.add_evidence(evidence_from(log, settings, progress, policy))
    print_reading(log.reading)
    for note in log.flaws + log.notes:
        print_line(note)
    print_line(f"Learned from {log.reading.rows:,} impressions of {len(log.shown):,} ads.")

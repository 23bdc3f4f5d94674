"""`stream-bandit warm-start`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from stream_bandit.cli.options import (
    FORMATS,
    Columns,
    ContextColumns,
    End,
    NumberColumns,
    Start,
    layout_of,
    period_of,
)
from stream_bandit.cli.output import print_line, progress_bar
from stream_bandit.cli.settings import with_settings
from stream_bandit.errors import InvalidInput
from stream_bandit.settings import Settings


@with_settings("database", "policy", "window_s")
def warm_start(
    settings: Settings,
    file: Annotated[Path, typer.Argument(help=f"{FORMATS}.")],
    start: Start = None,
    end: End = None,
    column: Columns = None,
    context_columns: ContextColumns = None,
    numbers: NumberColumns = None,
    add: Annotated[bool, typer.Option("--add", help="Add to a model that has learned something already.")] = False,
) -> None:
    """Learn a first model from another system's log. The log needs no propensities.

    Example: stream-bandit warm-start last_week.csv --column ad_id=creative --context geo,device
    """
    from stream_bandit.backtest import evidence_from, open_file
    from stream_bandit.store import Store

    settings.require("database")
    layout, period = layout_of(column, context_columns, numbers, "optional"), period_of(start, end)
    with closing(Store(settings.database, settings.prefix)) as store:
        store.check()
        if not add and store.read_evidence().total().ads.sums.any():
            raise InvalidInput(
                "This deployment has learned something already, and a log loaded twice would count twice. "
                "Pass --add if this one is new to it."
            )
        with progress_bar() as progress, open_file(file, settings.window_s, layout, period, progress) as log:
            store.add_evidence(evidence_from(log, settings, progress))
    for note in log.notes:
        print_line(note)
    print_line(f"Learned from {log.rows:,} impressions of {len(log.shown):,} ads.")

"""`stream-bandit rollback`."""

from contextlib import closing
from typing import Annotated

import typer

from stream_bandit.cli.options import TIME_HELP, past_time
from stream_bandit.cli.output import print_line, print_table
from stream_bandit.cli.settings import with_settings
from stream_bandit.errors import InvalidInput
from stream_bandit.settings import Settings
from stream_bandit.store import Store
from stream_bandit.times import iso_time
from stream_bandit.timing import SystemClock


@with_settings("database")
def rollback(
    settings: Settings,
    to: Annotated[str | None, typer.Option(metavar="TIME", help=TIME_HELP)] = None,
    list_states: Annotated[bool, typer.Option("--list", help="List the retained states.")] = False,
) -> None:
    """Return the model to what it knew at an earlier time.

    For use after a bot attack or a tracking bug. Workers follow within a checkpoint, with no restart. Counts and
    spend stay as they are, and no request is answered again. It prints the command that undoes it.

    Example: stream-bandit rollback --to 2025-07-01T09:30:00Z
    """
    if (to is None) != list_states:
        raise InvalidInput("Pass either --to TIME, or --list to see the retained states.")
    settings.require("database")
    now_ms = SystemClock().now_ms()
    to_ms = None if to is None else past_time("--to", to, now_ms)
    with closing(Store(settings.database, settings.prefix)) as store:
        store.check()
        if to_ms is None:
            states = {state.seq: state for state in store.retained_states()}.values()
            rows = ((iso_time(state.time), "before a rollback" * state.before_rollback) for state in states)
            if states:
                print_table(("retained state", ""), rows, "<<")
            else:
                print_line("No state is retained yet. Each checkpoint of a worker that has learned something adds one.")
            return
        target = store.roll_back(to_ms, now_ms)
    print_line(f"The model is back to what it knew at {iso_time(target.time)}.")
    print_line(f"To undo this: stream-bandit rollback --to {iso_time(now_ms)}")

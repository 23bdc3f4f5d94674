"""The `Engine` that users import. It adds what needs files, since the engine's own package does no I/O."""

import warnings
from collections.abc import Iterable, Mapping
from datetime import date
from typing import Any

from stream_bandit import engine
from stream_bandit.errors import InvalidInput
from stream_bandit.times import DateOrder


class Engine(engine.Engine):
    __doc__ = engine.Engine.__doc__

    def warm_start(
        self,
        log: Any,
        *,
        columns: Mapping[str, str] | None = None,
        context: str | Iterable[str] | None = None,
        numbers: str | Iterable[str] | None = None,
        start: str | int | date | None = None,
        end: str | int | date | None = None,
        date_order: DateOrder | None = None,
        add: bool = False,
    ) -> dict[str, Any]:
        """Learn from another system's log, as `stream-bandit warm-start` does, and return what was read.

        `log` is a frame or a path, with a row for each impression or with counts of impressions and clicks.
        `context` and `numbers` name its columns of features, and `columns` renames others, as in {"ad_id": "item"}.
        The rows count toward rates, but not toward impressions, clicks or budgets.
        """
        from stream_bandit.backtest import evidence_from, open_history  # A program that only serves starts sooner.

        core = self._core
        if core.metrics().has_learned and not add:
            raise InvalidInput(
                "This engine has learned something already, and a log loaded twice would count twice. "
                "Pass add=True if this one is new to it."
            )
        layout: dict[str, Any] = {"columns": columns, "context": context, "numbers": numbers, "date_order": date_order}
        with open_history(log, core.options(), start=start, end=end, **layout) as opened:
            core.add_evidence([evidence_from(opened, core.options(), policy=core.policy(), for_engine=core)])
        doubts = list(opened.flaws)
        if (catalog := core.metrics().ads) and catalog.keys().isdisjoint(opened.shown):
            doubts.append(f"None of the log's ads, such as {next(iter(opened.shown))!r}, is in the catalog.")
        for doubt in doubts:
            warnings.warn(doubt, stacklevel=2)
        return {**opened.reading.to_dict(), "notes": doubts + opened.notes}

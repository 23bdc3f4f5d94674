"""Rollbacks and warm starts are the only state that Kafka cannot rebuild, so workers report any that gets lost."""

from collections.abc import Iterable
from datetime import UTC, datetime

from stream_bandit.service.monitoring.monitor import Monitor
from stream_bandit.store import Change


class ModelChanges:
    """Remembers the rollbacks and warm starts that this worker has seen in the database."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self.seen: frozenset[Change] = frozenset()

    def note(self, changes: Iterable[Change]) -> None:
        if new := set(changes) - self.seen:
            self.seen |= new
            self._monitor.working("model_change")  # A lost one has been made again.

    def report_lost(self, changes: Iterable[Change]) -> None:
        if lost := sorted(changes):
            self.seen -= set(lost)
            names = " and ".join(map(_describe, lost))
            self._monitor.failing("model_change", f"The database lost {names}.")


def _describe(change: Change) -> str:
    return f"the {change.token} made at {datetime.fromtimestamp(change.time / 1000, UTC):%Y-%m-%dT%H:%M:%SZ}"

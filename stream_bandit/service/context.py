"""The parts of a worker that outlive its sessions."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from stream_bandit import wire
from stream_bandit.kafka.broker import Broker
from stream_bandit.service.monitoring.monitor import Monitor
from stream_bandit.service.routing import Router
from stream_bandit.settings import Settings
from stream_bandit.store import LogEntry
from stream_bandit.timing import Clock


class ModelChanges:
    """Remembers the rollbacks and warm starts seen in the database, and reports any that it loses.

    They are the only state that cannot be rebuilt from Kafka.
    """

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self.seen: frozenset[LogEntry] = frozenset()

    def note(self, changes: Iterable[LogEntry]) -> None:
        if new := set(changes) - self.seen:
            self.seen |= new
            self._monitor.working("model_change")  # A lost one has been made again.

    def report_lost(self, changes: Iterable[LogEntry]) -> None:
        if lost := sorted(changes):
            self.seen -= set(lost)
            names = " and ".join(map(_describe, lost))
            self._monitor.failing("model_change", f"The database lost {names}.")


def _describe(change: LogEntry) -> str:
    return f"the {change.token} made at {datetime.fromtimestamp(change.time / 1000, UTC):%Y-%m-%dT%H:%M:%SZ}"


@dataclass(frozen=True)
class WorkerContext:
    settings: Settings
    broker: Broker
    codec: wire.Codec
    clock: Clock
    monitor: Monitor
    model_changes: ModelChanges
    router: Router

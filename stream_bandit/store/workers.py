"""Which workers are running, standbys included, and with what settings."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from stream_bandit.store.database import upsert
from stream_bandit.store.tables import rows_of, shards, workers

RUNNING_MS = 30_000  # A worker that has not written its row for this long is taken to have stopped.
_KEPT_MS = 86_400_000
# These are stored to be shown, but workers may differ in them without changing any result.
_FREE_TO_DIFFER = ("seed", "checkpoint_s", "batch_size")


class RunningWorker(NamedTuple):
    name: str
    settings: dict[str, Any]
    seen_at: int


class Roster(NamedTuple):
    """What a worker learns of the others when it checks in."""

    workers: list[RunningWorker]
    requests_offsets: dict[int, int | None]  # By shard, as of its last checkpoint.


class WorkerRows:
    def __init__(self, connection: sa.Connection, deployment: str) -> None:
        self._connection, self._deployment = connection, deployment

    def check_in(self, name: str, settings: Mapping[str, Any], now_ms: int) -> Roster:
        values = {"settings": json.dumps(settings), "seen_at": now_ms}
        insert = upsert(self._connection, workers).values(deployment=self._deployment, name=name, **values)
        self._connection.execute(insert.on_conflict_do_update(index_elements=workers.primary_key, set_=values))
        # Locked rows are skipped, so that a worker which freezes here holds up no other.
        ours = rows_of(self._deployment, workers)
        old = sa.select(workers.c.name).where(ours, workers.c.seen_at < now_ms - _KEPT_MS)
        self._connection.execute(
            workers.delete().where(ours, workers.c.name.in_(old.with_for_update(skip_locked=True)))
        )
        offsets = sa.select(*shards.c["shard", "requests_offset"]).where(rows_of(self._deployment, shards))
        return Roster(
            self.running(now_ms), {row.shard: row.requests_offset for row in self._connection.execute(offsets)}
        )

    def check_out(self, name: str) -> None:
        self._connection.execute(workers.delete().where(rows_of(self._deployment, workers), workers.c.name == name))

    def running(self, now_ms: int) -> list[RunningWorker]:
        query = sa.select(workers).where(rows_of(self._deployment, workers), workers.c.seen_at >= now_ms - RUNNING_MS)
        rows = self._connection.execute(query.order_by(workers.c.name))
        return [RunningWorker(row.name, json.loads(row.settings), row.seen_at) for row in rows]


def values_by_setting(running: Iterable[RunningWorker]) -> dict[str, dict[str, list[str]]]:
    """Return each setting's values as text, each with the names of the workers that have that value."""
    found: dict[str, dict[str, list[str]]] = {}
    for worker in running:
        for setting, value in worker.settings.items():
            text = value if isinstance(value, str) else json.dumps(value)
            found.setdefault(setting, {}).setdefault(text, []).append(worker.name)
    return found


def disagreements(running: Iterable[RunningWorker]) -> dict[str, dict[str, list[str]]]:
    """Return the part of `values_by_setting` that changes results, and in which the workers differ."""
    found = values_by_setting(running)
    return {setting: values for setting, values in found.items() if len(values) > 1 and setting not in _FREE_TO_DIFFER}

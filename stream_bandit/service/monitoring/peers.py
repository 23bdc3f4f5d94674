"""Watches the whole deployment through the database: workers' settings, unserved shards and orphan clicks."""

import json
from collections import Counter, deque
from collections.abc import Collection, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from stream_bandit.engine import Options
from stream_bandit.kafka.broker import TopicOffsets
from stream_bandit.policies import policy_text
from stream_bandit.service.monitoring.alarms import Verdict
from stream_bandit.settings import Settings
from stream_bandit.store import Store, StoreUnavailable
from stream_bandit.store.workers import Roster, RunningWorker, disagreements
from stream_bandit.timing import BackgroundCall, Clock, Throttle
from stream_bandit.wire.avro.schemas import read_schema_file

_CHECK_IN_MS = 5000
_CHECK_OUT_S = 1
# A rollout is under way while new workers keep appearing, but one that restarts for ever must not hide the alarm.
_ROLLOUT_STEP_MS, _LONGEST_ROLLOUT_MS = 120_000, 1_800_000
_LATE_CLICKS = 10
# Only settings that are named here are stored, so that a new one which holds a secret cannot leak.
_STORED = {
    *Options.model_fields,
    "group",
    "deadline_s",
    "replies",
    "partitioner",
    "skip_lost_offsets",
    "checkpoint_s",
    "batch_size",
}
_UNSERVED_MS = (
    40_000  # An idle worker checkpoints every 30 s, so it can seem behind by a transaction marker until then.
)
# A click looks like an orphan until its own worker has checkpointed, which a rebalance can put off for seconds.
_CONFIRM_MS = 30_000
_MATCH_COUNTS = {
    "all_matched": ("clicks", "duplicate_clicks", "late_clicks", "invalid_clicks"),
    "all_mismatched": ("mismatched_clicks",),
}


def settings_to_store(settings: Settings) -> dict[str, Any]:
    """Write the settings so that two workers which behave alike have equal values, however they were spelled."""
    return {
        **settings.model_dump(include=_STORED),
        "policy": policy_text(settings.load_policy()),
        "topics": {role: topic for role, topic in sorted(settings.topics.items()) if topic != settings.prefix + role},
        "registry": bool(settings.registry),  # Its URL may hold a password.
        "isolation.level": settings.kafka.get("isolation.level", "read_committed"),
        "writer_schemas": sorted(set(map(_digest, settings.writer_schemas))),
        "bare_schemas": {role: _digest(path) for role, path in sorted(settings.bare_schemas.items())},
    }


def _digest(schema_file: Path) -> str:
    return sha256(json.dumps(read_schema_file(schema_file), sort_keys=True).encode()).hexdigest()[:8]


class CheckIns:
    """Writes the worker's row every few seconds, off the serving thread."""

    def __init__(self, name: str, settings: Settings, clock: Clock, store: Store, executor: Executor) -> None:
        self._name, self._settings = name, settings_to_store(settings)
        self._clock, self._store, self._executor = clock, store, executor
        self._call: BackgroundCall[Roster] = BackgroundCall(executor)
        self._throttle = Throttle(_CHECK_IN_MS)

    def step(self, now: int) -> Roster | None:
        """Return the roster if one has just come back. Raises StoreUnavailable if the attempt failed."""
        if self._call.is_idle and self._throttle.allows(now):
            self._call.start(self._store.check_in, self._name, self._settings, self._clock.now_ms())
        return self._call.collect() if self._call.is_done else None

    def check_out(self) -> None:
        """Remove the worker's row. If the database is slow or down, the row is left to expire."""
        with suppress(StoreUnavailable, TimeoutError):
            if not self._call.is_idle:
                self._call.collect(_CHECK_OUT_S)
            self._executor.submit(self._store.check_out, self._name).result(_CHECK_OUT_S)


class SettingsAgreement:
    """Judges whether workers have differed in their settings for longer than a rollout takes."""

    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self._names: set[str] = set()
        self._differ_since: int | None = None
        self._newcomer_at = 0
        self._late_before = 0

    def judge(self, running: list[RunningWorker], late_clicks: int, now: int) -> Verdict:
        """Judge the running workers' settings. `late_clicks` is this worker's count since it started."""
        names = {worker.name for worker in running}
        if names - self._names:
            self._newcomer_at = now
        self._names = names
        if not (differences := disagreements(running)):
            self._differ_since = None
            return False, {}
        if self._differ_since is None:
            self._differ_since = now
        lasted_ms = now - self._differ_since

        # A worker with a shorter window refuses clicks that the others would credit, so it does not wait.
        is_shorter = any(worker.settings["window_s"] > self._window_s for worker in running)
        if not is_shorter or lasted_ms <= 1000 * self._window_s:
            self._late_before = late_clicks
        lost = late_clicks - self._late_before
        if lost >= _LATE_CLICKS:
            return True, {"settings": differences, "late_clicks": lost}
        is_overdue = now - self._newcomer_at >= _ROLLOUT_STEP_MS or lasted_ms >= _LONGEST_ROLLOUT_MS
        return is_overdue or None, {"settings": differences}


class ShardProgress:
    """Finds other workers' shards whose requests wait while their checkpoints stand still."""

    def __init__(self, checkpoint_s: float) -> None:
        self._allowed_ms = _UNSERVED_MS + 2000 * checkpoint_s
        self._waiting: dict[int, tuple[int | None, int]] = {}  # The stored offset, and since when requests have waited.

    def judge(
        self, stored: Mapping[int, int | None], requests: TopicOffsets, own: Collection[int], now: int
    ) -> Verdict:
        before, self._waiting = self._waiting, {}
        for shard, (start, end) in enumerate(zip(requests.starts, requests.ends, strict=True)):
            offset = stored.get(shard)
            if shard not in own and end > max(start, offset or 0):
                stands_still = shard in before and before[shard][0] == offset
                self._waiting[shard] = before[shard] if stands_still else (offset, now)
        unserved = [shard for shard, (_, since) in self._waiting.items() if now - since >= self._allowed_ms]
        return bool(unserved), {"shards": unserved}

    def forget(self) -> None:
        """Start the wait again, because no checkpoint can move while the database is down."""
        self._waiting = {}


class OrphanCounter:
    """Counts orphan clicks from the whole deployment's totals. Only the owner of shard 0 keeps one.

    A worker cannot count them alone, because a click that matches none of its impressions may match another worker's.
    """

    def __init__(self, store: Store, executor: Executor, checkpoint_s: float) -> None:
        self._store = store
        self._confirm_ms = max(_CONFIRM_MS, 3000 * checkpoint_s)
        self._call: BackgroundCall[dict[str, int]] = BackgroundCall(executor)
        self._readings: deque[tuple[int, int]] = deque()  # The time and the count of orphans at each reading.
        self._known: Counter[str] | None = None

    def ask(self) -> None:
        if self._call.is_idle:
            self._call.start(self._store.totals)

    def growth(self, now: int) -> Counter[str]:
        """Return how much the totals have grown, if a new answer has arrived."""
        if self._call.is_done:
            with suppress(StoreUnavailable):  # The checkpointer reports that.
                return self._note_totals(self._call.collect(), now)
        return Counter()

    def _note_totals(self, totals: dict[str, int], now: int) -> Counter[str]:
        self._readings.append((now, totals["orphan_clicks"]))
        while len(self._readings) > 1 and self._readings[1][0] <= now - self._confirm_ms:
            self._readings.popleft()
        latest = Counter({name: sum(totals[part] for part in parts) for name, parts in _MATCH_COUNTS.items()})
        latest["orphan"] = min(orphans for _, orphans in self._readings)
        before = latest if self._known is None else self._known
        self._known = before | latest
        return self._known - before

"""Counts orphan clicks. One worker cannot: a click that it has no impression for may be another worker's."""

from collections import Counter, deque
from concurrent.futures import Executor, Future
from contextlib import suppress

from stream_bandit.store import Store, StoreUnavailable

# A click looks like an orphan until its own worker has checkpointed, which a rebalance can put off for seconds.
_CONFIRM_MS = 30_000
_CLAIMS = {"all_matched": ("clicks", "duplicate_clicks", "late_clicks"), "all_mismatched": ("mismatched_clicks",)}


class OrphanCounter:
    """Follows the whole deployment's totals in the database. Only the owner of shard 0 keeps one."""

    def __init__(self, store: Store, executor: Executor, checkpoint_s: float) -> None:
        self._store, self._executor = store, executor
        self._confirm_ms = max(_CONFIRM_MS, 3000 * checkpoint_s)
        self._job: Future[dict[str, int]] | None = None
        self._readings: deque[tuple[int, int]] = deque()  # when, and the orphans then
        self._known: Counter[str] | None = None

    def ask(self) -> None:
        self._job = self._job or self._executor.submit(self._store.totals)

    def news(self, now: int) -> Counter[str]:
        """How much the totals have grown since the last answer."""
        if self._job is not None and self._job.done():
            job, self._job = self._job, None
            with suppress(StoreUnavailable):  # The checkpointer reports that.
                return self._growth(job.result(), now)
        return Counter()

    def _growth(self, totals: dict[str, int], now: int) -> Counter[str]:
        self._readings.append((now, totals["orphan_clicks"]))
        while len(self._readings) > 1 and self._readings[1][0] <= now - self._confirm_ms:
            self._readings.popleft()
        latest = Counter({name: sum(totals[part] for part in parts) for name, parts in _CLAIMS.items()})
        latest["orphan"] = min(orphans for _, orphans in self._readings)
        before = latest if self._known is None else self._known
        self._known = before | latest
        return self._known - before

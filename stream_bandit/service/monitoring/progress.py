"""Judges, from offsets alone, whether messages are waiting in Kafka that nobody reads."""

from collections.abc import Collection, Mapping

from stream_bandit.kafka.broker import Extent
from stream_bandit.service.monitoring.alarms import Verdict

_STALLED_MS = 60_000  # Kafka's own producers abort a transaction after this long, unless they are set otherwise.
_UNSERVED_MS = 40_000  # An idle worker checkpoints every 30 s, and may until then seem a transaction marker behind.


class FeedProgress:
    """Times how long this worker takes to read what a topic held at some moment. It finds stuck and slow feeds."""

    def __init__(self) -> None:
        self._goal: list[int] = []
        self._set_at = 0

    def judge(self, next_offsets: Mapping[int, int], ends: list[int], now: int) -> Verdict:
        goal = dict(enumerate(map(min, self._goal, ends)))  # A topic that was created again has lower offsets.
        behind = {partition: at for partition, at in next_offsets.items() if at < goal.get(partition, 0)}
        waited_ms = now - self._set_at
        if behind:
            unread = sum(ends[partition] - at for partition, at in behind.items())
            return waited_ms >= _STALLED_MS or None, {"offsets": behind, "unread": unread}
        self._goal, self._set_at = ends, now
        # Reaching one goal late does not mean that the feed has caught up.
        return False if waited_ms < _STALLED_MS / 2 else None, {}


class ShardProgress:
    """Finds other workers' shards whose requests wait while their checkpoints stand still."""

    def __init__(self, checkpoint_s: float) -> None:
        self._patience_ms = _UNSERVED_MS + 2000 * checkpoint_s
        self._waiting: dict[int, tuple[int | None, int]] = {}  # The stored offset, and since when requests have waited.

    def judge(self, stored: Mapping[int, int | None], requests: Extent, own: Collection[int], now: int) -> Verdict:
        before, self._waiting = self._waiting, {}
        for shard, (start, end) in enumerate(zip(requests.starts, requests.ends, strict=True)):
            offset = stored.get(shard)
            if shard not in own and end > max(start, offset or 0):
                stands_still = shard in before and before[shard][0] == offset
                self._waiting[shard] = before[shard] if stands_still else (offset, now)
        unserved = [shard for shard, (_, since) in self._waiting.items() if now - since >= self._patience_ms]
        return bool(unserved), {"shards": unserved}

    def forget(self) -> None:
        """Start the wait again, because no checkpoint can move while the database is down."""
        self._waiting = {}

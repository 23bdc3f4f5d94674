"""Stores a session's checkpoints, one at a time. Each takes five steps:

1. Capture what has changed, on the serving thread.
2. Wait until Kafka has acknowledged every write up to that point.
3. Store it in one transaction, on another thread.
4. Apply the other workers' evidence, and the lease that was granted.
5. Commit the request offsets to Kafka, for lag dashboards.
"""

from collections import Counter
from concurrent.futures import Executor
from typing import NamedTuple
from uuid import uuid4

from stream_bandit.service.session import Session
from stream_bandit.store import Checkpoint, EvidenceDelta, LastSeen, ShardCheckpoint, Store, StoreUnavailable
from stream_bandit.timing import BackgroundCall

_RETRY_MS = 1000
_LONGEST_SILENCE_MS = 30_000  # An idle worker still shows in `status` that it is alive.


class PendingCheckpoint(NamedTuple):
    checkpoint: Checkpoint
    seen: LastSeen  # What the database must still hold for this checkpoint to follow on from it.
    outbox_mark: int  # The checkpoint may be stored once the outbox has delivered everything up to here.
    is_empty: bool


class Checkpointer:
    def __init__(self, session: Session, store: Store, executor: Executor) -> None:
        self._session, self._store = session, store
        self._clock = session.context.clock
        self._pending: PendingCheckpoint | None = None
        self._call: BackgroundCall[EvidenceDelta] = BackgroundCall(executor)
        self._saved_counts: Counter[str] = Counter()
        self._due_at = 0
        self._stored_at: int | None = None
        self._new_server: tuple[str, int] | None = None  # Its identity, and when this worker first saw it.

    def store_soon(self) -> None:
        """Store the next checkpoint now, even if nothing has changed."""
        self._due_at, self._stored_at = 0, None

    def step(self) -> None:
        """Move the current checkpoint on, or start one that is due. This never waits.

        Raises Fenced if a shard has a new owner, and Rewound if the database has lost commits.
        """
        if self._call.is_done:
            self._finish()
        self._accept_new_server()
        now = self._clock.elapsed_ms()
        urgent = self._session.leases.is_urgent() and self._pending is None
        if self._call.is_idle and (now >= self._due_at or urgent) and not self._session.rebuild_cause:
            if self._pending is None:
                self._pending = self._capture()
                if self._pending.is_empty and now - (self._stored_at or -_LONGEST_SILENCE_MS) < _LONGEST_SILENCE_MS:
                    self._pending = None
            self._due_at = min(self._due_at, now)
            self._start()

    def store_now(self, timeout_s: float) -> bool:
        """Store everything so far, and return whether that worked. If not, the caller must rebuild the session."""
        try:
            if not self._call.is_idle:
                self._finish(timeout_s)
            if self._pending is not None and not self._store_pending(timeout_s):
                return False
            self._pending = self._capture()
            return self._store_pending(timeout_s)
        except TimeoutError:
            return False

    def _accept_new_server(self) -> None:
        """Start stamping leases with a new database server's identity, once that is safe.

        After a restart or failover, no lease is granted until every worker has done this. The lost commits may include
        another worker's claim of these shards, so Kafka's offsets must first show that nobody else has written their
        decisions.
        """
        if self._new_server and self._call.is_idle and self._pending is None:
            server, seen_at = self._new_server
            if self._session.sole_writer_at > seen_at:
                self._session.server, self._new_server = server, None
                self.store_soon()

    def _store_pending(self, timeout_s: float) -> bool:
        self._session.context.broker.flush(timeout_s)
        return not self._session.rebuild_cause and self._start() and self._finish(timeout_s)

    def _capture(self) -> PendingCheckpoint:
        """Step 1: take all that is unsaved. Unless the result is empty, store it or rebuild the session."""
        session, catalog, topics = self._session, self._session.catalog, self._session.topics
        session.record_positions()
        offsets, lag = session.requests.next_offsets, session.requests.lag(topics["requests"].ends)
        shards = [
            ShardCheckpoint(shard, position.to_bytes(), offsets[shard], lag.get(shard, 0))
            for shard, position in session.positions.items()
        ]
        is_awaited, share = session.leases.is_awaited(), len(shards) / len(topics["requests"].ends)
        changes = session.core.checkpoint(offsets.keys(), share, session.leases.times_to_lease())
        session.leases.claimed(claim := changes.lease_claim)
        counts, self._saved_counts = dict(session.counts - self._saved_counts), session.counts.copy()
        changed_ads, catalog_position = catalog.unsaved or {}, None
        if catalog.unsaved is not None:
            catalog.unsaved = {}
            catalog_position = topics["catalog"].topic_id, catalog.next_offsets[0]
        shard_count = min(len(topics[role].ends) for role in ("requests", "decisions"))
        token, time = uuid4().hex, self._clock.now_ms()
        checkpoint = Checkpoint(token, time, shards, changes, counts, changed_ads, catalog_position, shard_count)
        is_empty = changes.is_empty and not (counts or changed_ads or is_awaited or (claim and claim.differs))
        return PendingCheckpoint(checkpoint, session.last_seen(), session.outbox.mark(), is_empty)

    def _start(self) -> bool:
        """Steps 2 and 3: start storing if Kafka has acknowledged the writes, and return whether a call started.

        With nothing to store, this only asks for the other workers' evidence.
        """
        if (pending := self._pending) is None:
            self._call.start(self._store.read_evidence, self._session.last_seen())
        elif self._session.outbox.has_delivered(pending.outbox_mark):
            self._call.start(self._store.save, pending.checkpoint, pending.seen)
        return not self._call.is_idle

    def _finish(self, timeout_s: float | None = None) -> bool:
        """Steps 4 and 5: apply the database's answer and commit the offsets. Return whether the database answered."""
        session, context = self._session, self._session.context
        try:
            delta = self._call.collect(timeout_s)
        except StoreUnavailable as error:
            # The same checkpoint is tried again, because it may have been stored with only the reply lost.
            context.monitor.failing("database", error)
            self._due_at = self._clock.elapsed_ms() + _RETRY_MS
            return False
        now = self._clock.elapsed_ms()
        session.add_evidence(delta)  # Step 4.
        context.monitor.checkpointed()
        if delta.server != (self._new_server[0] if self._new_server else session.server):
            self._new_server = delta.server, now
        if self._pending is not None:
            checkpoint = self._pending.checkpoint
            session.checkpoints.update(dict.fromkeys(self._pending.seen.epochs, checkpoint.token))
            if checkpoint.changes.lease_claim and delta.lease:
                session.leases.granted(checkpoint.changes.lease_claim, delta.lease)
            # Step 5.
            context.broker.commit({own.shard: own.requests_offset for own in checkpoint.shards})
            self._pending, self._stored_at = None, now
        self._due_at = now + round(context.settings.checkpoint_s * 1000)
        return True

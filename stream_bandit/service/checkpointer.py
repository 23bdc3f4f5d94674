"""Stores a tenure's checkpoints off the serving thread, one at a time, each once its decisions are delivered."""

from concurrent.futures import Executor, Future

from stream_bandit.service.capture import Capture, capture
from stream_bandit.service.tenure import Tenure
from stream_bandit.store import News, Store, StoreUnavailable

_RETRY_MS = 1000
_LONGEST_SILENCE_MS = 30_000  # An idle worker still shows in `status` that it is alive.


class Checkpointer:
    def __init__(self, tenure: Tenure, store: Store, executor: Executor) -> None:
        self._tenure, self._store, self._executor = tenure, store, executor
        self._clock = tenure.around.clock
        self._pending: Capture | None = None
        self._job: Future[News] | None = None
        self._due_at = 0
        self._stored_at: int | None = None
        self._new_server: tuple[str, int] | None = None  # its identity, and when this worker first heard of it

    def hurry(self) -> None:
        """Store the next checkpoint now, even if nothing has changed."""
        self._due_at, self._stored_at = 0, None

    def step(self) -> None:
        """Raises Fenced if a shard has a new owner, and Rewound if the database has lost commits."""
        if self._job is not None and self._job.done():
            self._finish()
        self._accept_new_server()
        now = self._clock.elapsed_ms()
        urgent = self._tenure.leasing.is_urgent() and self._pending is None
        if self._job is None and (now >= self._due_at or urgent) and not self._tenure.doubt:
            if self._pending is None:
                self._pending = capture(self._tenure)
                if self._pending.is_empty and now - (self._stored_at or -_LONGEST_SILENCE_MS) < _LONGEST_SILENCE_MS:
                    self._pending = None
            self._due_at = min(self._due_at, now)
            self._start()

    def store_now(self, timeout_s: float) -> bool:
        """Store everything so far, and say whether that worked. If not, the caller must doubt the tenure."""
        try:
            if self._job is not None:
                self._finish(timeout_s)
            if self._pending is not None and not self._store_pending(timeout_s):
                return False
            self._pending = capture(self._tenure)
            return self._store_pending(timeout_s)
        except TimeoutError:
            return False

    def _accept_new_server(self) -> None:
        """After a restart or failover of the database, no lease is granted until every worker has stamped its own anew.

        The lost commits may include another worker's claim of these shards. So this worker first waits for a later
        survey of Kafka to show that nobody else has written their decisions.
        """
        if self._new_server and self._job is None and self._pending is None:
            server, heard_at = self._new_server
            if self._tenure.sole_writer_at > heard_at:
                self._tenure.server, self._new_server = server, None
                self.hurry()

    def _store_pending(self, timeout_s: float) -> bool:
        self._tenure.around.broker.flush(timeout_s)
        return not self._tenure.doubt and self._start() and self._finish(timeout_s)

    def _start(self) -> bool:
        store, pending = self._store, self._pending
        if pending is None:
            self._job = self._executor.submit(store.news, self._tenure.last_seen())
        elif self._tenure.outbox.has_delivered(pending.ticket):
            self._job = self._executor.submit(lambda: store.save(pending.build(), pending.seen))
        return self._job is not None

    def _finish(self, timeout_s: float | None = None) -> bool:
        assert self._job is not None
        tenure, around = self._tenure, self._tenure.around
        self._job.exception(timeout_s)
        job, self._job = self._job, None
        now = self._clock.elapsed_ms()
        try:
            news = job.result()
        except StoreUnavailable as error:
            # The same capture is tried again: it may have been stored, with only the reply lost.
            around.monitor.failing("database", error)
            tenure.journal.forget_before(tenure.bandit.join.horizon)
            self._due_at = now + _RETRY_MS
            return False
        tenure.learn(news)
        around.monitor.checkpointed()
        if news.server != (self._new_server[0] if self._new_server else tenure.server):
            self._new_server = news.server, now
        if self._pending is not None:
            tenure.checkpoints.update(dict.fromkeys(self._pending.seen.epochs, self._pending.token))
            if self._pending.lease_claim and news.lease:
                tenure.leasing.granted(self._pending.lease_claim, news.lease)
            around.broker.commit(self._pending.request_offsets)
            self._pending, self._stored_at = None, now
        self._due_at = now + round(around.settings.checkpoint_s * 1000)
        return True

"""The worker's loop. It keeps the shards that it serves equal to those that the consumer group assigns to it.

Each turn of `Worker.step` polls the group, moves any checkpoint and recovery on, and answers one batch of requests.

A recovery starts when an assigned shard is not in the session, or when the session must be rebuilt:

    idle --_start_loading--> loading --_finish_loading--> resuming --_continue_resuming--> idle

While loading (steps 1 and 2 in checkpoint/recovery.py), another thread reads the database and the session goes on
serving. While resuming (steps 3 and 4), nothing is served or stored. A failure or a rebalance leads back to idle,
from where the next recovery starts.
"""

import os
import socket
import threading
from collections.abc import Generator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from uuid import uuid4

import numpy as np

from stream_bandit import wire
from stream_bandit.engine import Metrics
from stream_bandit.errors import StreamBanditError
from stream_bandit.kafka.broker import Broker, BrokerUnavailable, TopicMissing, WritesStuck
from stream_bandit.logs import log
from stream_bandit.service.checkpoint import recovery
from stream_bandit.service.checkpoint.checkpointer import Checkpointer
from stream_bandit.service.context import ModelChanges, WorkerContext
from stream_bandit.service.monitoring.monitor import Monitor
from stream_bandit.service.offset_poller import OffsetPoller
from stream_bandit.service.position import OffsetChecker
from stream_bandit.service.routing import Router
from stream_bandit.service.session import Session
from stream_bandit.settings import Settings
from stream_bandit.store import Fenced, Rewound, Store, StoreUnavailable
from stream_bandit.timing import BackgroundCall, Clock, SystemClock

_WAIT_S = 0.05
_HANDOVER_S = 10.0
_RETRY_MS = 1000
_REBUILD_WAITS_MS = (0, 250, 500, 1000, 2000, 4000, 8000)  # The waits grow while Kafka keeps refusing decisions.
_FAULTS_APART_MS = 20_000
_RECOVERY_STEP_MS = 100  # A recovery pauses this often, so that the loop can poll the group and notice a signal.


class Worker:
    """Serves a share of the request partitions. A shard is one such partition, with the state that belongs to it."""

    def __init__(
        self,
        settings: Settings,
        broker: Broker,
        store: Store,
        clock: Clock | None = None,
        executor: Executor | None = None,
    ) -> None:
        self.name = f"{socket.gethostname()}-{os.getpid()}-{uuid4().hex[:8]}"
        self._settings, self._broker, self._store = settings, broker, store
        self._clock = clock or SystemClock()
        self._executor = executor or ThreadPoolExecutor(8, "stream-bandit")
        self.monitor = Monitor(settings, self._clock, store, self._executor, self.name)
        codec = wire.Codec.from_settings(settings, self._clock.elapsed_ms, self._executor)
        router = Router(settings, broker, self._clock, self.monitor, store, self._executor)
        changes = ModelChanges(self.monitor)
        self._context = WorkerContext(settings, broker, codec, self._clock, self.monitor, changes, router)
        self._offset_poller = OffsetPoller(self._context, self._executor)
        self._session: Session | None = None
        self._checkpointer: Checkpointer | None = None

        self._must_join, self._is_member = True, False
        self._assigned: set[int] = set()
        self._decision_partitions = 0  # A shard can be served only if the decisions topic has its partition.

        self._loading: BackgroundCall[recovery.Loaded] = BackgroundCall(self._executor)
        self._load_abandoned = threading.Event()
        self._resuming: Generator[None] | None = None
        self._next_load_at = 0
        self._faults_in_a_row = self._faulted_at = 0

    def run(self, stop: threading.Event) -> None:
        """Serve until `stop` is set, then store a last checkpoint and leave the group."""
        try:
            while not stop.is_set():
                self.step()
            if self._session is not None and not self._store_now():
                raise StreamBanditError(
                    "Stopped without a last checkpoint. Nothing is lost: the next start replays the decisions topic."
                )
            self.monitor.stopping(self._session)
        except TopicMissing:
            self._store_now()
            raise
        finally:
            self.close()

    def step(self) -> None:
        """Run one turn of the loop."""
        try:
            self._poll_group()
            if self._resuming is None:
                self._check_topics()
                self._check_outbox()
                self._step_checkpoint()
                self._step_loading()
            self._continue_resuming()
            if self._session is not None and self._resuming is None:
                self._session.step(_WAIT_S)
            self._report_registry()
        except Fenced as error:
            self._on_fenced(error)
        except WritesStuck as error:
            self._on_writes_stuck(error)
        except wire.RegistryUnavailable as error:
            self.monitor.failing("registry", error)
            self._broker.poll(_WAIT_S)
        self._step_monitor()

    def shards(self) -> list[int]:
        """Return the shards that this worker is serving."""
        return sorted(self._session.epochs) if self._session else []

    def metrics(self) -> Metrics | None:
        """Return a read-only view of the engine, or None while the worker has no shards."""
        return self._session.metrics if self._session else None

    def close(self) -> None:
        self._drop_state()
        self._broker.close()
        self._executor.shutdown(wait=False, cancel_futures=True)

    # The consumer group. The broker calls `assigned`, `revoked` and `lost` from its `poll`.

    def _poll_group(self) -> None:
        if self._must_join:
            # Schemas are registered first, so that the worker takes no shards that it could not answer.
            for kind in ("decision", "reply") if self._settings.replies else ("decision",):
                self._context.codec.prepare(kind)
            self._must_join = False
            self._broker.join(self)
        self._broker.poll(0 if self._session or self._resuming else _WAIT_S)

    def assigned(self, shards: set[int]) -> None:
        """Note new shards. The loop then recovers them."""
        self._assigned |= shards
        self._is_member = True

    def revoked(self, shards: set[int]) -> None:
        """Store a checkpoint for these shards' next owner, and stop serving them."""
        if not shards:
            return
        self._assigned -= shards
        self._abandon_recovery()
        if self._session is None or not (owned := shards & self._session.epochs.keys()):
            return
        stored = self._store_now()
        log.info("shards_released", shards=sorted(owned), checkpointed=stored)
        if self._session is None or owned == self._session.epochs.keys():
            self._end_session()
            return
        if not stored:
            self._request_rebuild("shards were handed over without a checkpoint")
        self._session.release(owned)

    def lost(self, cause: str = "The group no longer counts this worker in.") -> None:
        """Drop all shards without a checkpoint, because they may have new owners already."""
        log.warning("shards_lost", shards=sorted(self._assigned), cause=cause)
        self._assigned.clear()
        self._is_member = False
        self._drop_state()

    def _on_fenced(self, error: Fenced) -> None:
        self.lost(str(error))
        self._must_join = True

    # Checkpoints.

    def _step_checkpoint(self) -> None:
        try:
            if self._checkpointer is not None:
                self._checkpointer.step()
        except Rewound as error:
            self._on_rewound(error)

    def _store_now(self) -> bool:
        """Store a checkpoint and wait for it. Return whether it was stored."""
        if self._resuming is not None or self._checkpointer is None:
            return False
        try:
            return self._checkpointer.store_now(_HANDOVER_S)
        except Fenced as error:
            self._on_fenced(error)
        except Rewound as error:
            self._on_rewound(error)
        return False

    # Reasons to rebuild the session from its last checkpoint.

    def _check_topics(self) -> None:
        """Pass on newly fetched offsets, and rebuild if a topic no longer has the ones that were being read."""
        if (fetched := self._offset_poller.step()) is None:
            return
        topics, asked_at = fetched
        self.monitor.note_offsets(topics)
        self._decision_partitions = count = len(topics["decisions"].ends)
        if max(self._assigned, default=-1) >= count:
            name, needed = self._settings.topic("decisions"), len(topics["requests"].ends)
            self.monitor.failing("partitions", f"{name} has {count} partitions, but needs {needed}.")
        else:
            self.monitor.working("partitions")
        if self._session is not None and (cause := self._session.note_offsets(topics, asked_at)):
            # Recovery then finds what is missing, and stops unless it was told to skip.
            log.warning("rebuilding", cause=cause)
            self._store_now()
            self._drop_state()

    def _check_outbox(self) -> None:
        """Rebuild if Kafka does not hold what was sent. Each further fault in a row makes the rebuild wait longer."""
        session = self._session
        if session is None or not session.outbox.fault or session.rebuild_cause:
            return
        session.leases.revoke()  # Another worker's decisions may have used up the limits.
        self._request_rebuild(session.outbox.fault)
        now = self._clock.elapsed_ms()
        self._faults_in_a_row = self._faults_in_a_row + 1 if now - self._faulted_at < _FAULTS_APART_MS else 0
        self._faulted_at = now
        self._next_load_at = now + _REBUILD_WAITS_MS[min(self._faults_in_a_row, len(_REBUILD_WAITS_MS) - 1)]

    def _on_rewound(self, error: Rewound) -> None:
        self.monitor.failing("rewind", error)
        if self._session is not None:
            self._session.leases.revoke()  # The database may have lost this lease. The rebuild brings a new one.
        self._request_rebuild(str(error))

    def _on_writes_stuck(self, error: WritesStuck) -> None:
        """Discard the unacknowledged writes, and recover as after a crash.

        The session ends at once. If it forwarded later requests, the discarded ones would be taken for repeats when
        they are forwarded again.
        """
        self._request_rebuild(str(error))
        self._drop_state()
        self._broker.discard_writes()

    def _request_rebuild(self, cause: str) -> None:
        """Go on serving, but store nothing more until a recovery has replaced the session."""
        if self._session is not None and not self._session.rebuild_cause:
            log.warning("rebuilding", cause=cause)
            self.monitor.failing("rebuild", cause)
            self._session.rebuild_cause = cause

    # Recovery, in the order that it happens.

    def _shards_to_recover(self) -> set[int]:
        """Return the assigned shards whose state this worker lacks or must rebuild."""
        sound = self._session.epochs if self._session and not self._session.rebuild_cause else {}
        return {shard for shard in self._assigned if shard < self._decision_partitions and shard not in sound}

    def _step_loading(self) -> None:
        if self._loading.is_done:
            self._finish_loading()
        elif self._loading.is_idle and self._clock.elapsed_ms() >= self._next_load_at:
            self._start_loading()

    def _start_loading(self) -> None:
        """Start steps 1 and 2 on another thread, if any shard needs them."""
        if not (shards := self._shards_to_recover()):
            return
        self.monitor.failing("recovery", f"Shards {sorted(shards)} are being recovered.")
        session = self._session
        held = dict(session.epochs) if session else {}
        for_new_session = session is None or bool(session.rebuild_cause)
        self._load_abandoned = threading.Event()
        expected = self._context.model_changes.seen
        self._loading.start(
            recovery.load, self._store, self.name, shards, held, for_new_session, expected, self._load_abandoned
        )

    def _finish_loading(self) -> None:
        """Go on to steps 3 and 4 with what was loaded. After any failure here, loading starts again shortly."""
        if self._load_abandoned.is_set():
            self._loading.discard()
            return
        self._next_load_at = self._clock.elapsed_ms() + _RETRY_MS
        try:
            loaded = self._loading.collect()
        except StoreUnavailable as error:
            self.monitor.failing("database", error)
            return
        except Rewound as error:
            self._on_rewound(error)
            return
        self.monitor.working("database")
        self._context.model_changes.report_lost(loaded.lost_changes)
        # This worker's own decisions must reach the decisions topic before that topic is replayed.
        if not self._broker.flush(_HANDOVER_S) or (topics := self._offset_poller.fetch_now()) is None:
            return
        self._report_lost_checkpoints(loaded)
        self._resuming = self._resume(loaded, OffsetChecker(self._settings, topics))

    def _report_lost_checkpoints(self, loaded: recovery.Loaded) -> None:
        """Report a rewind if Kafka's committed offsets are ahead: they are committed only after their checkpoint."""
        for shard, offset in self._broker.committed(loaded.epochs).items():
            if offset > (loaded.positions[shard].requests or 0):
                self.monitor.failing("rewind", Rewound(f"the checkpoint of shard {shard} at request offset {offset}"))

    def _continue_resuming(self) -> None:
        """Run `_resume` until it ends or has used this turn's time."""
        if self._resuming is None:
            return
        pause_at = self._clock.elapsed_ms() + _RECOVERY_STEP_MS
        try:
            for _ in self._resuming:
                if self._clock.elapsed_ms() >= pause_at:
                    return
            self._resuming = None
        except (BrokerUnavailable, wire.RegistryUnavailable) as error:
            self.monitor.failing("kafka" if isinstance(error, BrokerUnavailable) else "registry", error)
            self._abandon_recovery()

    def _resume(self, loaded: recovery.Loaded, checker: OffsetChecker) -> Generator[None]:
        """Run steps 3 and 4, in a new session or in the present one. This yields wherever it can pause."""
        started = self._clock.elapsed_ms()
        if loaded.for_new_session:
            self._end_session()
            session = Session(self._context, self.name, loaded.server, self._seed(loaded.epochs))
            with ExitStack() as unless_finished:
                unless_finished.callback(session.close)
                yield from recovery.resume(session, loaded, checker)
                unless_finished.pop_all()
            self._session, self._checkpointer = session, Checkpointer(session, self._store, self._executor)
        else:
            assert self._session is not None
            if self._session.note_offsets(checker.topics, started):
                return  # A topic has lost the session's offsets, so `_check_topics` will rebuild it.
            yield from recovery.resume(self._session, loaded, checker)
        self._resuming = None
        assert self._checkpointer is not None
        # Once offsets have been skipped, the old checkpoint no longer describes what the topics will hold.
        if checker.skipped and not self._store_now():
            self._end_session()
            return
        self._checkpointer.store_soon()
        self._next_load_at = 0
        log.info(
            "shards_acquired",
            shards=sorted(loaded.epochs),
            ads=len(self._session.metrics.ads),
            open_impressions=self._session.metrics.open_impressions,
            seconds=(self._clock.elapsed_ms() - started) / 1000,
        )

    def _seed(self, epochs: dict[int, int]) -> int | None:
        """Derive a session's seed, so that workers given one seed, and their restarts, draw different numbers."""
        if self._settings.seed is None:
            return None
        return int(np.random.SeedSequence([self._settings.seed, *min(epochs.items())]).generate_state(1)[0])

    def _abandon_recovery(self) -> None:
        self._load_abandoned.set()
        if self._resuming is not None:
            self._resuming.close()
            self._resuming = None
            self._end_session()  # The session holds only a part of the new shards' state.

    def _end_session(self) -> None:
        if self._session is not None:
            self._session.close()
        self._session = self._checkpointer = None

    def _drop_state(self) -> None:
        self._abandon_recovery()
        self._end_session()

    # Monitoring.

    def _report_registry(self) -> None:
        if self._session is not None and self._session.blocked:
            self.monitor.failing("registry", next(iter(self._session.blocked.values())).cause)
        elif not self._shards_to_recover():  # A recovery may need the registry too.
            self.monitor.working("registry")

    def _step_monitor(self) -> None:
        if not self._shards_to_recover():
            for part in ("recovery", "rebuild", "rewind"):
                self.monitor.working(part)
        held = self._session.epochs.keys() if self._session else set()
        self.monitor.step(self._session, has_its_shards=self._is_member and self._assigned <= held)

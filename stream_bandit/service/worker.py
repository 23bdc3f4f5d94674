"""The worker's loop: keeps the shards it serves equal to those that the consumer group gives it."""

import os
import socket
import threading
from collections.abc import Generator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from uuid import uuid4

import numpy as np
import structlog

from stream_bandit import wire
from stream_bandit.engine import Metrics
from stream_bandit.errors import StreamBanditError
from stream_bandit.kafka.broker import Broker, BrokerUnavailable, TopicMissing
from stream_bandit.service.checkpoint import recovery
from stream_bandit.service.checkpoint.checkpointer import Checkpointer
from stream_bandit.service.context import ModelChanges, WorkerContext
from stream_bandit.service.monitoring.monitor import Monitor
from stream_bandit.service.offset_poller import OffsetPoller
from stream_bandit.service.position import Resumption
from stream_bandit.service.routing import Router
from stream_bandit.service.session import Session
from stream_bandit.settings import Settings
from stream_bandit.store import Fenced, Rewound, Store, StoreUnavailable
from stream_bandit.timing import Clock, SystemClock

log = structlog.get_logger()

_WAIT_S = 0.05
_HANDOVER_S = 10.0
_RETRY_MS = 1000
_REBUILD_WAITS_MS = (0, 250, 500, 1000, 2000, 4000, 8000)  # while Kafka keeps refusing decisions
_FAULTS_APART_MS = 20_000
_RECOVERY_STEP_MS = 100  # between turns of the loop, each of which polls the group and looks for a signal


class Worker:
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
        self.session: Session | None = None
        self._checkpointer: Checkpointer | None = None
        self._assigned: set[int] = set()
        self._answerable = 0  # shards below this have a partition of the decisions topic
        self._loading: Future[recovery.Loaded] | None = None
        self._load_abandoned = threading.Event()
        self._adopting: Generator[None] | None = None  # the rest of a recovery, after its checkpoints are loaded
        self._next_load_at = 0
        self._faults_in_a_row = self._faulted_at = 0
        self._must_join = True
        self._is_member = False

    def run(self, stop: threading.Event) -> None:
        try:
            while not stop.is_set():
                self.step()
            if self.session is not None and not self._store_now():
                raise StreamBanditError(
                    "Stopped without a last checkpoint. Nothing is lost: the next start replays the decisions topic."
                )
            self.monitor.stopping(self.session)
        except TopicMissing:
            self._store_now()
            raise
        finally:
            self.close()

    def step(self) -> None:
        try:
            if self._must_join:
                for kind in ("decision", "reply") if self._settings.replies else ("decision",):
                    self._context.codec.prepare(kind)
                self._must_join = False
                self._broker.join(self)
            self._broker.poll(0 if self.session or self._adopting else _WAIT_S)
            if self._adopting is None:
                self._watch_topics()
                self._keep_up_with_the_store()
            self._continue_adopting()
            if self.session is not None and self._adopting is None:
                self.session.step(_WAIT_S)
            if self.session is not None and self.session.blocked:
                self.monitor.failing("registry", next(iter(self.session.blocked.values())).cause)
            elif not self._wanted():  # A recovery may need the registry too.
                self.monitor.working("registry")
        except Fenced as error:
            self._give_up(error)
        except wire.RegistryUnavailable as error:
            self.monitor.failing("registry", error)
            self._broker.poll(_WAIT_S)
        if not self._wanted():
            for part in ("recovery", "rebuild", "rewind"):
                self.monitor.working(part)
        held = self.session.epochs.keys() if self.session else set()
        self.monitor.step(self.session, has_its_shards=self._is_member and self._assigned <= held)

    def shards(self) -> list[int]:
        """Return the shards that this worker is serving."""
        return sorted(self.session.epochs) if self.session else []

    def metrics(self) -> Metrics | None:
        """Return a read-only view of the engine, or None while the worker has no shards."""
        return self.session.metrics if self.session else None

    def close(self) -> None:
        self._abandon_recovery()
        self._end_session()
        self._broker.close()
        self._executor.shutdown(wait=False, cancel_futures=True)

    def assigned(self, shards: set[int]) -> None:
        self._assigned |= shards
        self._is_member = True

    def revoked(self, shards: set[int]) -> None:
        if not shards:
            return
        self._assigned -= shards
        self._abandon_recovery()
        if self.session is None or not (owned := shards & self.session.epochs.keys()):
            return
        stored = self._store_now()
        log.info("shards_released", shards=sorted(owned), checkpointed=stored)
        if self.session is None or owned == self.session.epochs.keys():
            self._end_session()
            return
        if not stored:
            self._doubt("shards were handed over without a checkpoint")
        self.session.release(owned)

    def lost(self) -> None:
        log.warning("shards_lost", shards=sorted(self._assigned), cause="The group no longer counts this worker in.")
        self._assigned.clear()
        self._is_member = False
        self._abandon_recovery()
        self._end_session()

    def _give_up(self, error: Fenced) -> None:
        log.warning("shards_lost", shards=sorted(self._assigned), cause=str(error))
        self._assigned.clear()
        self._is_member = False
        self._must_join = True
        self._abandon_recovery()
        self._end_session()

    def _abandon_recovery(self) -> None:
        self._load_abandoned.set()
        if self._adopting is not None:
            self._adopting.close()
            self._adopting = None
            self._end_session()  # It holds only a part of the new shards' state.

    def _end_session(self) -> None:
        if self.session is not None:
            self.session.close()
        self.session = self._checkpointer = None

    def _doubt(self, cause: str) -> None:
        """Go on serving, but store nothing more until the state has been rebuilt."""
        if self.session is not None and not self.session.doubt:
            log.warning("rebuilding", cause=cause)
            self.monitor.failing("rebuild", cause)
            self.session.doubt = cause

    def _rewound(self, error: Rewound) -> None:
        self.monitor.failing("rewind", error)
        if self.session is not None:
            self.session.leases.revoke()  # The database may no longer know of this lease, and a rebuild brings another.
        self._doubt(str(error))

    def _store_now(self) -> bool:
        try:
            return (
                self._adopting is None and self._checkpointer is not None and self._checkpointer.store_now(_HANDOVER_S)
            )
        except Fenced as error:
            self._give_up(error)
        except Rewound as error:
            self._rewound(error)
        return False

    def _watch_topics(self) -> None:
        if (survey := self._offset_poller.step()) is None:
            return
        topics, asked_at = survey
        self.monitor.surveyed(topics)
        self._answerable = len(topics["decisions"].ends)
        if max(self._assigned, default=-1) >= self._answerable:
            topic, needed = self._settings.topic("decisions"), len(topics["requests"].ends)
            self.monitor.failing("partitions", f"{topic} has {self._answerable} partitions, but needs {needed}.")
        else:
            self.monitor.working("partitions")
        if self.session is not None and (cause := self.session.follow(topics, asked_at)):
            # Recovery then finds what is missing, and stops unless it was told to skip.
            log.warning("rebuilding", cause=cause)
            self._store_now()
            self._abandon_recovery()
            self._end_session()

    def _keep_up_with_the_store(self) -> None:
        session = self.session
        if session is not None and session.outbox.fault and not session.doubt:
            session.leases.revoke()  # What another has written may have used the limits.
            self._doubt(session.outbox.fault)
            self._back_off()
        try:
            if self._checkpointer is not None:
                self._checkpointer.step()
        except Rewound as error:
            self._rewound(error)
        if self._loading is not None:
            if self._loading.done():
                self._finish_loading()
        elif (wanted := self._wanted()) and self._clock.elapsed_ms() >= self._next_load_at:
            self.monitor.failing("recovery", f"Shards {sorted(wanted)} are being recovered.")
            held, afresh = dict(session.epochs) if session else {}, session is None or bool(session.doubt)
            self._load_abandoned = threading.Event()
            expected = self._context.model_changes.seen
            self._loading = self._executor.submit(
                recovery.load, self._store, self.name, wanted, held, afresh, expected, self._load_abandoned
            )

    def _back_off(self) -> None:
        """The first rebuild after a fault in the decisions topic starts at once, and each further one waits longer."""
        now = self._clock.elapsed_ms()
        self._faults_in_a_row = self._faults_in_a_row + 1 if now - self._faulted_at < _FAULTS_APART_MS else 0
        self._faulted_at = now
        self._next_load_at = now + _REBUILD_WAITS_MS[min(self._faults_in_a_row, len(_REBUILD_WAITS_MS) - 1)]

    def _wanted(self) -> set[int]:
        """The shards that this worker should serve, and whose state it lacks or doubts."""
        whole = self.session.epochs if self.session and not self.session.doubt else {}
        return {shard for shard in self._assigned if shard < self._answerable and shard not in whole}

    def _finish_loading(self) -> None:
        assert self._loading is not None
        job, self._loading = self._loading, None
        if self._load_abandoned.is_set():
            return
        self._next_load_at = self._clock.elapsed_ms() + _RETRY_MS
        try:
            loaded = job.result()
        except StoreUnavailable as error:
            self.monitor.failing("database", error)
            return
        except Rewound as error:
            self._rewound(error)
            return
        self.monitor.working("database")
        self._context.model_changes.report_lost(loaded.lost_changes)
        # Decisions of this worker's that are still on their way must be in the log before it is read.
        if not self._broker.flush(_HANDOVER_S) or (topics := self._offset_poller.survey_now()) is None:
            return
        self._report_lost_checkpoints(loaded)
        self._adopting = self._adopt(loaded, Resumption(self._settings, topics))

    def _report_lost_checkpoints(self, loaded: recovery.Loaded) -> None:
        """Offsets are committed to Kafka only once their checkpoint is stored, so Kafka's should never be ahead."""
        for shard, offset in self._broker.committed(loaded.epochs).items():
            if offset > (loaded.positions[shard].requests or 0):
                self.monitor.failing("rewind", Rewound(f"the checkpoint of shard {shard} at request offset {offset}"))

    def _adopt(self, loaded: recovery.Loaded, resumption: Resumption) -> Generator[None]:
        started = self._clock.elapsed_ms()
        if loaded.evidence is not None:
            self._end_session()
            session = Session(self._context, self.name, loaded.server, self._seed(loaded.epochs))
            with ExitStack() as unless_finished:
                unless_finished.callback(session.close)
                yield from recovery.adopt(session, loaded, resumption)
                unless_finished.pop_all()
            self.session, self._checkpointer = session, Checkpointer(session, self._store, self._executor)
        else:
            assert self.session is not None
            if self.session.follow(resumption.topics, started):
                return
            yield from recovery.adopt(self.session, loaded, resumption)
        self._adopting = None
        assert self._checkpointer is not None
        # Once offsets have been skipped, the old checkpoint no longer describes what will be in the log.
        if resumption.skipped and not self._store_now():
            self._end_session()
            return
        self._checkpointer.hurry()
        self._next_load_at = 0
        log.info(
            "shards_acquired",
            shards=sorted(loaded.epochs),
            ads=len(self.session.metrics.ads),
            open_impressions=self.session.metrics.open_impressions,
            seconds=(self._clock.elapsed_ms() - started) / 1000,
        )

    def _continue_adopting(self) -> None:
        if self._adopting is None:
            return
        pause_at = self._clock.elapsed_ms() + _RECOVERY_STEP_MS
        try:
            for _ in self._adopting:
                if self._clock.elapsed_ms() >= pause_at:
                    return
            self._adopting = None
        except (BrokerUnavailable, wire.RegistryUnavailable) as error:
            self.monitor.failing("kafka" if isinstance(error, BrokerUnavailable) else "registry", error)
            self._abandon_recovery()

    def _seed(self, epochs: dict[int, int]) -> int | None:
        """Workers given one seed must not all draw the same numbers, nor a restart repeat them."""
        if self._settings.seed is None:
            return None
        return int(np.random.SeedSequence([self._settings.seed, *min(epochs.items())]).generate_state(1)[0])

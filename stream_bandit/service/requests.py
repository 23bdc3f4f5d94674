"""Turns a batch of request messages into decisions, replies and dead letters."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from stream_bandit import wire
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.key_index import last_rows
from stream_bandit.engine import Core, Requests
from stream_bandit.kafka.broker import Broker, Messages, Refusal, TopicOffsets
from stream_bandit.service.context import WorkerContext
from stream_bandit.service.leases import LeaseTimer
from stream_bandit.service.monitoring.monitor import Monitor
from stream_bandit.service.outbox import Outbox
from stream_bandit.service.position import AnsweredRequests, Position
from stream_bandit.service.routing import origins_of
from stream_bandit.settings import Role
from stream_bandit.wire.avro.schemas import own_schema


class _Batch(NamedTuple):
    """The requests that are still to be answered, with one entry for each in every field."""

    rows: Array  # Each request's row in the messages.
    records: pa.RecordBatch
    requests: Requests
    produced_at: Array  # This is negative where Kafka has no timestamp.

    def without(self, mask: Array) -> "_Batch":
        kept = np.flatnonzero(~mask)
        return _Batch(self.rows[kept], self.records.take(kept), self.requests.take(kept), self.produced_at[kept])


class Responder:
    """Answers a session's requests."""

    def __init__(
        self,
        context: WorkerContext,
        core: Core,
        outbox: Outbox,
        answered: AnsweredRequests,
        leases: LeaseTimer,
        counts: Counter[str],
    ) -> None:
        self._context, self._core, self._outbox = context, core, outbox
        self._answered, self._leases, self._counts = answered, leases, counts
        self._replies = _Replies(context.broker, context.codec, outbox, context.monitor)
        context.router.refresh()

    def answer(
        self,
        messages: Messages,
        epochs: dict[int, int],
        positions: dict[int, Position],
        topics: dict[Role, TopicOffsets],
        catalog_offset: int,
    ) -> dict[int, int]:
        """Decode the requests, forward any on the wrong partition, decide the rest, and send the results.

        Returns the time of each shard's last request, unless all were stale. Raises AwaitingLease if the batch must
        wait.
        """
        context = self._context
        now = context.clock.now_ms()
        messages = self._outbox.reject_oversized(messages)
        decoded, requests = context.codec.requests(messages.values, now)
        requests.shard = messages.partitions[decoded.rows].astype(np.int16)
        origins, timestamps = origins_of(messages), messages.timestamps()
        for row, origin in origins.items():
            timestamps[row] = origin.timestamp  # A forwarded request is as old as its original.
        batch = _Batch(decoded.rows, decoded.records, requests, timestamps[decoded.rows])
        if len(self._answered):  # After a recovery, some requests have a decision already.
            batch = batch.without(self._answered.has(requests.shard, messages.offsets[batch.rows], requests.key))
        if len(batch.rows):
            self._mark_stale(batch.requests, batch.records, batch.produced_at, now)
            self._leases.require(batch.requests.time[~batch.requests.stale])

        # Nothing above has an effect, because the same messages are offered again after AwaitingLease.
        if repeats := context.router.repeated_copies(messages, origins, positions):
            batch = batch.without(np.isin(batch.rows, repeats))
        if routed := context.router.route(messages, batch.rows, batch.records, origins, topics, self._outbox):
            self._counts.update(forwarded_requests=int(routed.forwarded.sum()), unkeyed_requests=routed.not_forwarded)
            batch = batch.without(routed.forwarded)
        if len(batch.rows):
            decisions = self._decide(batch, messages.offsets[batch.rows], epochs, catalog_offset, now)
            self._replies.send(decisions, len(topics["replies"].ends) if "replies" in topics else 0)
        self._counts["tombstones"] += len(messages) - len(decoded.rows) - len(decoded.rejected)
        self._outbox.send_dead_letters("requests", messages, decoded.rejected)
        if batch.requests.stale.all():
            return {}
        return {shard: int(batch.requests.time[row]) for shard, row in last_rows(batch.requests.shard).items()}

    def _decide(
        self, batch: _Batch, offsets: Array, epochs: dict[int, int], catalog_offset: int, now: int
    ) -> pa.RecordBatch:
        """Choose the ads, send the decisions and return them."""
        context, core, (_, records, requests, produced_at) = self._context, self._core, batch
        chosen = core.decide(requests)
        epoch_of = np.zeros(max(epochs) + 1, np.int64)
        epoch_of[list(epochs)] = list(epochs.values())
        decisions = wire.decision_records(
            records,
            policy=context.settings.policy,
            model_version=core.metrics().model_version,
            decided_at=now,
            epoch=epoch_of[requests.shard],
            request_offset=offsets,
            catalog_offset=catalog_offset,
            window_ms=round(context.settings.window_s * 1000),
            renders=context.settings.renders,
            timezone=context.settings.timezone,
            **wire.answer_columns(chosen),
        )
        keys = records["request_id"].view(pa.binary()).to_pylist()
        self._outbox.send_decisions(keys, context.codec.encode("decision", decisions), requests.shard)
        context.monitor.answered(chosen.reason, context.clock.now_ms() - produced_at[produced_at >= 0])
        return decisions

    def _mark_stale(self, requests: Requests, records: pa.RecordBatch, produced_at: Array, now: int) -> None:
        """Mark the requests that are past their deadline, so that they get no ad."""
        if deadline_ms := self._context.settings.deadline_s * 1000:
            requests.stale |= (produced_at >= 0) & (produced_at < now - deadline_ms)
        if (expiry := records["expires_at"]).null_count < len(expiry):
            requests.stale |= expiry.cast(pa.int64()).fill_null(now).to_numpy() < now


class _Replies:
    """Sends a short form of each decision to the partition of the replies topic that its request names."""

    def __init__(self, broker: Broker, codec: wire.Codec, outbox: Outbox, monitor: Monitor) -> None:
        self._broker, self._codec, self._outbox, self._monitor = broker, codec, outbox, monitor

    def send(self, decisions: pa.RecordBatch, partitions: int) -> None:
        """Reply once Kafka holds these decisions. Any sooner, a crash could lose an ad that was already shown."""
        wanted = decisions["reply_partition"]
        if wanted.null_count == len(wanted):
            return
        numbers = wanted.fill_null(-1).to_numpy().astype(np.int64)
        rows = np.flatnonzero((numbers >= 0) & (numbers < partitions))
        if missed := len(wanted) - wanted.null_count - len(rows):
            self._monitor.cannot_reply(missed, partitions)
        if len(rows):
            schema = own_schema("reply").arrow
            replies = pa.record_batch(decisions.select(schema.names).take(rows).columns, schema=schema)
            keys = replies["request_id"].cast(pa.binary()).to_pylist()
            values = self._codec.encode("reply", replies)
            self._outbox.after_delivery(lambda: self._broker.send_replies(keys, values, numbers[rows], self._report))

    def _report(self, result: int | Refusal) -> None:
        if isinstance(result, Refusal):
            self._monitor.failing("replies", f"Kafka refused a reply: {result.reason}")
        else:
            self._monitor.working("replies")

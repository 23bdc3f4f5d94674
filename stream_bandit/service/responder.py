"""Turns a batch of request messages into decisions, replies and dead letters."""

import numpy as np
import pyarrow as pa

from stream_bandit import wire
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.key_index import last_rows
from stream_bandit.engine.bandit import Bandit
from stream_bandit.engine.batches import REASON_NAMES, Requests
from stream_bandit.service.answered import Answered
from stream_bandit.service.broker import Extent, Messages
from stream_bandit.service.key_check import KeyCheck
from stream_bandit.service.leasing import Leasing
from stream_bandit.service.outbox import Outbox
from stream_bandit.service.replies import Replies
from stream_bandit.service.surroundings import Surroundings
from stream_bandit.settings import Role


class Responder:
    def __init__(
        self, around: Surroundings, bandit: Bandit, outbox: Outbox, answered: Answered, leasing: Leasing
    ) -> None:
        self._around, self._bandit, self._outbox = around, bandit, outbox
        self._answered, self._leasing = answered, leasing
        self._replies = Replies(around.broker, around.codec, outbox, around.monitor)
        self._key_check = KeyCheck(around.settings.topic("requests"))

    def answer(
        self, messages: Messages, epochs: dict[int, int], extents: dict[Role, Extent], catalog_offset: int
    ) -> dict[int, int]:
        """Returns the time of each shard's last request, unless all were stale. May raise AwaitingLease."""
        around, bandit = self._around, self._bandit
        now = around.clock.now_ms()
        decoded, requests = around.codec.requests(messages.values, now)
        records, rows = decoded.records, decoded.rows
        requests.shard = messages.partitions[rows].astype(np.int16)
        if len(self._answered):
            new = np.flatnonzero(~self._answered.has(requests.shard, messages.offsets[rows], requests.key))
            records, rows, requests = records.take(new), rows[new], requests.take(new)
        latest = {}
        if len(rows):
            produced_at = messages.timestamps()[rows]
            self._mark_stale(requests, records, produced_at, now)
            if bandit.catalog.ruled:
                self._leasing.require(requests.time[~requests.stale])
                if len(extents["requests"].ends) > 1:
                    self._check_keys(messages, rows, requests, records)
            choices = bandit.decide(requests)
            epoch_of = np.zeros(max(epochs) + 1, np.int64)
            epoch_of[list(epochs)] = list(epochs.values())
            decisions = wire.decision_records(
                records,
                ad_id=bandit.catalog.ids[choices.ad],
                propensity=choices.propensity,
                reason=REASON_NAMES[choices.reason],
                policy=around.settings.policy,
                model_version=bandit.schedule.version,
                decided_at=now,
                epoch=epoch_of[requests.shard],
                request_offset=messages.offsets[rows],
                catalog_offset=catalog_offset,
                **wire.rule_columns(choices, bandit.catalog.terms),
            )
            keys = records["request_id"].view(pa.binary()).to_pylist()
            self._outbox.send_decisions(keys, around.codec.encode("decision", decisions), requests.shard)
            self._replies.follow(decisions, len(extents["replies"].ends) if "replies" in extents else 0)
            around.monitor.answered(choices, around.clock.now_ms() - produced_at[produced_at >= 0])
            if not requests.stale.all():
                latest = {shard: int(requests.time[row]) for shard, row in last_rows(requests.shard).items()}
        bandit.counts["tombstones"] += len(messages) - len(decoded.rows) - len(decoded.rejected)
        self._outbox.set_aside("requests", messages, decoded.rejected)
        return latest

    def _check_keys(self, messages: Messages, rows: Array, requests: Requests, records: pa.RecordBatch) -> None:
        rules, now = self._bandit.current_chooser().rules, self._around.clock.elapsed_ms()
        if rules and rules.capped.any():
            unkeyed = self._key_check.count_unkeyed(messages, rows, requests.user, records["user_id"], now)
            self._bandit.counts["unkeyed_requests"] += unkeyed

    def _mark_stale(self, requests: Requests, records: pa.RecordBatch, produced_at: Array, now: int) -> None:
        if deadline_ms := self._around.settings.deadline_s * 1000:
            requests.stale |= (produced_at >= 0) & (produced_at < now - deadline_ms)
        if (expiry := records["expires_at"]).null_count < len(expiry):
            requests.stale |= expiry.cast(pa.int64()).fill_null(now).to_numpy() < now

"""Small answers on a partition of the ad server's own choosing."""

import numpy as np
import pyarrow as pa

from stream_bandit.kafka.broker import Broker, Refusal
from stream_bandit.service.monitoring.monitor import Monitor
from stream_bandit.service.outbox import Outbox
from stream_bandit.wire import Codec
from stream_bandit.wire.avro.schemas import own_schema


class Replies:
    def __init__(self, broker: Broker, codec: Codec, outbox: Outbox, monitor: Monitor) -> None:
        self._broker, self._codec, self._outbox, self._monitor = broker, codec, outbox, monitor

    def follow(self, decisions: pa.RecordBatch, partitions: int) -> None:
        """Reply once these decisions are in the log. Any sooner, a crash could lose an ad that was already shown."""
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

    def _report(self, outcome: int | Refusal) -> None:
        if isinstance(outcome, Refusal):
            self._monitor.failing("replies", f"Kafka refused a reply: {outcome.reason}")
        else:
            self._monitor.working("replies")

"""Forwards each request to the partition of its right key, so that one shard sees all of a user's requests and retries.

The copy goes to the requests topic, with a header that says where the original is. A copy is never forwarded again.
"""

import re
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from stream_bandit.columns.kernel import Array
from stream_bandit.kafka.broker import Broker, Messages, Refusal, TopicOffsets
from stream_bandit.logs import log
from stream_bandit.service.monitoring.monitor import Monitor
from stream_bandit.service.outbox import Outbox
from stream_bandit.service.partitioners import PartitionerAgreement, ids_to_key_by, keys_for, partitions_for
from stream_bandit.service.position import Position
from stream_bandit.settings import Role, Settings
from stream_bandit.store import Store
from stream_bandit.timing import Clock, Throttle

HEADER = "stream-bandit-forwarded"
_ORIGIN = re.compile(rb"(\d{1,18}) (-?\d{1,18}) (\d{1,5}/\d{1,5}/[a-z0-9+]{1,20}) ([\w.-]*)")
_FIRST_WRITE_WAIT_S = 2.0
_RETRY_MS = 60_000
_LOG_EVERY_MS = 60_000


class Origin(NamedTuple):
    """Where a forwarded copy comes from."""

    offset: int
    timestamp: int
    route: str  # the original's partition, the partition count and the partitioner, as in "2/4/murmur2"
    prefix: str  # The prefix of the deployment that forwarded it.

    def header(self) -> tuple[str, bytes]:
        return HEADER, f"{self.offset} {self.timestamp} {self.route} {self.prefix}".encode()


def origins_of(messages: Messages) -> dict[int, Origin]:
    """Return the origin of each message that is a forwarded copy, by row."""
    all_headers, origins = messages.all_headers(), {}
    if any(all_headers):
        for row, headers in enumerate(all_headers):
            # A copy's own header is always its last.
            if headers and headers[-1][0] == HEADER and (found := _ORIGIN.fullmatch(headers[-1][1] or b"")):
                origins[row] = Origin(int(found[1]), int(found[2]), found[3].decode(), found[4].decode())
    return origins


class Routed(NamedTuple):
    forwarded: Array  # A mask of the requests that another shard will answer.
    not_forwarded: int  # How many belong on another shard but could not be sent there.


class Router:
    """Forwards misplaced requests. It outlives sessions, to remember the partitioner and whether Kafka takes copies."""

    def __init__(
        self, settings: Settings, broker: Broker, clock: Clock, monitor: Monitor, store: Store, executor: Executor
    ) -> None:
        self._settings, self._broker, self._clock, self._monitor = settings, broker, clock, monitor
        self._agreement = PartitionerAgreement(store, executor, clock)
        self._has_tried_writing = False
        self._refusal = ""
        self._next_write_at = 0
        self._log_throttle = Throttle(_LOG_EVERY_MS)

    def refresh(self) -> None:
        """Read the agreed partitioner ahead of need. The database has just answered, and may not when requests come."""
        if self._settings.partitioner == "auto":
            self._agreement.refresh()

    def repeated_copies(
        self, messages: Messages, origins: dict[int, Origin], positions: dict[int, Position]
    ) -> list[int]:
        """Return the rows of the copies that must not be answered, and note the others in their shards' positions.

        After a crash, the requests since the last checkpoint are forwarded again. Copies arrive in order on each
        route, so one is a repeat unless it is past the last that was taken. The timestamp tells a repeat from a
        request whose offset was used before, in a topic that has been created again.
        """
        repeats = []
        for row, origin in origins.items():
            taken = positions[int(messages.partitions[row])].forwards
            offset, timestamp = taken.get(origin.route, (-1, -1))
            # Another deployment that reads this topic makes its own copies.
            if origin.prefix != self._settings.prefix or (origin.offset <= offset and origin.timestamp <= timestamp):
                repeats.append(row)
            else:
                taken[origin.route] = np.array([origin.offset, max(origin.timestamp, timestamp)])
        return repeats

    def route(
        self,
        messages: Messages,
        rows: Array,
        records: pa.RecordBatch,
        origins: dict[int, Origin],
        topics: dict[Role, TopicOffsets],
        outbox: Outbox,
    ) -> Routed | None:
        """Forward the records that are on the wrong partition, if any are. `rows` are their rows in `messages`."""
        partitioner, count = str(self._settings.partitioner), len(topics["requests"].ends)
        if partitioner == "off" or count == 1 or not len(rows):
            return None
        ids, partitions = ids_to_key_by(records), messages.partitions[rows]
        if partitioner == "auto":
            partitioner, targets = self._agreement.place(ids, partitions, lambda: list(map(messages.key, rows)), count)
        else:
            targets = partitions_for(partitioner, ids, count)
        misplaced = targets != partitions
        if origins:
            misplaced &= ~np.isin(rows, list(origins))
        if not misplaced.any():
            return None

        # A partition that has no decisions partition yet is not being served.
        forwarded = misplaced & (targets < len(topics["decisions"].ends))
        if self._clock.elapsed_ms() < self._next_write_at:
            self._monitor.failing("forwards", self._refusal)
            forwarded[:] = False
        elif len(chosen := np.flatnonzero(forwarded)):
            keys = keys_for(partitioner, ids.take(chosen)).to_pylist()
            refused = self._send(messages, rows[chosen], keys, targets[chosen], f"{count}/{partitioner}", outbox)
            forwarded[chosen[refused]] = False
        if forwarded.any():
            self._report_forwarding(partitioner)
        return Routed(forwarded, int(np.count_nonzero(misplaced & ~forwarded)))

    def _send(
        self, messages: Messages, rows: Array, keys: list[bytes], targets: Array, placement: str, outbox: Outbox
    ) -> list[int]:
        """Send copies, and return the indexes of those that Kafka is known to have refused.

        The worker may lack the right to write, so it waits for its first copies, and can answer them itself. It does
        not wait for later ones. If Kafka refuses one of those, the worker rebuilds, and so reads the request again.
        """
        refused: list[int] = []
        is_waiting = True

        def on_done(index: int, result: int | Refusal) -> None:
            if isinstance(result, Refusal):
                self._has_tried_writing, self._next_write_at = False, self._clock.elapsed_ms() + _RETRY_MS
                self._refusal = f"Kafka refused a request for {self._settings.topic('requests')}: {result.reason}"
                self._monitor.failing("forwards", self._refusal)
                if is_waiting:
                    refused.append(index)
                else:
                    outbox.fault = self._refusal
            elif self._has_tried_writing:
                self._monitor.working("forwards")

        is_first, self._has_tried_writing = not self._has_tried_writing, True
        all_headers, timestamps = messages.all_headers(), messages.timestamps()
        for index, (row, key, target) in enumerate(zip(rows.tolist(), keys, targets.tolist(), strict=True)):
            route = f"{messages.partitions[row]}/{placement}"
            origin = Origin(int(messages.offsets[row]), int(timestamps[row]), route, self._settings.prefix)
            headers = [*(all_headers[row] or ()), origin.header()]
            outbox.send_one("requests", key, messages.values[row], partial(on_done, index), headers, target)
        if is_first:
            self._broker.flush(_FIRST_WRITE_WAIT_S)
        is_waiting = False
        return refused

    def _report_forwarding(self, partitioner: str) -> None:
        if self._log_throttle.allows(self._clock.elapsed_ms()):
            advice = "To save this step, key requests by user_id, else request_id, with this partitioner."
            log.info("requests_forwarded", partitioner=partitioner, advice=advice)

"""Kafka in memory. Nothing moves until a test or a schedule says so."""

from collections import deque
from itertools import count

import numpy as np

from stream_bandit.service.broker import BrokerUnavailable, Extent, Messages, TopicMissing


class Clock:
    def __init__(self):
        self.elapsed = 1_000_000

    def now_ms(self):
        return 1_750_000_000_000 + self.elapsed

    def elapsed_ms(self):
        return self.elapsed


class Topic:
    _ids = count()

    def __init__(self, partitions):
        self.id = f"topic-{next(self._ids)}"
        self.logs = [[] for _ in range(partitions)]  # (key, value, timestamp, headers); None is a marker
        self.starts = [0] * partitions

    def add_partition(self):
        self.logs.append([])
        self.starts.append(0)


class Cluster:
    """The topics, and a consumer group that hands a shard on only after its owner has let go or been expelled."""

    def __init__(self, clock, partitions):
        self.clock = clock
        self.topics = {role: Topic(size) for role, size in partitions.items()}
        self.is_up = True
        self.members = []
        self.owners = {}

    def append(self, role, partition, value, key=None, headers=None):
        log = self.topics[role].logs[partition]
        log.append((key, value, self.clock.now_ms(), headers))
        return len(log) - 1

    def append_marker(self, role, partition):
        self.topics[role].logs[partition].append(None)

    def expel(self, broker):
        if broker in self.members:
            self.members.remove(broker)
            self.owners = {shard: owner for shard, owner in self.owners.items() if owner is not broker}

    def rebalance(self, broker):
        shards = range(len(self.topics["requests"].logs))
        due = {shard for shard in shards if self.members[shard % len(self.members)] is broker}
        if surplus := {shard for shard, owner in self.owners.items() if owner is broker} - due:
            broker.member.revoked(surplus)
            self.owners = {shard: owner for shard, owner in self.owners.items() if shard not in surplus}
        elif free := due - self.owners.keys():
            self.owners.update(dict.fromkeys(free, broker))
            broker.member.assigned(free)


class Reader:
    def __init__(self, broker, role):
        self._broker, self._role = broker, role
        self._offsets = {}

    def assign(self, offsets):
        self._offsets.update(offsets)

    def unassign(self, partitions):
        self._offsets = {p: offset for p, offset in self._offsets.items() if p not in partitions}

    def read(self, most, timeout_s):
        self._broker.on_call()
        cluster = self._broker.cluster
        topic, rows, reached, out_of_range = cluster.topics[self._role], [], {}, False
        for partition, offset in self._offsets.items() if cluster.is_up else ():
            log = topic.logs[partition]
            if not topic.starts[partition] <= offset <= len(log):
                out_of_range = True
                continue
            size = min(most - len(rows), self._broker.fetch_size(self._role, partition))
            reached[partition] = min(len(log), offset + size)
            rows += [(partition, at, *log[at]) for at in range(offset, reached[partition]) if log[at]]
        self._offsets.update(reached)
        partitions, offsets, keys, values, timestamps, _ = zip(*rows, strict=True) if rows else [()] * 6
        return Messages(
            list(values),
            np.array(partitions, np.int64),
            np.array(offsets, np.int64),
            lambda: np.array(timestamps, np.int64),
            keys.__getitem__,
            reached,
            out_of_range,
        )

    def close(self):
        self._offsets = {}


class Broker:
    """One process's clients."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.member = None
        self.outgoing = deque()
        self.deaf_polls = 0  # An expelled member hears of it only with its next heartbeat.
        self._acknowledgements = deque()

    def on_call(self):
        """A schedule replaces this, to crash the process in the middle of a step."""

    def fetch_size(self, role, partition):
        """A schedule replaces this, to slow partitions down."""
        return 1_000_000

    def reader(self, role):
        return Reader(self, role)

    def survey(self):
        if not self.cluster.is_up:
            raise BrokerUnavailable("Kafka does not answer.")
        if missing := {"catalog", "requests", "decisions", "clicks"} - self.cluster.topics.keys():
            raise TopicMissing(f"The topic {min(missing)} does not exist.")
        return {
            role: Extent(topic.id, list(topic.starts), [len(log) for log in topic.logs])
            for role, topic in self.cluster.topics.items()
            if role != "dead-letters"
        }

    def join(self, member):
        self.cluster.expel(self)
        self.member = member
        self.cluster.members.append(self)

    def poll(self, timeout_s):
        self.on_call()
        self._acknowledge()
        if self.member is None or not self.cluster.is_up:
            return
        if self in self.cluster.members:
            self.cluster.rebalance(self)
        elif self.deaf_polls:
            self.deaf_polls -= 1
        else:
            self.member.lost()
            self.cluster.members.append(self)

    def commit(self, offsets):
        self.on_call()

    def send(self, role, keys, values, partitions, on_last):
        last = {partition: row for row, partition in enumerate(partitions.tolist())}
        for row, partition in enumerate(partitions.tolist()):
            on_done = on_last.get(partition) if last[partition] == row else None
            self.outgoing.append((role, partition, values[row], keys[row], None, on_done))
        self.on_call()

    def send_dead_letter(self, key, value, headers, on_done):
        self.outgoing.append(("dead-letters", 0, value, key, headers, on_done))
        self.on_call()

    def deliver(self, most=None):
        for _ in range(len(self.outgoing) if most is None else min(most, len(self.outgoing))):
            if self.cluster.is_up:
                *message, on_done = self.outgoing.popleft()
                self._acknowledgements.append((on_done, self.cluster.append(*message)))

    def flush(self, timeout_s):
        self.on_call()
        self.deliver()
        self._acknowledge()
        return not self.outgoing

    def close(self):
        self.outgoing.clear()
        self.cluster.expel(self)
        self.member = None

    def _acknowledge(self):
        while self._acknowledgements:
            on_done, offset = self._acknowledgements.popleft()
            if on_done:
                on_done(offset)

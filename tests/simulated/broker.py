"""Kafka in memory. Nothing moves until a test or a schedule says so."""

from collections import deque
from functools import partial
from itertools import count

import numpy as np

from stream_bandit.kafka.broker import BrokerUnavailable, Messages, Refusal, TopicMissing, TopicOffsets

INPUTS = ("catalog", "requests", "clicks", "renders")
TOO_LARGE = Refusal("Broker: Message size too large")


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
        self.committed = {}

    def ends(self):
        return [len(log) for log in self.logs]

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
        self.refusing = {}  # Kafka's reason, for each role whose topic refuses all of the workers' writes
        self.max_message_bytes = {}  # by role
        self.compacted = set()  # the roles whose topics refuse a record with no key

    def append(self, role, partition, value, key=None, headers=None, timestamp=None):
        log = self.topics[role].logs[partition]
        log.append((key, value, timestamp or self.clock.now_ms(), headers))
        return len(log) - 1

    def refusal(self, role, key, value):
        if role in self.refusing:
            return Refusal(self.refusing[role])
        if len(key or b"") + len(value or b"") > self.max_message_bytes.get(role, 1_000_000):
            return TOO_LARGE
        if key is None and role in self.compacted:
            return Refusal("Broker: Broker failed to validate record")
        return None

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


def _encoded(headers):
    pairs = dict(headers or ()).items()
    return [(name, text.encode(errors="surrogateescape") if isinstance(text, str) else text) for name, text in pairs]


def _decoded(headers):
    """The log keeps headers as text, which is easier on tests."""
    return {name: None if data is None else data.decode(errors="surrogateescape") for name, data in headers}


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
        partitions, offsets, keys, values, timestamps, headers = zip(*rows, strict=True) if rows else [()] * 6
        return Messages(
            list(values),
            np.array(partitions, np.int64),
            np.array(offsets, np.int64),
            lambda: np.array(timestamps, np.int64),
            keys.__getitem__,
            reached,
            out_of_range,
            lambda row: _encoded(headers[row]),
            lambda: [_encoded(each) or None for each in headers],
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
        self.is_stuck = False  # Its producer delivers nothing, though Kafka is up, until it is replaced.
        self._acknowledgements = deque()
        self._refused_size = None

    def on_call(self):
        """A schedule replaces this, to crash the process in the middle of a step."""

    def fetch_size(self, role, partition):
        """A schedule replaces this, to slow partitions down."""
        return 1_000_000

    def reader(self, role):
        return Reader(self, role)

    def fetch_offsets(self):
        if not self.cluster.is_up:
            raise BrokerUnavailable("Kafka does not answer.")
        if missing := {"catalog", "requests", "decisions", "clicks"} - self.cluster.topics.keys():
            raise TopicMissing(f"The topic {min(missing)} does not exist.")
        return {
            role: TopicOffsets(topic.id, list(topic.starts), topic.ends(), topic.ends() if role in INPUTS else [])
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
        self.cluster.topics["requests"].committed.update(offsets)

    def committed(self, shards):
        return {shard: at for shard, at in self.cluster.topics["requests"].committed.items() if shard in shards}

    def send(self, role, keys, values, partitions, on_last):
        last = {partition: row for row, partition in enumerate(partitions.tolist())}
        refusals = {}

        def report(row, partition, outcome):
            if isinstance(outcome, Refusal):
                refusals.setdefault(partition, outcome)
            if row == last[partition] and partition in on_last:
                on_last[partition](refusals.get(partition, outcome))

        for row, partition in enumerate(partitions.tolist()):
            self.outgoing.append((role, partition, values[row], keys[row], None, None, partial(report, row, partition)))
        self.on_call()

    def send_one(self, role, key, value, on_done, headers=(), partition=None, timestamp=None):
        self.outgoing.append((role, partition or 0, value, key, _decoded(headers), timestamp, on_done))
        self.on_call()

    def send_replies(self, keys, values, partitions, on_each):
        for key, value, partition in zip(keys, values, partitions.tolist(), strict=True):
            self.outgoing.append(("replies", partition, value, key, None, None, on_each))
        self.on_call()

    def refused_size(self):
        return self._refused_size

    def stalled_topic(self):
        return self.outgoing[0][0] if self.is_stuck and self.outgoing else None

    def discard_writes(self):
        self.outgoing.clear()
        self.is_stuck = False

    def deliver(self, most=None):
        for _ in range(len(self.outgoing) if most is None else min(most, len(self.outgoing))):
            if self.cluster.is_up and not self.is_stuck:
                *message, on_done = self.outgoing.popleft()
                role, _, value, key, *_ = message
                refusal = self.cluster.refusal(role, key, value)
                if refusal is TOO_LARGE and role == "decisions":
                    self._refused_size = min(len(key + value), self._refused_size or len(key + value))
                self._acknowledgements.append((on_done, refusal or self.cluster.append(*message)))

    def flush(self, timeout_s):
        self.on_call()
        self._acknowledge()
        while self.outgoing and self.cluster.is_up and not self.is_stuck:  # An acknowledgement may send more.
            self.deliver()
            self._acknowledge()
        return not self.outgoing

    def close(self):
        self.outgoing.clear()
        self.cluster.expel(self)
        self.member = None

    def _acknowledge(self):
        while self._acknowledgements:
            on_done, outcome = self._acknowledgements.popleft()
            on_done(outcome)

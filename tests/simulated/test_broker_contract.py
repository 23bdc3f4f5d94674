"""The in-memory broker is only worth testing against if it behaves as Kafka does, so both pass these."""

import threading
import time
from contextlib import closing, suppress

import numpy as np
import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient

from stream_bandit.kafka.broker import BrokerUnavailable, Refusal, TopicMissing
from stream_bandit.kafka.client import KafkaBroker
from stream_bandit.kafka.topics import create_topics, largest_batch_bytes
from stream_bandit.settings import Settings
from tests.services.kafka import configure_topic
from tests.simulated.broker import Broker, Clock, Cluster


class InMemory:
    def __init__(self):
        sizes = {"catalog": 1, "requests": 2, "decisions": 2, "clicks": 2, "replies": 2, "dead-letters": 1}
        self.cluster = Cluster(Clock(), sizes)

    def connect(self):
        return Broker(self.cluster)

    def commit_transaction(self, values):
        for value in values:
            self.cluster.append("requests", 0, value)
        self.cluster.append_marker("requests", 0)

    def delete_clicks(self):
        del self.cluster.topics["clicks"]

    def limit_size(self, role, most):
        self.cluster.max_message_bytes[role] = most

    def compact(self, role):
        self.cluster.compacted.add(role)


class Real:
    def __init__(self, brokers, prefix):
        self.settings = Settings(brokers=brokers, prefix=prefix, replies=True)
        create_topics(self.settings, 2)

    def connect(self):
        return KafkaBroker(self.settings, threading.Event())

    def commit_transaction(self, values):
        producer = Producer({"bootstrap.servers": self.settings.brokers, "transactional.id": self.settings.prefix})
        producer.init_transactions()
        producer.begin_transaction()
        for value in values:
            producer.produce(self.settings.topic("requests"), value, partition=0)
        producer.commit_transaction()

    def delete_clicks(self):
        admin = AdminClient({"bootstrap.servers": self.settings.brokers})
        admin.delete_topics([self.settings.topic("clicks")])[self.settings.topic("clicks")].result()

    def limit_size(self, role, most):
        configure_topic(self.settings.brokers, self.settings.topic(role), {"max.message.bytes": most})
        until(lambda: largest_batch_bytes(self.settings) == most)

    def compact(self, role):
        configure_topic(self.settings.brokers, self.settings.topic(role), {"cleanup.policy": "compact"})


@pytest.fixture(params=["in memory", pytest.param("real", marks=pytest.mark.services)])
def cluster(request, prefix):
    return InMemory() if request.param == "in memory" else Real(request.getfixturevalue("brokers"), prefix)


@pytest.fixture
def broker(cluster):
    with closing(cluster.connect()) as connected:
        yield connected


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
    return value


def read_through(reader, partition, end):
    found = []

    def read_more():
        messages = reader.read(2, 0.1)
        found.extend(
            (int(messages.offsets[row]), messages.key(row), value) for row, value in enumerate(messages.values)
        )
        return messages.reached.get(partition) == end

    until(read_more)
    return found


def test_each_partitions_last_message_is_acknowledged_with_its_offset_and_all_can_be_read_again(broker):
    acknowledged = {}
    on_last = {p: lambda offset, p=p: acknowledged.update({p: offset}) for p in (0, 1)}
    broker.send("decisions", [b"a", b"b", b"c", b"d"], [b"1", b"2", b"3", b"4"], np.array([1, 0, 1, 1]), on_last)

    assert broker.flush(60)
    assert acknowledged == {0: 0, 1: 2}
    assert (broker.fetch_offsets()["decisions"].starts, broker.fetch_offsets()["decisions"].ends) == ([0, 0], [1, 3])
    with closing(broker.reader("decisions")) as reader:
        reader.assign({1: 1})
        assert read_through(reader, 1, 3) == [(1, b"c", b"3"), (2, b"d", b"4")]
        reader.assign({1: 0})
        assert [offset for offset, *_ in read_through(reader, 1, 3)] == [0, 1, 2]
        reader.unassign([1])
        reader.assign({0: 0})
        assert read_through(reader, 0, 1) == [(0, b"b", b"2")]


def test_a_single_message_keeps_its_partition_headers_and_time(broker):
    outcomes, headers, time_ms = (
        [],
        [("text", b"1"), ("bytes", b"\xff"), ("none", None)],
        time.time_ns() // 10**6 - 5000,
    )
    broker.send_one("requests", b"k", b"v", outcomes.append, headers, partition=1, timestamp=time_ms)
    assert broker.flush(60)

    with closing(broker.reader("requests")) as reader:
        reader.assign({1: 0})
        messages = until(lambda: reader.read(10, 0.1))

    assert outcomes == [0]
    assert (messages.headers(0), messages.all_headers()) == (headers, [headers])
    assert messages.timestamps().tolist() == [time_ms]


def test_a_refusal_in_the_middle_of_a_batch_is_reported_and_its_size_remembered(cluster, request):
    cluster.limit_size("decisions", 200_000)
    broker, outcomes = request.getfixturevalue("broker"), []  # It sizes its batches by the limit when it connects.
    assert broker.refused_size() is None

    broker.send("decisions", [b"k"] * 3, [b"1", bytes(250_000), b"3"], np.array([0, 0, 0]), {0: outcomes.append})

    assert broker.flush(60)
    assert outcomes == [Refusal("Broker: Message size too large")]
    assert broker.refused_size() == 250_001
    assert broker.fetch_offsets()["decisions"].ends == [2, 0]


def test_a_compacted_topic_refuses_only_what_has_no_key(cluster, broker):
    cluster.compact("dead-letters")
    outcomes = []

    for key in (None, b"k"):
        broker.send_one("dead-letters", key, b"v", outcomes.append)
        assert broker.flush(60)

    assert outcomes == [Refusal("Broker: Broker failed to validate record"), 0]


def test_every_reply_is_reported_on(cluster, broker):
    cluster.limit_size("replies", 1000)
    outcomes = []

    broker.send_replies([b"a", b"b"], [b"1", bytes(2000)], np.array([0, 1]), outcomes.append)

    until(lambda: broker.flush(1) and (broker.poll(0) or len(outcomes) == 2))
    assert set(outcomes) == {0, Refusal("Broker: Message size too large")}


def test_a_reader_gets_past_a_transaction_marker_at_the_end(cluster, broker):
    cluster.commit_transaction([b"1", b"2"])

    with closing(broker.reader("requests")) as reader:
        reader.assign({0: 0})
        assert [value for *_, value in read_through(reader, 0, 3)] == [b"1", b"2"]


def test_an_offset_that_does_not_exist_is_reported_and_never_reset(broker):
    broker.send("requests", [b"a"], [b"1"], np.array([0]), {})
    assert broker.flush(60)

    def is_reported():
        messages = reader.read(10, 0.1)
        assert not messages.values
        return messages.out_of_range

    with closing(broker.reader("requests")) as reader:
        reader.assign({0: 50})
        until(is_reported)


def test_a_deleted_topic_is_named(cluster, broker):
    cluster.delete_clicks()

    def fetch_again():
        # While a topic is being deleted its partitions have no leader, and a worker too just asks again.
        with suppress(BrokerUnavailable):
            broker.fetch_offsets()

    with pytest.raises(TopicMissing, match="clicks"):
        until(fetch_again)


class Member:
    def __init__(self, owners):
        self.owners = owners

    def assigned(self, shards):
        assert not shards & self.owners.keys()
        self.owners.update(dict.fromkeys(shards, self))

    def revoked(self, shards):
        assert all(self.owners.pop(shard) is self for shard in shards)

    def lost(self):
        self.revoked({shard for shard, owner in self.owners.items() if owner is self})


def test_a_shard_is_revoked_before_its_next_owner_gets_it(cluster, broker):
    owners = {}
    broker.join(Member(owners))
    until(lambda: broker.poll(0.05) or len(owners) == 2)

    with closing(cluster.connect()) as second:
        second.join(Member(owners))
        until(lambda: broker.poll(0.05) or second.poll(0.05) or len(set(owners.values())) == 2)


def test_committed_offsets_can_be_read_back(broker):
    owners = {}
    broker.join(Member(owners))
    until(lambda: broker.poll(0.05) or len(owners) == 2)

    broker.commit({1: 7})

    assert until(lambda: broker.committed([0, 1])) == {1: 7}


def test_a_member_that_closes_hands_over_without_waiting_for_its_session_to_end(brokers, prefix):
    real, first, second = Real(brokers, prefix), {}, {}
    real.settings = real.settings.model_copy(update={"kafka": {"session.timeout.ms": "200000"}})
    for owners in (first, second):
        with closing(real.connect()) as broker:
            broker.join(Member(owners))
            until(lambda: broker.poll(0.05) or len(owners) == 2)  # noqa: B023


def test_clicks_behind_an_open_transaction_count_as_unread(brokers, prefix):
    real = Real(brokers, prefix)
    producer = Producer({"bootstrap.servers": brokers, "transactional.id": prefix})
    producer.init_transactions()
    producer.begin_transaction()
    for role in ("clicks", "catalog"):
        producer.produce(real.settings.topic(role), b"1", partition=0)
    producer.flush()

    with closing(real.connect()) as broker:
        offsets = broker.fetch_offsets()
    producer.abort_transaction()

    assert (offsets["clicks"].ends, offsets["catalog"].ends) == ([1, 0], [0])
    assert (offsets["clicks"].high_watermarks, offsets["catalog"].high_watermarks) == ([1, 0], [1])

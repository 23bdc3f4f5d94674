"""Messages that a broker takes but that a consumer chokes on."""

import os
from contextlib import closing

import pytest
from confluent_kafka import Producer

from stream_bandit import limits
from stream_bandit.kafka.standalone import TopicReader
from stream_bandit.kafka.topics import create_topics
from stream_bandit.settings import Settings
from tests.client import REQUEST, now_ms
from tests.services.kafka import configure_topic

MB = 1_000_000
PAST_ANY_LIMIT = 101 * MB  # librdkafka expands a zstd batch to 100 MB at most.


def send_batch(brokers, topic, values, codec="zstd", partition=0):
    """Write these values as one compressed batch."""
    sizes = {"message.max.bytes": 200 * MB, "batch.size": 200 * MB, "linger.ms": 60_000}
    producer = Producer({"bootstrap.servers": brokers, "compression.type": codec, **sizes})
    producer.list_topics(topic, 60)
    errors = []
    for value in values:
        producer.produce(topic, value, partition=partition, on_delivery=lambda error, _: errors.append(error))
    assert producer.flush(120) == 0 and not any(errors), errors


@pytest.fixture
def settings(brokers, prefix):
    settings = Settings(brokers=brokers, prefix=prefix)
    create_topics(settings, 1)
    return settings


def read_clicks(settings):
    """Each offset's value, or what stands in for it."""
    with closing(TopicReader(settings, "clicks", 1)) as reader:
        return {
            offset: batch.unreadable.get(row, batch.values[row])
            for batch in reader.to_end({})
            for row, offset in enumerate(batch.offsets.tolist())
        }


def test_exactly_the_batches_that_cannot_be_decompressed_are_skipped(settings):
    huge = [bytes(PAST_ANY_LIMIT)]
    for values in ([b"a"], [b"lost"] * 5 + huge, huge, [b"b", b"c"], [b"lost"] * 2 + huge):
        send_batch(settings.brokers, settings.topic("clicks"), values)

    found = read_clicks(settings)

    skipped = {offset: found.pop(offset).last_offset for offset in (1, 7, 10)}
    assert skipped == {1: 6, 7: 7, 10: 12}
    assert found == {0: b"a", 8: b"b", 9: b"c"}


@pytest.mark.parametrize("codec", ["zstd", "none"])
def test_a_large_batch_of_good_messages_is_read_whole(settings, codec):
    configure_topic(settings.brokers, settings.topic("clicks"), {"max.message.bytes": 20 * MB})
    values = [os.urandom(10) + bytes(100_000) for _ in range(60)]
    assert sum(map(len, values)) > limits.MAX_ORDINARY_BATCH_BYTES
    for batch in ([b"before"], values, [b"after"]):
        send_batch(settings.brokers, settings.topic("clicks"), batch, codec)

    assert list(read_clicks(settings).values()) == [b"before", *values, b"after"]


def test_workers_and_commands_get_past_huge_messages_and_count_each_once(deploy, brokers, prefix):
    site = deploy()
    workers = [site.worker(), site.worker()]
    site.client.ask(10)
    request = REQUEST.encode(request_id=site.client.expect_request(), time=now_ms())

    for role in ("catalog", "clicks", "requests"):
        send_batch(brokers, prefix + role, [bytes(PAST_ANY_LIMIT)])
    send_batch(brokers, prefix + "requests", [bytes(10 * MB), request])
    send_batch(brokers, prefix + "clicks", [bytes(10 * MB)], "gzip")
    site.client.totals["dead_letters"] += 5
    site.client.add_ads("D")
    for decision in site.client.ask(10):
        site.client.click(decision.request_id, partition=0)
    site.reconcile()
    for worker in workers:
        worker.stop()
    site.worker()
    site.client.ask(10)
    site.audit()

    letters = site.client.dead_letters()
    assert {(letter["topic"].removeprefix(prefix), letter["truncated_from"]) for letter in letters} == {
        *((role, "unknown") for role in ("catalog", "clicks", "requests")),
        *((role, str(10 * MB)) for role in ("clicks", "requests")),
    }
    assert "cannot be decompressed" in site.command("dead-letters", "list")
    assert "Re-sent 0 messages" in site.command("dead-letters", "resend")
    assert "Messages in catalog that could not be read: 1." in site.command("backtest", "--policy", "random")

from collections import Counter

import pyarrow as pa
from confluent_kafka import Producer
from confluent_kafka.admin import AclBinding, AclOperation, AclPermissionType, ResourcePatternType, ResourceType

from stream_bandit.service.partitioners import partitions_for
from tests.alarms import still_raised
from tests.client import REQUEST
from tests.deployment import USER_ID


def test_each_partitioner_places_keys_as_librdkafka_does(deploy):
    site = deploy(shards=0)
    site.create_topics({"keys": 7})  # With a power of two, only a hash's lowest bits would count.
    keys = [("é€id"[size % 4] * size + str(size)).encode() for size in range(80)]

    def placed_by(partitioner):
        producer, sent = Producer({**site.client.config, "partitioner": partitioner}), []
        for key in keys:
            producer.produce(site.prefix + "keys", b"", key, on_delivery=lambda _, message: sent.append(message))
        producer.flush()
        return {message.key(): message.partition() for message in sent}

    for ours, theirs in {"murmur2": "murmur2_random", "crc32": "consistent_random", "fnv1a": "fnv1a_random"}.items():
        assert dict(zip(keys, partitions_for(ours, pa.array(keys), 7).tolist(), strict=True)) == placed_by(theirs)


def test_keyed_and_unkeyed_requests_share_one_cap_and_one_bill(deploy):
    site = deploy(ads=(), shards=3)
    client = site.client
    client.add_ads("A", pricing="cpc", bid_micros=700, frequency_cap=20, frequency_window_s=3600)
    site.worker()
    site.worker()
    site.wait(lambda: len(site.owners()) == 2, "two owners")
    keyed = client.ask(100)
    site.reconcile()
    assert "forwarded_requests" not in site.status()["totals"]

    for number, first in enumerate(keyed):
        client.send("requests", REQUEST.encode(request_id=first.request_id, time=first.time), partition=number % 3)
        client.request(keyed=number % 2 == 0, partition=-1 if number % 2 == 0 else number % 3, user_id=USER_ID)
    site.wait(lambda: site.status()["totals"]["retries"] == 100, "the retries")
    for first in keyed:
        client.click(first.request_id)

    site.audit()
    assert Counter(d.ad_id for d in client.decisions.values() if d.user_id) == {"A": 20, None: 80}
    assert site.status()["ads"][0]["spend_micros"] == 100 * 700


def test_a_worker_that_may_not_write_requests_serves_them_and_raises_an_alarm(deploy, kafka):
    site = deploy(brokers=kafka.brokers)
    topic = (ResourceType.TOPIC, site.prefix + "requests", ResourcePatternType.LITERAL)
    read_only = AclBinding(*topic, "User:bandit", "*", AclOperation.READ, AclPermissionType.ALLOW)
    site.admin.create_acls([read_only])[read_only].result()
    worker = site.worker(brokers=kafka.secure_brokers, kafka=kafka.credentials)

    for _ in range(2):
        site.client.ask(40, keyed=False, partition=0)

    site.reconcile()
    assert still_raised(worker.log) == {"forwards_refused"}
    assert site.status()["totals"]["unkeyed_requests"] > 0
    assert "rebuilding" not in worker.log

"""Requests with no key or the wrong one, with Kafka in memory."""

import random
import zlib
from collections import Counter

import pyarrow as pa
import pytest

import stream_bandit
from stream_bandit.service.partitioners import partitions_for
from tests.alarms import alarms, raised_and_cleared
from tests.rules.helpers import cpc
from tests.simulated.deployment import Deployment
from tests.simulated.process import Crash

SHARDS = 4
CAPPED = cpc("A", 700, frequency_cap=20, frequency_window_s=3600)


def placed_by(hash_name, key, shards=SHARDS):
    return int(partitions_for(hash_name, pa.array([key]), shards)[0])


def avro_key(text):
    return b"\0\0\0\0\7" + bytes([2 * len(text)]) + text.encode()


# Each gives the key and the partition of a request with this id.
PRODUCERS = {
    "java": lambda id_, luck: (id_.encode(), placed_by("murmur2", id_.encode())),
    "librdkafka": lambda id_, luck: (id_.encode(), zlib.crc32(id_.encode()) % SHARDS),
    "sarama": lambda id_, luck: (id_.encode(), placed_by("fnv1a", id_.encode())),
    "avro keys": lambda id_, luck: (avro_key(id_), zlib.crc32(avro_key(id_)) % SHARDS),
    "own partitioner": lambda id_, luck: (id_.encode(), sum(id_.encode()) % SHARDS),
    "wrong key": lambda id_, luck: (key := luck.randbytes(8), zlib.crc32(key) % SHARDS),
    "no key": lambda id_, luck: (None, luck.randrange(SHARDS)),
}


class Site(Deployment):
    def __init__(self, workers=2, seed=0, shards=SHARDS, **settings):
        super().__init__(shards=shards, ads="", **{"partitioner": "auto", **settings})
        self.luck, self.sent = random.Random(seed), 0
        self.put_ad(**CAPPED)
        for _ in range(workers):
            self.start()
        self.run(8)

    def send(self, producer, request_id, headers=None, **fields):
        """`producer` is one of PRODUCERS, or the partition of a request with no key."""
        value = stream_bandit.encode("request", {"request_id": request_id, "time": self.clock.now_ms(), **fields})
        id_ = fields.get("user_id") or request_id
        key, partition = PRODUCERS[producer](id_, self.luck) if producer in PRODUCERS else (None, producer)
        self.cluster.append("requests", partition, value, key, headers)
        self.sent += 1

    def copies(self):
        return sum(map(len, self.cluster.topics["requests"].logs)) - self.sent

    def answers(self):
        return [decisions[0] for decisions in self.decisions().values()]

    def totals(self):
        return Counter(self.store.status()["totals"])

    def restart(self):
        for process in list(self.processes):
            self.kill(process)
            self.start()
        self.run()


def wrong_partition(request_id):
    return (placed_by("murmur2", request_id.encode()) + 1) % SHARDS


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("no key", "wrong key"),
        ("no key", "librdkafka"),
        ("java", "librdkafka"),
        ("librdkafka", "no key"),
        ("avro keys", "no key"),
        ("own partitioner", "java"),
    ],
)
def test_caps_and_bills_are_exact_for_any_two_producers(first, second):
    site = Site()
    for number in range(30):
        for producer in (first, second):  # The second sends a retry of each request.
            site.send(producer, f"anonymous-{number}")
            for user in ("ann", "bob", "cy"):
                site.send(producer, f"{user}-{number}", user_id=user)
            site.run(1, step_ms=500)
        site.click(f"anonymous-{number}")
    site.run()

    shown = Counter(answer["user_id"] for answer in site.answers() if answer["reason"] in ("policy", "floor"))
    assert shown == {None: 30, "ann": 20, "bob": 20, "cy": 20}
    [ad] = site.store.status()["ads"]
    assert (ad["impressions"], ad["clicks"], ad["spend_micros"]) == (90, 30, 30 * 700)
    assert site.totals()["forwarded_requests"] == site.copies()


@pytest.mark.parametrize("at_once", [1, 60])
@pytest.mark.parametrize("producer", ["java", "librdkafka", "sarama", "avro keys"])
def test_well_keyed_requests_are_never_forwarded(producer, at_once):
    site = Site()
    for number in range(60):
        site.send(producer, f"r{number}", user_id=[None, "", f"user-{number}"][number % 3])
        if number % at_once == at_once - 1:
            site.run(1, step_ms=500)
    site.run()

    assert (site.totals()["requests"], site.copies()) == (60, 0)


def test_the_partitioner_is_remembered_through_a_restart_and_a_database_outage():
    site = Site()
    for number in range(20):
        for user in range(8):
            site.send("librdkafka", f"{user}-{number}", user_id=f"user-{user}")
    site.run()
    site.restart()
    site.flaky_store.is_up = False

    for user in range(8):
        site.send("no key", f"{user}-last", user_id=f"user-{user}")
    site.run()

    assert Counter(answer["ad_id"] for answer in site.answers()) == {"A": 160, None: 8}


def test_the_first_requests_are_served_while_the_database_is_down():
    site = Site()
    site.flaky_store.is_up = False
    for number in range(30):
        site.send("no key", f"r{number}", user_id="ann")
    site.run()

    assert Counter(answer["ad_id"] for answer in site.answers()) == {"A": 20, None: 10}


@pytest.mark.parametrize("seed", range(3))
def test_each_request_is_answered_once_though_crashes_repeat_its_copy(seed):
    site = Site(workers=3, seed=seed, window_s=1)
    luck = site.luck
    for _ in range(150):
        site.clock.elapsed += 250
        for _ in range(luck.choice([0, 2, 8])):
            site.send(luck.choice(["no key", "librdkafka"]), f"r{site.sent}", user_id=f"user-{luck.randrange(12)}")
        if luck.random() < 0.2:
            luck.choice(site.processes).crash_after(luck.randrange(20))
        for process in list(site.processes):
            try:
                process.worker.step()
                process.broker.deliver(luck.choice([None, None, 2]))
                process.background.run(luck.choice([None, 0]))
            except Crash:
                process.broker.deliver(luck.randrange(len(process.broker.outgoing) + 1))
                site.kill(process)
                site.start()
    site.restart()
    site.run()

    answers, totals = site.answers(), site.totals()
    assert site.copies() > totals["forwarded_requests"] > 0
    assert Counter(answer["request_id"] for answer in answers) == {f"r{number}": 1 for number in range(site.sent)}
    assert (totals["requests"], totals["retries"]) == (site.sent, 0)
    asked = Counter(answer["user_id"] for answer in answers)
    shown = Counter(answer["user_id"] for answer in answers if answer["ad_id"])
    assert shown == {user: min(20, count) for user, count in asked.items()}


def test_a_copy_keeps_its_bytes_headers_and_reply_partition():
    site = Site(replies=True)
    site.send(wrong_partition("r"), "r", headers={"trace": "t1"}, reply_partition=0)
    site.run()

    logs, home = site.cluster.topics["requests"].logs, placed_by("murmur2", b"r")
    [(_, original, *_)], [(key, copy, _, headers)] = logs[wrong_partition("r")], logs[home]
    assert (key, copy, headers["trace"]) == (b"r", original, "t1")
    assert list(site.decisions()) == [(home, 0)]
    [(_, reply, *_)] = site.cluster.topics["replies"].logs[0]
    assert stream_bandit.decode("reply", reply)["ad_id"] == "A"


def test_a_copy_is_as_old_as_its_original():
    site = Site(deadline_s=10)
    site.send(wrong_partition("r"), "r")
    site.clock.elapsed += 11_000
    site.run()

    assert (site.copies(), [answer["reason"] for answer in site.answers()]) == (1, ["stale"])


def test_a_copy_is_not_forwarded_again_when_partitions_are_added():
    site = Site(workers=1)
    home = placed_by("murmur2", b"moved")
    assert home != placed_by("murmur2", b"moved", SHARDS + 1)
    site.processes[0].broker.fetch_size = lambda role, partition: 100 * ((role, partition) != ("requests", home))
    site.send(wrong_partition("moved"), "moved")
    site.run()
    assert (site.copies(), site.answers()) == (1, [])

    for role in ("decisions", "requests"):
        site.cluster.topics[role].add_partition()
    site.restart()

    assert (site.copies(), list(site.decisions())) == (1, [(home, 0)])


def test_a_request_stays_if_its_partition_has_no_decisions_partition():
    site = Site(workers=1, partitioner="murmur2")
    site.cluster.topics["requests"].add_partition()
    site.run()
    site.send(0, next(f"r{number}" for number in range(99) if placed_by("murmur2", b"r%d" % number, 5) == 4))
    site.run()

    assert (site.copies(), site.totals()["requests"], site.totals()["unkeyed_requests"]) == (0, 1, 1)


@pytest.mark.parametrize("settings", [{"shards": 1}, {"partitioner": "off"}])
def test_nothing_is_forwarded_with_one_partition_or_when_switched_off(settings):
    site = Site(**settings)
    for number in range(20):
        site.send(0, f"r{number}")
    site.run()

    assert (site.totals()["requests"], site.copies()) == (20, 0)


@pytest.mark.parametrize(("header", "answers"), [("0 1 2/4/murmur2 other.", 0), ("nonsense", 1), (None, 1)])
def test_another_deployments_copy_is_skipped_and_a_malformed_header_is_ignored(header, answers):
    site = Site()
    site.send("java", "r", headers={"stream-bandit-forwarded": header})
    site.run()

    assert len(site.answers()) == answers


@pytest.mark.parametrize("could_write_before", [False, True])
def test_without_the_right_to_forward_requests_are_answered_where_they_are(logs, could_write_before):
    site = Site(workers=1)
    if could_write_before:
        site.send(wrong_partition("first"), "first")
        site.run()
    site.cluster.refusing["requests"] = "Broker: Topic authorization failed"
    for number in range(10):
        site.send(wrong_partition(f"r{number}"), f"r{number}", user_id=f"r{number}")
        site.run(1)
    site.run()

    assert (site.totals()["requests"], site.totals()["unkeyed_requests"]) == (site.sent, 10)
    assert "+forwards_refused" in alarms(logs)
    assert "authorization failed" in str(logs)
    assert any(line["event"] == "rebuilding" for line in logs) == could_write_before

    del site.cluster.refusing["requests"]
    site.run(60, step_ms=1000)
    site.send(wrong_partition("secret-user"), "last", user_id="secret-user")
    site.run()

    assert (site.totals()["requests"], site.totals()["unkeyed_requests"]) == (site.sent, 10)
    assert raised_and_cleared(logs, "forwards_refused")
    assert "secret-user" not in str(logs)


@pytest.mark.parametrize("loses_shards", [False, True])
def test_a_stuck_producer_is_replaced_and_each_request_is_answered_once(logs, loses_shards):
    site = Site()
    for second in range(20):
        for number in range(10):
            site.send("no key", f"r{second}-{number}")
        site.run(1)
        if second == 2:
            site.processes[0].broker.is_stuck = True
        if second == 4 and loses_shards:
            site.cluster.expel(site.processes[0].broker)
    site.run(10)

    assert len(site.answers()) == site.totals()["requests"] == 200
    assert {"+kafka_unavailable", "-kafka_unavailable"} <= set(alarms(logs))

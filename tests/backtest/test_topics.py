import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import AdminClient
from pyarrow import parquet

from stream_bandit import decode, encode
from stream_bandit.kafka.standalone import Publisher, TopicReader
from stream_bandit.kafka.topics import create_topics
from stream_bandit.service.run import serve
from stream_bandit.settings import Settings
from stream_bandit.store import Store
from tests.backtest.commands import backtest
from tests.backtest.traffic import START


class Topics:
    def __init__(self, brokers, prefix, **more):
        self.settings = Settings(brokers=brokers, prefix=prefix, window_s=60, **more)
        self.flags = ["--brokers", brokers, "--prefix", prefix, "--window-s", 60]
        create_topics(self.settings, partitions=2)
        self.publisher = Publisher(self.settings)

    def ads(self, *ad_ids):
        for ad_id in ad_ids:
            self.publisher.send("catalog", encode("ad", {"ad_id": ad_id}), ad_id)

    def decide(self, number, partition=0, **fields):
        self.publisher.send("decisions", decision(number, **fields), partition=partition)

    def click(self, number, at, partition=0, **fields):
        click = {"request_id": f"r{number}", "time": at, **fields}
        self.publisher.send("clicks", encode("click", click), partition=partition)

    def backtest(self, *flags, **more):
        self.publisher.flush()
        return backtest(*self.flags, *flags, **more)


def decision(number, **fields):
    record = {"request_id": f"r{number}", "time": START + 1000 * number, "request_offset": number}
    record |= {"ad_id": "a", "propensity": 0.5, "reason": "policy", "policy": "random", "model_version": 1}
    return encode("decision", record | {"decided_at": START, "epoch": 1, "catalog_offset": 2} | fields)


@pytest.fixture
def topics(brokers, prefix):
    topics = Topics(brokers, prefix)
    topics.ads("a", "b")
    return topics


def test_served_traffic_replays_to_the_live_impressions_and_clicks(brokers, database, prefix, tmp_path):
    topics = Topics(brokers, prefix, database=database, policy="thompson", checkpoint_s=0.2, deadline_s=0)
    topics.ads("a", "b", "c")
    for number in [*range(600), *range(590, 600)]:  # The last ten are retried.
        request = {"request_id": f"r{number}", "time": START + 20 * number, "candidates": None if number % 50 else []}
        topics.publisher.send("requests", encode("request", request), f"r{number}")
    topics.publisher.flush()
    stop = threading.Event()
    with closing(Store(database, prefix)) as store, ThreadPoolExecutor() as pool:
        store.migrate()
        worker = pool.submit(serve, topics.settings, stop)

        def wait_for(*names, total):
            deadline = time.monotonic() + 200
            while sum(store.status()["totals"][name] for name in names) < total:
                assert time.monotonic() < deadline and not worker.done(), worker.done() and worker.exception()
                time.sleep(0.1)

        try:
            wait_for("requests", total=600)
            with TopicReader(topics.settings, "decisions", 2) as reader:
                decisions = [decode("decision", value) for batch in reader.to_end({}) for value in batch.values]
            sent = 0
            for own in (own for own in decisions if own["ad_id"]):
                number = int(own["request_id"][1:])
                kinds = [(3, 900, None), (6, 2000, own["ad_id"]), (7, 60_001, None), (11, 50, "another")]
                for _, delay, ad_id in (kind for kind in kinds if number % kind[0] == 0):
                    topics.click(number, own["time"] + delay, number % 2, ad_id=ad_id)
                    sent += 1
            topics.publisher.flush()
            wait_for("clicks", "duplicate_clicks", "late_clicks", "mismatched_clicks", total=sent)
        finally:
            stop.set()
        worker.result()
        live = store.status()

    topics.flags = topics.flags[:-2]  # The window is in the decisions.
    result = topics.backtest("--export", tmp_path / "log")

    assert (
        result["totals"]
        == {"impressions": 588, "clicks": live["totals"]["clicks"]}
        == {"impressions": 588, "clicks": 196}
    )
    replayed = parquet.read_table(tmp_path / "log").group_by("ad_id").aggregate([("click", "count"), ("click", "sum")])
    assert {ad["ad_id"]: (ad["click_count"], ad["click_sum"]) for ad in replayed.to_pylist()} == {
        ad["ad_id"]: (ad["impressions"], ad["clicks"]) for ad in live["ads"] if ad["impressions"]
    }


def test_offsets_that_hold_no_event_are_passed_over(topics, brokers):
    producer = Producer({"bootstrap.servers": brokers, "transactional.id": topics.settings.prefix})
    producer.init_transactions(120)
    for numbers, finish in [((0, 1), "commit"), ((2, 3), "commit"), ((4,), "abort")]:
        producer.begin_transaction()
        for number in numbers:
            producer.produce(topics.settings.topic("decisions"), decision(number), partition=0)
        producer.flush()
        getattr(producer, f"{finish}_transaction")()

    result = topics.backtest()

    assert (result["rows"], result["notes"]) == (4, [])


def test_only_first_answers_that_showed_an_ad_count_and_nothing_is_written(topics, brokers):
    topics.decide(0)
    topics.decide(0, ad_id="b")  # from a worker that woke up late
    topics.decide(1, ad_id=None, propensity=0, reason="stale")
    topics.decide(1)
    topics.decide(2, request_id="r0", reason="retry")
    topics.publisher.send("decisions", b"bad")
    topics.click(0, START - 5, ad_id="a")  # by a clock that is behind
    topics.click(99, START)

    result = topics.backtest()

    assert result["totals"] == {"impressions": 1, "clicks": 1}
    assert result["notes"] == ["Messages in decisions that could not be read: 1."]
    admin = AdminClient({"bootstrap.servers": brokers})
    assert topics.settings.group not in [group.group_id for group in admin.list_consumer_groups().result().valid]
    with TopicReader(topics.settings, "dead-letters", 1) as reader:
        assert reader.spans() == [(0, 0)]


def test_policy_chooses_among_the_ads_of_the_time(topics, tmp_path):
    topics.publisher.send("catalog", None, "b")
    topics.ads("c", "d")
    topics.decide(0)
    topics.decide(1, catalog_offset=3, propensity=1)
    topics.decide(2, partition=1)  # from a worker that had not read the removal yet
    topics.decide(3, catalog_offset=5, exclude=["c"])
    topics.decide(4, catalog_offset=5, propensity=1 / 3)

    [found] = topics.backtest("--export", tmp_path / "log")["policies"]

    assert (found["ess"], found["largest_weight"]) == pytest.approx((5, 1))
    rows = sorted(parquet.read_table(tmp_path / "log").to_pylist(), key=lambda row: row["time"])
    assert ["".join(row["candidates"]) for row in rows] == ["ab", "a", "ab", "ad", "acd"]


def test_revenue_is_counted_at_each_decisions_own_bid(topics, tmp_path):
    for ad in ({"ad_id": "a", "pricing": "cpc", "max_impressions": 9}, {"ad_id": "b", "pricing": "cpm"}):
        topics.publisher.send("catalog", encode("ad", {**ad, "bid_micros": 7000}), ad["ad_id"])
    for number, (ad_id, pricing, bid) in enumerate([("a", "cpc", 300), ("a", "cpc", 500), ("b", "cpm", 8000)] * 2):
        topics.decide(number, ad_id=ad_id, pricing=pricing, bid_micros=bid, catalog_offset=4)
    for number in (0, 1, 2):
        topics.click(number, START + 5000)

    result = topics.backtest("--export", tmp_path / "log", policies=["fixed:ad=a"])

    assert result["baseline"]["revenue"]["value"] == pytest.approx((300 + 500 + 8 + 8) / 6)
    assert result["policies"][0]["revenue"]["snips"]["value"] == pytest.approx((300 + 500) / 4)
    assert "as they really filled" in result["notes"][0]
    [exported] = backtest(tmp_path / "log", policies=["fixed:ad=a"])["policies"]
    assert exported["revenue"]["snips"] == result["policies"][0]["revenue"]["snips"]


def test_renders_that_are_not_read_keep_the_verdict_back(brokers, prefix):
    topics = Topics(brokers, prefix, renders=True)
    topics.ads("a", "b")
    for number in range(200):
        topics.decide(number, ad_id="ab"[number % 2])
    topics.publisher.send("renders", encode("render", {"request_id": "r0", "time": START + 1}))

    assert "Pass --renders" in topics.backtest()["policies"][0]["warnings"][0]
    assert topics.backtest("--no-renders")["flaws"] == []
    assert topics.backtest("--renders")["rows"] == 1


def test_window_and_renders_are_learned_from_the_decisions(brokers, prefix):
    topics = Topics(brokers, prefix, renders=True)
    topics.flags = topics.flags[:-2]
    topics.ads("a", "b")
    for number in range(4):
        topics.decide(number, window_ms=5000, renders=True, context={"geo": "de" if number else "us"})
    for number in range(3):
        topics.publisher.send("renders", encode("render", {"request_id": f"r{number}", "time": START + 1000 * number}))
    topics.click(0, START + 4000)
    topics.click(1, START + 9000)

    learned, told = topics.backtest("--by", "geo"), topics.backtest("--window-s", 60)
    topics.decide(9, window_ms=2000, renders=False)
    changed = topics.backtest()

    assert (learned["totals"], learned["notes"]) == ({"impressions": 3, "clicks": 1}, [])
    assert [learned["read"][name] for name in ("window_s", "clicks", "features")] == [5, 1, ["geo"]]
    assert [(own["segment"], own["rows"]) for own in learned["segments"]] == [({"geo": "de"}, 2), ({"geo": "us"}, 1)]
    assert told["totals"]["clicks"] == 2 and "window_s was 5.0, and 60.0 is used" in told["notes"][0]
    assert changed["read"]["window_s"] == 2 and "renders changed during the log" in changed["flaws"][0]


def test_open_windows_are_not_misses_and_a_period_keeps_its_later_clicks(topics):
    for number in range(4):
        topics.decide(number)
    topics.decide(4, time=time.time_ns() // 10**6 + 3_600_000)
    topics.click(2, START + 30_000)

    everything = topics.backtest()
    period = topics.backtest("--from", START + 1000, "--to", START + 3000)

    assert (everything["rows"], everything["totals"]["impressions"]) == (4, 5)
    assert everything["notes"] == ["Impressions left out, as their click window is still open: 1."]
    assert (period["rows"], period["baseline"]["rate"]["value"]) == (2, 0.5)


def test_impressions_whose_clicks_have_expired_are_not_misses(topics, brokers):
    for number in range(10):
        topics.decide(number)
        topics.click(number, START + 1000 * number)
    topics.publisher.flush()
    admin = AdminClient({"bootstrap.servers": brokers})
    for deletion in admin.delete_records([TopicPartition(topics.settings.topic("clicks"), 0, 4)]).values():
        deletion.result()

    result = topics.backtest()

    assert (result["rows"], result["baseline"]["rate"]["value"]) == (6, 1)
    assert result["notes"] == ["Impressions left out, as retention may have removed their clicks: 4."]


def test_empty_topics_give_no_estimate(topics, tmp_path):
    result = topics.backtest("--report", tmp_path / "out.html", "--export", tmp_path / "log")
    assert (result["rows"], result["policies"][0]["ips"]) == (0, None)


def test_result_does_not_depend_on_how_the_records_arrive(brokers, prefix):
    rng = np.random.default_rng(0)
    count = 20_000  # more than one block
    ads, clicked = rng.choice(["a", "b"], count), np.flatnonzero(rng.random(count) < 0.1).tolist()
    results = []
    for name, step in (("forward.", 1), ("backward.", -1)):
        topics = Topics(brokers, prefix + name)
        topics.ads("a", "b")
        for number in range(count)[::step]:
            topics.decide(number, number % 2, ad_id=str(ads[number]))
        for number in clicked[::step]:
            topics.click(number, START + 1000 * number + 45_000, int(rng.integers(2)))
        results.append(topics.backtest(policies=["thompson"]))

    assert results[0] == results[1]
    assert results[0]["baseline"]["rate"]["value"] == len(clicked) / count

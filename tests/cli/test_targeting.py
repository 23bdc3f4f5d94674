"""Exclusions, tags, schedules and shared caps from a CSV file to a backtest, on real Kafka and Postgres."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from pyarrow import parquet

from benchmarks.rules.referee import Referee
from stream_bandit import encode
from stream_bandit.kafka.standalone import Publisher
from stream_bandit.service.run import serve
from stream_bandit.settings import Settings
from stream_bandit.store import Store
from tests.backtest.commands import run
from tests.rules.helpers import MINUTE

ADS = """\
ad_id,name,advertiser_id,targeting.topic,targeting_not.topic,schedule,frequency_cap,frequency_window_s,frequency_scope
clubs,Golf clubs,acme,golf|travel,crime,,3,3600,advertiser
tyres,,acme,cars,,,,,
night,, ,,,"sat,mon 23:00-02:30|03:00-03:30",,,
house,,,,,,,,
"""
START = 1_761_433_200_000  # 01:00 in Berlin on Sunday 26 October 2025, when 02:00 to 03:00 comes twice.


def test_backtest_rebuilds_the_ads_that_each_request_could_have_had(brokers, database, prefix, tmp_path):
    flags, luck = ["--brokers", brokers, "--database", database, "--prefix", prefix], random.Random(0)
    (tmp_path / "ads.csv").write_text(ADS)
    run("init", "--partitions", "1", *flags)
    run("ads", "load", tmp_path / "ads.csv", *flags)
    options = {"policy": "random", "deadline_s": 0, "timezone": "Europe/Berlin"}
    settings = Settings(brokers=brokers, database=database, prefix=prefix, **options)
    publisher, stop, requests = Publisher(settings), threading.Event(), []
    for number in range(240):
        requests.append({"request_id": f"r{number}", "time": START + number * MINUTE, "user_id": luck.choice("uv ")})
        requests[-1]["tags"] = {"topic": luck.sample(["golf", "cars", "crime", "travel"], 2)}
        publisher.send("requests", encode("request", requests[-1]))
    publisher.flush()

    with closing(Store(database, prefix)) as store, ThreadPoolExecutor() as pool:
        worker, deadline = pool.submit(serve, settings, stop), time.monotonic() + 200
        try:
            while store.totals()["requests"] < len(requests):
                assert time.monotonic() < deadline and not worker.done(), worker.done() and worker.exception()
                time.sleep(0.1)
        finally:
            stop.set()
    report = json.loads(run("backtest", "--policy", "random", "--json", "--export", tmp_path / "log.parquet", *flags))

    assert (report["rows"], report["policies"][0]["ess"]) == (240, pytest.approx(240))
    referee = Referee(json.loads(run("ads", "list", "--json", *flags)), "Europe/Berlin")
    for request, row in zip(requests, parquet.read_table(tmp_path / "log.parquet").to_pylist(), strict=True):
        assert (sorted(row["candidates"]), dict(row["tags"])) == (referee.eligible(request), request["tags"])
        assert row["propensity"] == pytest.approx(1 / len(row["candidates"]))
        referee.serve(row["ad_id"], request)
    assert "Golf clubs" in run("status", *flags)

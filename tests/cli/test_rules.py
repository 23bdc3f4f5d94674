"""From a CSV file to spend, explanations and a backtest, on real Kafka and Postgres."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from pyarrow import parquet

from stream_bandit import encode
from stream_bandit.kafka.standalone import Publisher
from stream_bandit.service.run import serve
from stream_bandit.settings import Settings
from stream_bandit.store import Store
from tests.backtest.commands import run
from tests.rules.helpers import MIDNIGHT

ADS = """\
ad_id,campaign_id,placements,targeting.geo,ends_at,pricing,bid_micros,max_impressions,frequency_cap,frequency_window_s
limited,summer,,,,cpm,2000000,7,,
capped,,default|side,de|fr,,cpm,1000000,,1,86400
over,,,,2025-07-01T02:00:00+02:00,cpc,500,,,
house,,,,,,,,,
"""


def test_rules_hold_from_the_file_to_the_backtest(brokers, database, prefix, tmp_path):
    flags = ["--brokers", brokers, "--database", database, "--prefix", prefix, "--renders", "--window-s", "60"]
    (tmp_path / "ads.csv").write_text(ADS)
    run("init", "--partitions", "2", *flags)
    run("ads", "load", tmp_path / "ads.csv", *flags)
    settings = Settings(brokers=brokers, database=database, prefix=prefix, renders=True, policy="random", deadline_s=0)
    publisher, stop = Publisher(settings), threading.Event()
    for number in range(60):
        request = {"request_id": f"r{number}", "time": MIDNIGHT + number, "user_id": f"u{number % 4}"}
        publisher.send("requests", encode("request", {**request, "context": {"geo": "de"}}), request["user_id"])
        if number < 59:
            event = encode("render" if number else "click", {"request_id": f"r{number}", "time": MIDNIGHT + 500})
            publisher.send("renders" if number else "clicks", event)
    publisher.flush()

    with closing(Store(database, prefix)) as store, ThreadPoolExecutor() as pool:
        worker, deadline = pool.submit(serve, settings, stop), time.monotonic() + 200
        try:
            while sum(ad["impressions"] for ad in store.status()["ads"]) < 59:
                assert time.monotonic() < deadline and not worker.done(), worker.done() and worker.exception()
                time.sleep(0.1)
        finally:
            stop.set()
    status = json.loads(run("status", "--json", *flags))
    sample = ["why", "--user-id", "u1", "--context", "geo=fr", "--at", "2025-07-01T01:00:00Z", *flags]
    reasons = {ad["ad_id"]: ad["excluded_by"] for ad in json.loads(run(*sample, "--json"))}
    report = json.loads(run("backtest", "--policy", "random", "--json", "--export", tmp_path / "log.parquet", *flags))

    assert {ad["ad_id"]: (ad["impressions"], ad["spend_micros"]) for ad in status["ads"]} == {
        "limited": (7, 14_000),
        "capped": (4, 4000),
        "over": (0, 0),
        "house": (48, 0),
    }
    assert "spend" in run("status", *flags) and "frequency_cap" in run(*sample)
    assert reasons == {"limited": "max_impressions", "capped": "frequency_cap", "over": "ends_at", "house": None}
    assert (report["rows"], report["policies"][0]["ess"]) == (59, pytest.approx(59))
    for row in parquet.read_table(tmp_path / "log.parquet").to_pylist():
        assert row["ad_id"] in row["candidates"]
        assert row["propensity"] == pytest.approx(1 / len(row["candidates"]))


@pytest.mark.parametrize(
    ("columns", "cells", "cause"),
    [
        ("starts_at,ends_at", "2025-07-02T00:00Z,2025-07-01T00:00Z", "ends_at must be after"),
        ("pricing,bid_micros", "cpc,-5", "bid_micros"),
        ("pricing,daily_budget_micros", "cpc,5", "needs a bid"),
        ("pricing,budget", "cpc,5", "'budget' is not a field"),
        ("pricing,ends_at", "cpc,01/07/2025", "ambiguous"),
    ],
)
def test_bad_rule_is_refused_with_its_row(deployed, file_of, columns, cells, cause):
    error = deployed("ads", "load", file_of(f"ad_id,{columns}\ngood,,\nbad,{cells}\n")).error

    assert "row 3" in error and cause in error
    assert deployed("ads", "list", "--json").json == []


def test_campaign_whose_ads_disagree_is_told_which_limit_applies(deployed, file_of):
    loaded = deployed("ads", "load", file_of("ad_id,campaign_id,max_impressions\na,c,500\nb,c,70\n"))

    assert loaded.code == 0 and "lowest applies: 70" in loaded.out

"""The summary line, the metrics, the probes and the lift."""

import re
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from stream_bandit import StreamBanditError
from stream_bandit.engine import lift
from stream_bandit.service.monitoring.alarms import ADVICE
from stream_bandit.service.monitoring.endpoints import Endpoints, prometheus_metrics
from stream_bandit.service.monitoring.snapshot import MetricsSnapshot
from tests.operations.site import Site, events

ROOT = Path(__file__).parents[2]

METRIC_NAMES = {
    name
    for metric in prometheus_metrics(MetricsSnapshot(0), (), dict.fromkeys(ADVICE, 0))
    for name in [sample.name for sample in metric.samples] or [metric.name]
}


def get(endpoints, path):
    with closing(HTTPConnection(*endpoints.server_address, timeout=60)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_summaries_add_up_to_what_happened(logs):
    site = Site()
    site.play(95)
    busy = events(logs, "summary")[-1]
    site.play(40, per_s=0)

    summaries, totals = events(logs, "summary"), site.store.status()["totals"]
    assert sum(sum(summary["decisions"].values()) for summary in summaries) == totals["requests"]
    assert sum(summary["clicks"]["credited"] for summary in summaries) == totals["clicks"]
    assert busy["requests_per_s"] == pytest.approx(10, abs=3)
    assert busy["latency_ms"]["p50"] == 1000  # the length of the site's step
    assert busy["click_delay_s"]["p50"] == pytest.approx(1 + 3 * np.log(2), abs=0.7)
    assert busy["leading_ads"][0]["ad_id"] == "b"
    assert len(logs) < 20
    page = (ROOT / "docs/operations.md").read_text()
    assert [name for name in busy.keys() - {"event", "log_level"} if f"`{name}`" not in page] == []


def test_metrics_count_what_happened():
    site = Site()
    site.play(20)
    site.request(candidates=[])
    site.run()
    with closing(Endpoints("127.0.0.1", 0, site.processes[0].worker.monitor)) as endpoints:
        families = list(text_string_to_metric_families(get(endpoints, "/metrics")[1]))

    values = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert values["stream_bandit_decisions_total", "no_eligible_ad"] == 1
    assert values["stream_bandit_clicks_total", "credited"] == len(site.clicks)
    assert values["stream_bandit_decision_latency_seconds_bucket", "+Inf"] == len(site.requests)
    assert {name for name, *_ in values if name.startswith("stream_bandit")} == METRIC_NAMES


def test_probes_follow_the_loop():
    site = Site(workers=0)
    with closing(Endpoints("127.0.0.1", 0, site.start().worker.monitor)) as endpoints:

        def probes():
            return get(endpoints, "/healthz")[0], get(endpoints, "/readyz")[0]

        assert probes() == (200, 503)
        site.run()
        assert probes() == (200, 200)

        site.cluster.is_up = False
        site.run()
        assert probes() == (200, 503)
        site.cluster.is_up, site.flaky_store.is_up = True, False
        site.run()
        assert probes() == (200, 200)

        site.clock.elapsed += 20_000
        assert probes() == (200, 503)
        site.clock.elapsed += 300_000
        assert probes() == (503, 503)

        with pytest.raises(StreamBanditError, match="--metrics-port"):
            Endpoints(*endpoints.server_address, site.processes[0].worker.monitor)


def test_status_finds_the_true_lift_through_a_restart():
    site = Site(policy="fixed:ad=b", floor=0.3)
    site.play(31, per_s=50)
    site.kill(site.processes[0])
    site.start()
    site.play(30, per_s=50)

    found = site.store.status()["lift"]
    assert found["floor_impressions"] == pytest.approx(
        sum(d["reason"] == "floor" for [d] in site.decisions().values()), abs=50
    )
    assert 0.2 < found["low"] < (0.7 * 0.3 + 0.3 * 0.15) / 0.15 - 1 < found["high"]


def test_lift_interval_covers_the_truth_19_times_in_20():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        floor = rng.binomial(100_000, 0.01)
        floor_clicks = rng.binomial(floor, 0.02)
        clicks = floor_clicks + rng.binomial(100_000 - floor, 0.05)
        found = lift({"floor_impressions": floor, "floor_clicks": floor_clicks, "clicks": clicks}, 100_000)
        covered += found["low"] <= (0.99 * 0.05 + 0.01 * 0.02) / 0.02 - 1 <= found["high"]
    assert 930 <= covered <= 975


def test_every_event_alarm_and_metric_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "stream_bandit").rglob("*.py"))
    logged = re.findall(r'log\.(?:info|warning|error)\(\s*"(\w+)"', source)
    metric_names = {re.sub("^stream_bandit_|_(bucket|sum|count)$", "", name) for name in METRIC_NAMES}
    page = (ROOT / "docs/operations.md").read_text()
    assert "summary" in logged
    assert [name for name in (*logged, *ADVICE, *metric_names) if f"`{name}`" not in page] == []

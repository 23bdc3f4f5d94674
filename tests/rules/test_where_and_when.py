import time

import numpy as np
import pytest

from stream_bandit import Engine, InvalidInput
from tests.engine.helpers import ids
from tests.rules.helpers import DAY, MIDNIGHT, cpc, cpm, engine_of, figures, served


@pytest.fixture(params=["UTC", "America/Los_Angeles", "Asia/Tokyo"])
def host_zone(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", request.param)
        time.tzset()
        yield request.param
    time.tzset()


@pytest.mark.parametrize("replayed_later", [False, True])
def test_flight_ends_at_one_instant_everywhere(host_zone, replayed_later):
    engine = engine_of({"ad_id": "A", "ends_at": "2025-07-01T00:00:00Z"}, timezone=host_zone)
    if replayed_later:
        engine.decide(ids(10, "later"), MIDNIGHT + 30 * DAY)

    out = engine.decide(["before", "at", "after"], [1751327999000, MIDNIGHT, 1751328001000])

    assert out.ad_id.tolist() == ["A", None, None]


def test_paused_ad_stops_at_once_and_resumes_with_what_it_learned():
    ad = cpc("A", 100, placements=["default"])
    engine = engine_of(ad)
    engine.decide(ids(10), MIDNIGHT)
    engine.observe_clicks(ids(3), MIDNIGHT + 1000)

    engine.upsert_ads([{**ad, "active": False}])
    assert served(engine.decide(ids(5, "paused"), MIDNIGHT + 2000)) == {None: 5}
    engine.upsert_ads([ad])

    assert served(engine.decide(ids(5, "resumed"), MIDNIGHT + 3000)) == {"A": 5}
    assert (figures(engine, "impressions"), figures(engine, "clicks")) == ({"A": 15}, {"A": 3})


@pytest.mark.parametrize("policy", ["thompson", "ucb1:c=0.05", Engine.__init__.__defaults__[0]])
def test_busy_placement_does_not_flatter_its_ads_elsewhere(policy):
    engine, luck = engine_of({"ad_id": "weak"}, {"ad_id": "strong"}, policy=policy), np.random.default_rng(1)
    rates = {("top", "weak"): 0.2, ("side", "weak"): 0.02, ("side", "strong"): 0.04}
    side = []
    for step in range(120):
        for placement, size, candidates in (("top", 400, ["weak"]), ("side", 200, None)):
            names, now = ids(size, f"{placement}{step}-"), MIDNIGHT + 10_000 * step
            out = engine.decide(names, now, placement=placement, candidates=candidates)
            engine.observe_clicks(names[luck.random(size) < [rates[placement, ad] for ad in out.ad_id]], now + 1000)
        side += out.ad_id.tolist()

    assert side[-4000:].count("strong") > 3200


def test_explanation_names_the_rule_or_gives_the_odds():
    engine = engine_of(
        cpm("open", 2000, name="Open all hours", advertiser_id="acme"),
        cpm("off", 1, active=False),
        cpm("side", 1, placements=["side"]),
        cpm("french", 1, targeting={"geo": ["fr"]}),
        cpm("early", 1, starts_at=MIDNIGHT + DAY),
        cpm("over", 1, ends_at=MIDNIGHT),
        cpm("unwanted", 1),
        cpm("full", 1, max_impressions=1),
        cpm("spent", 1000, total_budget_micros=1),
        cpm("ahead", 1000, daily_budget_micros=100),
        cpm("seen", 1, frequency_cap=1, frequency_window_s=60),
        {"ad_id": "house"},
    )
    used = ["full", "spent", "ahead", "seen"]
    engine.decide(used, MIDNIGHT, user_id="u", candidates=[[ad_id] for ad_id in used])
    before = engine.snapshot()

    rows = engine.explain(MIDNIGHT, user_id="u", context={"geo": "de"}, exclude=["unwanted"])

    labels = {"ad_id": "open", "name": "Open all hours", "advertiser_id": "acme", "frequency_scope": None}
    assert 0 < rows[0].pop("rate") < 0.1
    assert rows[0] == {**labels, "excluded_by": None, "value_micros": 2, "probability": 1}
    assert {row["ad_id"]: row["excluded_by"] for row in rows[1:]} == {
        "off": "paused",
        "side": "placements",
        "french": "targeting.geo",
        "early": "starts_at",
        "over": "ends_at",
        "unwanted": "exclude",
        "full": "max_impressions",
        "spent": "total_budget_micros",
        "ahead": "pacing",
        "seen": "frequency_cap",
        "house": "paid_ads_first",
    }
    assert engine.snapshot() == before


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({"starts_at": MIDNIGHT, "ends_at": MIDNIGHT - 1}, "ends_at must be after starts_at"),
        ({"pricing": "cpc", "bid_micros": -1}, "bid_micros.*greater than or equal to 0"),
        ({"pricing": "cpc", "bid_micros": "1.5"}, "bid_micros.*whole number"),
        ({"pricing": "cpa", "bid_micros": 1}, "pricing.*cpc"),
        ({"bid_micros": 5}, "needs pricing"),
        ({"daily_budget_micros": 5}, "needs a bid"),
        ({"frequency_cap": 3}, "together"),
        ({"max_impressions": True}, "whole number"),
        ({"targeting": {"geo": []}}, "no value"),
        ({"placements": "top,side"}, "ambiguous"),
        ({"budget": 5}, "budget: unknown name"),
        *(({"ends_at": text}, "ambiguous") for text in ("01/07/2025", "2025-07-01", "2025-07-01 12:00", "20250701")),
        ({"ends_at": MIDNIGHT // 1000}, "ambiguous"),
    ],
)
def test_bad_rule_refuses_every_ad_of_the_call(rules, cause):
    engine = engine_of()

    with pytest.raises(InvalidInput, match=f"Ad 1: .*{cause}"):
        engine.upsert_ads([{"ad_id": "good"}, {"ad_id": "bad", **rules}])

    assert engine.arms() == []


def test_unknown_time_zone_is_refused():
    with pytest.raises(InvalidInput, match=r"timezone.*IANA"):
        Engine(timezone="Mars/Olympus")

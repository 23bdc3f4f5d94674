import numpy as np
import pytest

from stream_bandit import Engine
from tests.engine.helpers import EVERY_POLICY, ids
from tests.rules.helpers import HOUR, MIDNIGHT, MINUTE, cpc, cpm, engine_of, figures, served


@pytest.mark.parametrize("policy", [name for name in EVERY_POLICY if name not in ("random", "fixed:ad=A")])
@pytest.mark.parametrize(("cpm_bid", "best"), [(20_000, "dear"), (600_000, "flat")])
def test_policy_seeks_revenue_not_clicks(policy, cpm_bid, best):
    engine = engine_of(cpc("popular", 100), cpc("dear", 1000), cpm("flat", cpm_bid), {"ad_id": "house"}, policy=policy)
    rates, luck = {"popular": 0.5, "dear": 0.2, "flat": 0.05}, np.random.default_rng(0)
    for step in range(40):
        names, now = ids(200, f"s{step}-"), MIDNIGHT + 10_000 * step
        out = engine.decide(names, now)
        engine.observe_clicks(names[luck.random(200) < [rates[ad] for ad in out.ad_id]], now + 1000)

    assert served(out)[best] > 100


def test_click_is_billed_once_at_the_price_of_its_decision():
    engine = engine_of(cpc("A", 300, campaign_id="summer"))
    first = engine.decide(["r1", "r2"], MIDNIGHT)
    engine.upsert_ads([cpm("A", 2500)])
    engine = Engine.restore(engine.snapshot())

    retry_and_new = engine.decide(["r1", "r3", "r4"], MIDNIGHT + 1000)
    engine.observe_clicks(["r1", "r1", "r3"], MIDNIGHT + 2000)

    assert (first.campaign_id[0], first.pricing[0], first.bid_micros[0]) == ("summer", "cpc", 300)
    assert retry_and_new.bid_micros.tolist() == [300, 2500, 2500]
    assert retry_and_new.campaign_id.tolist() == ["summer", None, None]
    assert figures(engine, "spend_micros") == {"A": 305}


def test_campaign_shares_its_lowest_limit_even_if_that_ad_is_paused():
    engine = engine_of(
        cpm("A", 1000, campaign_id="c", total_budget_micros=500),
        cpm("B", 1000, campaign_id="c"),
        cpm("C", 1000, campaign_id="c", total_budget_micros=70, active=False),
        {"ad_id": "c"},
    )

    counts = served(engine.decide(ids(200), MIDNIGHT))

    assert (counts["A"] + counts["B"], counts["c"]) == (70, 130)


def test_limit_added_later_counts_earlier_impressions():
    engine = engine_of({"ad_id": "A"})
    engine.decide(ids(30), MIDNIGHT)
    engine.upsert_ads([{"ad_id": "A", "max_impressions": 40}])

    assert served(engine.decide(ids(30, "later"), MIDNIGHT + 1)) == {"A": 10, None: 20}


def test_daily_budget_starts_again_at_local_midnight_within_one_batch():
    engine = engine_of(cpm("A", 1000, daily_budget_micros=50), timezone="Asia/Kolkata")
    midnight = MIDNIGHT - 5 * HOUR - 30 * MINUTE

    out = engine.decide(ids(200), np.repeat([midnight - 1, midnight], 100))

    assert out.ad_id.tolist() == ["A"] * 50 + [None] * 50 + ["A"] + [None] * 99


def test_budget_reserves_for_clicks_that_have_not_arrived():
    engine = engine_of(cpc("A", 10, total_budget_micros=10_000), window_s=600)
    luck, due = np.random.default_rng(3), {}
    for step in range(300):
        names, now = ids(2000, f"s{step}-"), MIDNIGHT + 10_000 * step
        shown = names[engine.decide(names, now).propensity > 0]
        for name in shown[luck.random(len(shown)) < 0.05]:
            due.setdefault(step + luck.integers(3, 30), []).append(name)
        engine.observe_clicks(due.pop(step, []), now)

    assert figures(engine, "spend_micros")["A"] == pytest.approx(10_000, rel=0.01)

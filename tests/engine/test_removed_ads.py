"""What happens to the state of ads that have left the catalog."""

import numpy as np
import pytest

from stream_bandit import Engine
from tests.engine.helpers import EVERY_POLICY, NOON, books, engine_with, ids
from tests.rules.helpers import DAY, HOUR, cpc, cpm, figures, served


def pass_days(engine, days, start=0, **request):
    """A few requests on each day, which is what moves event time."""
    for day in range(start, start + days):
        for hour in range(3):
            engine.decide(ids(3, f"d{day}-{hour}-"), NOON + day * DAY + hour * HOUR, **request)


@pytest.mark.parametrize("policy", ["auto", "linucb", "bootstrap", "exp3"])
def test_snapshots_stop_growing_while_ads_come_and_go(policy):
    engine, rng, sizes = engine_with([], policy), np.random.default_rng(0), []

    for day in range(120):
        rules = {"total_budget_micros": 10**9, "frequency_cap": 3, "frequency_window_s": 3600}
        engine.upsert_ads(
            cpc(f"ad{day}-{n}", 1000 + n, campaign_id=f"c{day}-{n % 5}", targeting={"geo": ["de", f"g{day}"]}) | rules
            for n in range(50)
        )
        engine.remove_ads(f"ad{day - 2}-{n}" for n in range(50))
        for hour in range(3):
            request_ids, now = ids(200, f"d{day}-{hour}-"), NOON + day * DAY + hour * HOUR
            context = {"geo": "de", "site": rng.choice(["x", "y"], 200)}
            engine.decide(request_ids, now, context=context, user_id=rng.integers(100, size=200))
            engine.observe_clicks(request_ids[::5], now + 1000)
        sizes.append(len(engine.snapshot()))

    assert sizes[15] < 0.8 * sizes[59]
    assert sizes[119] < 1.05 * sizes[59]


def test_an_ad_that_returns_within_30_days_keeps_its_counts_and_its_limit():
    ad = cpm("limited", 2000, max_impressions=10)
    engine = engine_with(["house"])
    engine.upsert_ads([ad])
    engine.decide(ids(8), NOON)
    engine.remove_ads(["limited"])
    pass_days(engine, 29)

    engine.upsert_ads([ad])

    assert served(engine.decide(ids(20, "back"), NOON + 29 * DAY)) == {"limited": 2, "house": 18}
    assert figures(engine, "spend_micros")["limited"] == 20


def test_a_removed_ad_is_forgotten_after_30_days_and_a_paused_one_never_is():
    engine = engine_with(["removed", "paused", "house"], "random")
    engine.decide(ids(300), NOON)
    before = books(engine)
    engine.remove_ads(["removed"])
    engine.upsert_ads([{"ad_id": "paused", "active": False}])
    pass_days(engine, 34)

    engine.upsert_ads([{"ad_id": "removed"}])

    assert before["removed"][0] > 50
    assert books(engine)["removed"] == (0, 0)
    assert books(engine)["paused"] == before["paused"]


def test_an_ad_that_is_removed_every_night_keeps_its_limit():
    engine = engine_with(["house"])

    shown = 0
    for day in range(70):
        pass_days(engine, 1, start=day)
        engine.upsert_ads([cpm("daytime", 2000, max_impressions=5)])
        shown += served(engine.decide(ids(3, f"late{day}-"), NOON + day * DAY + 4 * HOUR))["daytime"]
        engine.remove_ads(["daytime"])

    assert shown == 5


def test_one_leap_of_time_frees_nothing():
    engine = engine_with("AB", "random")
    engine.decide(ids(100), NOON)
    before = books(engine)["A"]
    engine.remove_ads(["A"])
    pass_days(engine, 3)

    pass_days(engine, 2, start=400)
    engine.upsert_ads([{"ad_id": "A"}])

    assert books(engine)["A"] == before


@pytest.mark.parametrize("step", [HOUR, 365 * DAY], ids=["sources an hour apart", "a clock a year ahead"])
def test_time_that_goes_back_and_forth_frees_nothing(step):
    engine = engine_with("AB", "random", window_s=60)
    engine.decide(ids(100), NOON)
    before = books(engine)["A"]
    engine.remove_ads(["A"])

    for batch in range(300):
        engine.decide(ids(3, f"b{batch}-"), NOON + 11 * HOUR + HOUR // 2 + batch + step * (batch // 3 % 2))
    engine.upsert_ads([{"ad_id": "A"}])

    assert books(engine)["A"] == before


def test_open_impressions_and_caps_survive_the_freeing_of_other_ads():
    kept = cpc("kept", 700, campaign_id="spring", frequency_cap=1, frequency_window_s=20 * 86_400)
    engine = engine_with(["house"], window_s=10 * 86_400)
    engine.upsert_ads([cpc("never shown", 100, campaign_id="winter"), cpc("gone", 300), kept])
    engine.decide(["r1", "r2"], NOON, user_id="u", candidates=[["kept"], ["gone"]])
    engine.remove_ads(["never shown", "gone"])
    engine.upsert_ads([kept | {"bid_micros": 900}])
    pass_days(engine, 4, candidates=["house"])

    engine.observe_clicks(["r1", "r2"], NOON + 4 * DAY, ad_id=["kept", "gone"])
    engine.upsert_ads([cpc("gone", 1, active=False)])

    assert figures(engine, "spend_micros") == {"house": 0, "kept": 700, "gone": 300}
    assert engine.decide(["r3", "r4"], NOON + 4 * DAY, user_id=["u", "v"]).ad_id.tolist() == ["house", "kept"]


@pytest.mark.parametrize("policy", EVERY_POLICY)
def test_restoring_on_any_day_of_an_ads_retirement_changes_nothing(policy):
    plain, restored = engine_with("ABC", policy), engine_with("ABC", policy)

    for day in range(36):
        restored = Engine.restore(restored.snapshot())
        for engine in (plain, restored):
            engine.remove_ads(["B"] * (day == 1))
            pass_days(engine, 1, start=day, context={"geo": ["de", "fr", "de"]})
            engine.observe_clicks(f"d{day}-2-0", NOON + day * DAY + 2 * HOUR)

    assert restored.snapshot() == plain.snapshot()


def test_a_retry_keeps_its_campaign_and_bid_after_the_last_ad_with_rules_is_removed():
    engine = engine_with(["house"])
    engine.upsert_ads([cpc("shoes", 400_000, campaign_id="spring")])
    engine.decide("r1", NOON)
    engine.remove_ads(["shoes"])

    out = engine.decide(["r1", "r2"], NOON + 1000)

    assert list(zip(out.ad_id, out.reason, out.campaign_id, out.pricing, out.bid_micros, strict=True)) == [
        ("shoes", "retry", "spring", "cpc", 400_000),
        ("house", "policy", None, None, None),
    ]

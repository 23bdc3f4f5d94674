"""Random catalogs and traffic, judged request by request by a plain model of the rules."""

import random

import pytest

from benchmarks.rules.referee import Referee, given
from stream_bandit import Engine
from tests.engine.helpers import EVERY_POLICY
from tests.rules.helpers import HOUR, MIDNIGHT, MINUTE, decide_all, engine_of

PLACEMENTS, VALUES = ["top", "side", "feed"], ["a", "b", "c"]
# The traffic runs from 23:00 on a Monday to 01:00.
SCHEDULES = ["mon", "tue-thu", "23:10-23:50", "sun-mon 23:30-00:20", "tue 23:45-00:30", "sat,tue 00:15-24:00"]


def random_ad(luck, ad_id, paced, capped):
    optional = {
        "active": {"active": False},
        "campaign": {"campaign_id": luck.choice("AXY ")},
        "advertiser": {"advertiser_id": luck.choice("AX ")},
        "exclusions": {"targeting_not": {luck.choice(["geo", "os", "other"]): [luck.choice(VALUES)]}},
        "schedule": {"schedule": luck.sample(SCHEDULES, luck.randint(1, 3))},
        "placements": {"placements": luck.sample(PLACEMENTS, luck.randint(1, 2))},
        "targeting": {
            "targeting": {name: luck.sample(VALUES, 2) for name in luck.sample(["geo", "os"], luck.randint(1, 2))}
        },
        "start": {"starts_at": MIDNIGHT - luck.randint(1, 60) * MINUTE},
        "end": {"ends_at": MIDNIGHT + luck.randint(1, 60) * MINUTE},
        "priority": {"priority": luck.randint(-1, 1)},
        "most": {"max_impressions": luck.randint(0, 60)},
        "cap": {"frequency_cap": luck.randint(1, 3), "frequency_window_s": luck.choice([300, 3000])} if capped else {},
    }
    ad = {"ad_id": ad_id}
    for name, fields in optional.items():
        if luck.random() < (0.1 if name == "active" else 0.4):
            ad |= fields
    if "frequency_cap" in ad and given(ad, f"{(scope := luck.choice(['campaign', 'advertiser']))}_id"):
        ad["frequency_scope"] = scope
    if luck.random() < 0.7:
        ad |= {"pricing": "cpm", "bid_micros": luck.randint(500, 4000)}
        for budget in ("total_budget_micros", "daily_budget_micros")[: 1 + paced]:
            if luck.random() < 0.5:
                ad[budget] = luck.randint(0, 150)
    if paced and "ends_at" in ad and luck.random() < 0.5:
        ad["impression_goal"] = luck.randint(1, 60)
        ad.pop("max_impressions", None)
    return ad


def random_batches(luck, ad_ids, in_order):
    now, number = MIDNIGHT - HOUR, 0
    while now < MIDNIGHT + HOUR:
        batch = []
        for _ in range(luck.choice([1, 5, 120])):
            now, number = now + luck.choice([0, 15_000]), number + 1
            batch.append(
                {
                    "request_id": f"r{number}",
                    "time": now if in_order else now - luck.randint(0, MINUTE),
                    "placement": luck.choice(PLACEMENTS),
                    "user_id": luck.choice([None, " ", "u1", "u2", "u3", "u4"]),
                    "context": {name: luck.choice(VALUES) for name in ("geo", "os", "other") if luck.random() < 0.8},
                    "tags": {
                        name: luck.choices(VALUES, k=luck.randint(0, 3)) for name in luck.sample(["os", "geo"], 1)
                    },
                    "candidates": luck.sample(ad_ids, 5) if luck.random() < 0.3 else None,
                    "exclude": luck.sample(ad_ids, luck.randint(0, 2)),
                }
            )
        yield batch


@pytest.mark.parametrize("seed", range(32))
def test_no_policy_breaks_a_rule_through_restarts(seed):
    luck, ad_ids = random.Random(seed), list("ABCDEFGHIJKL")
    ads = [random_ad(luck, ad_id, paced=True, capped=True) for ad_id in ad_ids]
    engine, referee = engine_of(*ads, policy=EVERY_POLICY[seed % len(EVERY_POLICY)], floor=0.2), Referee(ads)

    for batch in random_batches(luck, ad_ids, in_order=False):
        for request, ad_id in zip(batch, decide_all(engine, batch).ad_id, strict=True):
            if ad_id:
                referee.serve(ad_id, request)
        if luck.random() < 0.2:
            engine = Engine.restore(engine.snapshot())

    assert referee.impressions.total() > 50


@pytest.mark.parametrize("capped", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_every_eligible_ad_competes_with_its_true_propensity(seed, capped):
    luck, ad_ids = random.Random(seed), list("ABCDEFGHIJKL")
    ads = [random_ad(luck, ad_id, paced=False, capped=capped) for ad_id in ad_ids]
    if capped:  # A user's later request may be decided after other users', which only a shared limit could show.
        ads = [{k: v for k, v in ad.items() if k not in ("max_impressions", "total_budget_micros")} for ad in ads]
    else:  # A total budget with an end would be paced.
        ads = [{k: v for k, v in ad.items() if k != "ends_at"} for ad in ads]
    engine, referee = engine_of(*ads, policy="random"), Referee(ads)

    for batch in random_batches(luck, ad_ids, in_order=True):
        out = decide_all(engine, batch)
        for request, ad_id, propensity in zip(batch, out.ad_id, out.propensity, strict=True):
            eligible = referee.eligible(request)
            assert ad_id in (eligible or [None])
            assert propensity == pytest.approx(1 / len(eligible) if eligible else 0)
            if ad_id:
                referee.serve(ad_id, request)

"""Rules are kept as arrays that outlive a batch, and these must follow the catalog and survive a restart."""

import random

import pytest

from benchmarks.rules.market import Market
from benchmarks.rules.referee import Referee
from stream_bandit import Engine
from stream_bandit.engine.rules import targeting
from tests.engine.helpers import ids
from tests.rules.helpers import MIDNIGHT, cpm, decide_all, engine_of, served
from tests.rules.test_against_referee import random_ad, random_batches


@pytest.mark.parametrize("table_cells", [1, 10**6])
@pytest.mark.parametrize("seed", range(3))
def test_eligible_ads_follow_every_change(seed, table_cells, monkeypatch):
    monkeypatch.setattr(targeting, "_MOST_CELLS", table_cells)
    luck, ad_ids, ads = random.Random(seed), list("ABCDEFGHIJKL"), {}
    engine = engine_of(policy="random")
    for batch in random_batches(luck, ad_ids, in_order=True):
        for ad_id in luck.sample(ad_ids, luck.choice([0, 4])):
            ad = random_ad(luck, ad_id, paced=False, capped=False)
            ads[ad_id] = {k: v for k, v in ad.items() if k not in ("max_impressions", "total_budget_micros")}
            engine.upsert_ads([ads[ad_id]])
        if ads and luck.random() < 0.3:
            engine.remove_ads([ads.pop(luck.choice(list(ads)))["ad_id"]])
        referee, out = Referee(list(ads.values())), decide_all(engine, batch)

        for request, ad_id, propensity in zip(batch, out.ad_id, out.propensity, strict=True):
            eligible = referee.eligible(request)
            assert ad_id in (eligible or [None])
            assert propensity == pytest.approx(1 / len(eligible) if eligible else 0)


def test_removing_the_ad_that_states_a_limit_frees_its_campaign():
    engine = engine_of(cpm("A", 1000, campaign_id="c"), cpm("B", 1000, campaign_id="c", max_impressions=5))
    assert served(engine.decide(ids(10), MIDNIGHT))[None] == 5

    engine.remove_ads(["B"])

    assert served(engine.decide(ids(10, "later"), MIDNIGHT)) == {"A": 10}


def test_restarts_change_no_decision_under_every_rule():
    def play(restarts):
        market, decided = Market(seed=1, daily_requests=100_000), []
        engine = engine_of(*market.ads)
        for step in range(40):
            now = MIDNIGHT + step // 4 * 600_000 + step % 4 * 100
            batch = market.requests(now, now + 100, count=50)
            out = decide_all(engine, batch)
            decided += zip(out.ad_id, out.propensity, strict=True)
            engine.observe_clicks([request["request_id"] for request in batch[::20]], now + 100)
            if restarts:
                engine = Engine.restore(engine.snapshot())
        return decided, engine.arms()

    assert play(restarts=True) == play(restarts=False)

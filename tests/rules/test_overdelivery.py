import random

import numpy as np
import pytest

from stream_bandit import Engine
from stream_bandit.store import Store
from tests.engine.helpers import ids
from tests.rules.helpers import DAY, HOUR, MIDNIGHT, MINUTE, cpc, cpm, engine_of, figures, served
from tests.rules.site import Site
from tests.rules.test_workers import deployment_of, restart, stored
from tests.simulated.process import Crash

HOUSE = {"ad_id": "house"}


def engine_with_open_impressions(*ads, at=MIDNIGHT, **options):
    """Budgets are set after the decisions, so that nothing was reserved for their clicks."""
    engine = engine_of(*({k: v for k, v in ad.items() if "budget" not in k} for ad in ads), **options)
    for ad in ads:
        engine.decide(ids(10, ad["ad_id"]), at, candidates=[ad["ad_id"]])
    engine.upsert_ads(ads)
    return engine


def money(engine):
    return {arm["ad_id"]: (arm["spend_micros"], arm["overdelivery_micros"]) for arm in engine.arms()}


@pytest.mark.parametrize("budget", ["total_budget_micros", "daily_budget_micros"])
def test_clicks_past_a_budget_are_counted_and_not_billed(budget):
    engine = engine_with_open_impressions(cpc("A", 100, **{budget: 350}))

    engine.observe_clicks(ids(10, "A")[:6], MIDNIGHT + 1000)
    engine = Engine.restore(engine.snapshot())
    engine.observe_clicks(ids(10, "A")[6:], MIDNIGHT + 2000)

    assert money(engine) == {"A": (350, 650)}
    assert figures(engine, "clicks") == {"A": 10}


def test_campaign_bills_its_ads_in_the_order_of_their_clicks():
    engine = engine_with_open_impressions(
        cpc("A", 100, campaign_id="c", total_budget_micros=1200), cpc("B", 50, campaign_id="c")
    )

    for ad_id in "BA":
        engine.observe_clicks(ids(10, ad_id), MIDNIGHT + 1000)

    assert money(engine) == {"A": (700, 300), "B": (500, 0)}


def test_what_a_day_writes_off_leaves_room_in_the_total():
    ad = cpc("A", 100, total_budget_micros=500, daily_budget_micros=300)
    engine = engine_of(cpc("A", 100))
    engine.decide(ids(10), np.repeat([MIDNIGHT - 1, MIDNIGHT], [6, 4]))
    engine.upsert_ads([ad])

    engine.observe_clicks(ids(6), MIDNIGHT + 1000)
    assert money(engine) == {"A": (300, 300)}
    engine.observe_clicks(ids(10)[6:], MIDNIGHT + 1000)

    assert money(engine) == {"A": (500, 500)}


def test_budget_of_a_removed_ad_still_holds():
    engine = engine_with_open_impressions(cpc("A", 100, campaign_id="c", total_budget_micros=300))
    engine.decide(["first"], MIDNIGHT)
    engine.remove_ads(["A"])
    engine = Engine.restore(engine.snapshot())

    engine.observe_clicks(ids(10, "A"), MIDNIGHT + 1000)
    engine.upsert_ads([cpc("A", 100)])

    assert money(engine) == {"A": (300, 700)}


def test_raised_budget_bills_new_clicks_and_not_the_overdelivery():
    engine = engine_with_open_impressions(cpc("A", 100, total_budget_micros=300))
    engine.observe_clicks(ids(5, "A"), MIDNIGHT + 1000)

    engine.upsert_ads([cpc("A", 100, total_budget_micros=700)])
    engine.observe_clicks(ids(10, "A"), MIDNIGHT + 2000)

    assert money(engine) == {"A": (700, 300)}


def test_render_after_a_budget_was_lowered_is_not_billed_past_it():
    engine = engine_with_open_impressions(cpm("A", 1000, total_budget_micros=4), renders=True)

    engine.observe_renders(ids(10, "A"), MIDNIGHT + 1000)

    assert money(engine) == {"A": (4, 6)}


def test_click_a_week_late_meets_the_budget_of_its_day():
    engine = engine_with_open_impressions(cpc("A", 100, daily_budget_micros=300), window_s=10 * 86_400, floor=0)
    engine.observe_clicks(ids(3, "A"), MIDNIGHT + 1000)
    for now in range(MIDNIGHT, MIDNIGHT + 8 * DAY, 2 * HOUR):
        engine.decide(ids(20, f"{now}-"), now)

    engine.observe_clicks(ids(10, "A"), MIDNIGHT + 8 * DAY)

    assert money(engine) == {"A": (300, 700)}


@pytest.mark.parametrize("policy", ["auto", "thompson"])
def test_traffic_that_moves_to_a_better_placement_barely_overdelivers(policy):
    site = Site(HOUSE, policy=policy, seed=1)
    for now in range(0, 40 * MINUTE, 40_000):
        placements = site.luck.choice(["low", "high"], 1000)
        site.serve(now, 1000, np.where(placements == "high", 0.05, 0.005), placement=placements)
    site.engine.upsert_ads([cpc("A", 1000, total_budget_micros=500_000)])

    for now in range(40 * MINUTE, 90 * MINUTE, 20_000):
        has_moved = now >= 48 * MINUTE
        site.serve(now, 2000, 0.05 if has_moved else 0.005, placement="high" if has_moved else "low")

    assert 485_000 <= site.arm("A")["spend_micros"] <= 500_000
    assert site.arm("A")["overdelivery_micros"] <= 15_000


@pytest.mark.parametrize("clicks", [5, 5.5])
def test_small_budget_of_a_good_new_ad_is_filled_with_care(clicks):
    site = Site(HOUSE)
    for now in range(0, 80 * MINUTE, 20_000):
        if now == 30 * MINUTE:
            site.engine.upsert_ads([cpc("A", 1000, total_budget_micros=int(1000 * clicks))])
        site.serve(now, 300, lambda ads: np.where(ads == "A", 0.1, 0.01))

    assert site.arm("A")["spend_micros"] == 1000 * clicks
    assert site.arm("A")["overdelivery_micros"] <= 2000


def test_budget_below_one_click_is_never_served():
    assert served(engine_of(cpc("A", 100, total_budget_micros=99)).decide(ids(5), MIDNIGHT)) == {None: 5}


def crowded_deployment(budget):
    """Three workers hold 120 open impressions of a campaign that is then given a budget of 30 clicks."""
    deployment = deployment_of(cpc("A", 100, campaign_id="c"), cpc("B", 100, campaign_id="c"), workers=3, shards=4)
    deployment.run(8)
    for number in range(120):
        deployment.request(number % 4)
    deployment.run()
    deployment.put_ad(**cpc("A", 100, campaign_id="c", **{budget: 3000}))
    deployment.run()
    return deployment


def click_all_through_crashes(deployment, luck):
    """Yields the stored spend after every step of every worker."""
    for number, request in enumerate(deployment.requests.values(), 1):
        deployment.click(request["request_id"])
        if number % 20:
            continue
        if luck.random() < 0.3:
            luck.choice(deployment.processes).crash_after(luck.randrange(10))
        for _ in range(3):
            deployment.clock.elapsed += 700
            for process in list(deployment.processes):
                try:
                    process.step()
                except Crash:
                    deployment.kill(process)
                    deployment.start()
                yield sum(stored(deployment, "spend_micros").values())


@pytest.mark.parametrize("budget", ["total_budget_micros", "daily_budget_micros"])
@pytest.mark.parametrize("seed", range(3))
def test_stored_spend_never_passes_a_budget_on_several_workers(seed, budget):
    deployment = crowded_deployment(budget)

    assert max(click_all_through_crashes(deployment, random.Random(seed))) <= 3000

    restart(deployment)
    assert sum(stored(deployment, "spend_micros").values()) == 3000
    assert sum(stored(deployment, "overdelivery_micros").values()) == 9000


def test_workers_would_overbill_without_settling_in_the_checkpoint(monkeypatch):
    monkeypatch.setattr(Store, "_settle", lambda *_: None)

    assert max(click_all_through_crashes(crowded_deployment("total_budget_micros"), random.Random(0))) > 3000


def test_new_worker_keeps_the_budget_of_an_ad_removed_meanwhile():
    deployment = crowded_deployment("total_budget_micros")
    for process in list(deployment.processes):
        deployment.kill(process)
    for ad_id in "AB":
        deployment.cluster.append("catalog", 0, None, ad_id.encode())
    for request in deployment.requests.values():
        deployment.click(request["request_id"])

    deployment.start()
    deployment.run()

    assert sum(stored(deployment, "spend_micros").values()) == 3000

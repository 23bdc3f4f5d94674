import numpy as np
import pytest

from tests.engine.helpers import ids
from tests.rules.helpers import DAY, HOUR, MIDNIGHT, MINUTE, cpc, cpm, engine_of, served
from tests.rules.site import Site

RICH = cpm("rich", 90_000)
GERMAN = {"targeting": {"geo": ["de"]}}


def goal(ad_id, impressions, hours, bid=1000, **rules):
    return cpm(ad_id, bid, impression_goal=impressions, ends_at=MIDNIGHT + hours * HOUR, **rules)


def test_higher_priority_comes_first_and_the_policy_chooses_within_it():
    engine = engine_of(
        {"ad_id": "A", "priority": 1, **GERMAN}, {"ad_id": "B", "priority": 1, **GERMAN}, RICH, policy="random"
    )

    out = engine.decide(ids(200), MIDNIGHT, context={"geo": ["de", "us"] * 100})

    assert set(out.ad_id[::2]) == {"A", "B"}
    assert set(out.ad_id[1::2]) == {"rich"}
    assert out.propensity == pytest.approx([0.5, 1] * 100)


def test_higher_tier_that_is_ahead_of_its_plan_gives_way():
    site = Site(cpm("A", 1000, priority=1, daily_budget_micros=2400), RICH)
    for now in range(0, 2 * HOUR, 2 * MINUTE):
        site.serve(now, 50)

    assert site.hourly("A", 2) == pytest.approx([100, 100], abs=3)
    assert site.hourly("rich", 2) == pytest.approx([1400, 1400], abs=3)


@pytest.mark.parametrize(("hours", "step"), [(24, 5 * MINUTE), (2, 2 * MINUTE), (2, 5 * MINUTE)])
def test_goal_is_delivered_evenly_at_its_own_price_against_any_bid(hours, step):
    site = Site(goal("A", 2400, hours), RICH)
    for now in range(0, (hours + 1) * HOUR, step):
        site.serve(now, 400)
        if now % HOUR == 0:
            site.restart()

    assert (site.arm("A")["impressions"], site.arm("A")["spend_micros"]) == (2400, 2400)
    assert site.hourly("A", hours) == pytest.approx([2400 / hours] * hours, rel=0.1)


def test_unpriced_goal_comes_before_paid_ads():
    site = Site({"ad_id": "A", "impression_goal": 500, "ends_at": MIDNIGHT + 2 * HOUR}, RICH)
    for now in range(0, 2 * HOUR, 2 * MINUTE):
        site.serve(now, 50)

    assert site.hourly("A", 2) == pytest.approx([250, 250], rel=0.05)


def test_campaign_shares_its_goal():
    site = Site(goal("A", 600, 2, campaign_id="c"), cpm("B", 1000, campaign_id="c"), RICH, policy="random")
    for now in range(0, 3 * HOUR, 2 * MINUTE):
        site.serve(now, 50)

    assert site.arm("A")["impressions"] + site.arm("B")["impressions"] == 600
    assert site.arm("B")["impressions"] > 200


def test_goal_keeps_to_its_schedule():
    site = Site(goal("A", 1700, 48, schedule=["09:00-17:30"]), RICH)
    for now in range(0, 2 * DAY, 5 * MINUTE):
        site.serve(now, 40)

    assert site.arm("A")["impressions"] == 1700
    assert site.hourly("A", 48).reshape(2, 24)[:, 9:17] == pytest.approx(np.full((2, 8), 100), rel=0.07)


@pytest.mark.parametrize("schedule", ["00:00-00:15", "00:20-01:15"])
def test_goal_is_met_in_a_schedule_that_ends_within_a_half_hour(schedule):
    site = Site(goal("A", 500, 3, schedule=[schedule]), RICH)
    for now in range(0, 2 * HOUR, MINUTE):
        site.serve(now, 100)

    assert site.arm("A")["impressions"] == 500


def test_campaign_is_paced_over_its_ads_own_flights():
    late = goal("B", 1000, 6, campaign_id="c", starts_at=MIDNIGHT + 5 * HOUR)
    site = Site(cpm("A", 1000, campaign_id="c", ends_at=MIDNIGHT + 2 * HOUR), late, RICH)
    for now in range(0, 6 * HOUR, 2 * MINUTE):
        site.serve(now, 15)

    assert site.arm("A")["impressions"] + site.arm("B")["impressions"] == 1000


@pytest.mark.parametrize(("step", "hours"), [(HOUR, 24), (15 * MINUTE, 3), (5 * MINUTE, 1.07)])
def test_goal_is_met_when_requests_come_at_long_intervals(step, hours):
    site = Site(cpm("A", 1000, impression_goal=1000, ends_at=MIDNIGHT + int(hours * HOUR)), RICH)
    for now in range(0, int(hours * HOUR), step):
        site.serve(now, 500)

    assert site.arm("A")["impressions"] >= 990


def test_goal_is_met_before_its_audience_sleeps_on_the_last_day():
    site = Site(goal("A", 2000, 48, **GERMAN), RICH)
    for now in range(0, DAY + 15 * HOUR, 5 * MINUTE):
        is_awake = now % DAY < 14 * HOUR
        site.serve(now, count := 100 if is_awake else 300, context=site.geos(count, 0.3 * is_awake))

    assert site.arm("A")["impressions"] >= 1990


def test_narrow_goal_is_not_starved_by_one_that_bids_more_and_could_run_anywhere():
    site = Site(goal("narrow", 6000, 6, **GERMAN), goal("broad", 6000, 6, bid=9000), RICH)
    for now in range(0, 6 * HOUR, MINUTE):
        site.serve(now, 50, context=site.geos(50, 0.4))

    assert site.arm("narrow")["impressions"] == site.arm("broad")["impressions"] == 6000


@pytest.mark.parametrize(("share", "steps_late", "within"), [(0.6, 0, 0.01), (0.15, 0, 0.02), (0.9, 1, 0.02)])
def test_goal_counts_only_what_is_rendered(share, steps_late, within):
    site, shown = Site(goal("A", 3000, 3), RICH, renders=True), [np.empty(0, int)] * (1 + steps_late)
    for now in range(0, 3 * HOUR + 2 * MINUTE, MINUTE):
        site.engine.observe_renders(shown.pop(0), MIDNIGHT + now - MINUTE + 2000)
        shown.append(site.serve(now, 400)[0][site.luck.random(400) < share])

    assert site.arm("A")["impressions"] == pytest.approx(3000, rel=within)


@pytest.mark.parametrize(("impressions", "is_at_risk"), [(12_000, True), (8500, False)])
def test_goal_that_the_traffic_cannot_meet_is_named_early(impressions, is_at_risk):
    site, warnings = Site(goal("A", impressions, 24, **GERMAN), RICH), []
    for now in range(0, 3 * HOUR, 3 * MINUTE):
        site.serve(now, 50, context=site.geos(50, 0.4))
        warnings = warnings or site.engine.goals_at_risk()

    assert [(warning["ad_id"], warning["impression_goal"]) for warning in warnings] == [("A", impressions)] * is_at_risk
    if is_at_risk:
        assert site.engine.goals_at_risk()[0]["forecast"] == pytest.approx(9600, rel=0.1)


def test_goal_with_no_audience_is_at_risk_until_it_is_widened():
    site = Site(goal("A", 2400, 24, **GERMAN), RICH)
    for now in range(0, 2 * HOUR, 5 * MINUTE):
        site.serve(now, 50)
    assert site.engine.goals_at_risk()[0]["forecast"] == 0

    site.engine.upsert_ads([goal("A", 2400, 24)])
    for now in range(2 * HOUR, 3 * HOUR, 5 * MINUTE):
        site.serve(now, 50)

    assert site.engine.goals_at_risk() == []


def test_explanation_says_which_tier_came_first():
    engine = engine_of(goal("A", 1000, 2), goal("done", 1, 2), cpc("paid", 5), cpm("low", 9000, priority=-1))
    engine.decide(["r"], MIDNIGHT + HOUR + 30 * MINUTE, candidates=["done"])

    rows = engine.explain(MIDNIGHT + HOUR + 30 * MINUTE + 20_000)

    reasons = {"A": None, "done": "impression_goal", "paid": "goals_first", "low": "priority"}
    assert {row["ad_id"]: row["excluded_by"] for row in rows} == reasons
    assert served(engine.decide(["next"], MIDNIGHT + HOUR + 30 * MINUTE + 20_000)) == {"A": 1}

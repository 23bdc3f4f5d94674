from collections import defaultdict

import numpy as np
import pytest

from benchmarks.rules.market import traffic_share
from stream_bandit import Engine
from tests.engine.helpers import ids
from tests.rules.helpers import DAY, HOUR, MIDNIGHT, MINUTE, cpc, cpm, engine_of, served
from tests.rules.site import Site

HOURS = np.arange(24) * HOUR
TRAFFIC = traffic_share(HOURS, HOURS + HOUR)


def curved(now, step, daily=100_000):
    return round(daily * traffic_share(now, now + step))


def shown_by_hour(engine, requests_at, start=0, end=DAY, step=2 * MINUTE):
    by_hour = np.zeros(24)
    for now in range(start, end, step):
        out = engine.decide(ids(requests_at(now, step), f"{now}-"), MIDNIGHT + now)
        by_hour[now % DAY // HOUR] += served(out)["A"]
    return by_hour


def test_steady_traffic_gets_an_even_first_day():
    by_hour = shown_by_hour(engine_of(cpm("A", 1000, daily_budget_micros=4800)), lambda *_: 20)

    assert by_hour == pytest.approx([200] * 24, rel=0.04)
    assert by_hour.sum() == 4800


def test_first_day_leans_toward_the_traffic_as_it_unfolds():
    by_hour = shown_by_hour(engine_of(cpm("A", 1000, daily_budget_micros=4800)), curved)

    assert abs(by_hour / 4800 - TRAFFIC).sum() < 0.6 * abs(1 / 24 - TRAFFIC).sum()
    assert by_hour.sum() == 4800


def test_first_budget_follows_the_traffic_from_before_there_were_rules():
    def steps(now, _):
        return [20, 40, 80, 20][now % DAY // (6 * HOUR)]

    engine = engine_of({"ad_id": "house"})
    shown_by_hour(engine, steps)
    engine.upsert_ads([cpm("A", 1000, daily_budget_micros=4800)])

    by_hour = shown_by_hour(Engine.restore(engine.snapshot()), steps, DAY, 2 * DAY)

    assert by_hour.reshape(4, 6).sum(axis=1) == pytest.approx([600, 1200, 2400, 600], rel=0.04)


def test_late_clicks_are_paced_by_the_hour_of_their_request():
    engine = engine_of({"ad_id": "house"}, window_s=1800)
    shown_by_hour(engine, curved, step=30 * MINUTE)
    engine.upsert_ads([cpc("A", 10, daily_budget_micros=20_000)])
    luck, due, clicks = np.random.default_rng(0), defaultdict(list), np.zeros(24)
    for now in range(DAY, 2 * DAY, MINUTE):
        engine.observe_clicks(due.pop(now, []), MIDNIGHT + now)
        names = ids(curved(now, MINUTE), f"{now}-")
        shown = names[engine.decide(names, MIDNIGHT + now).ad_id == "A"]
        for name in shown[luck.random(len(shown)) < 0.05]:
            due[now + MINUTE * min(29, 1 + int(luck.lognormal(0, 1.5)))].append(name)
            clicks[now % DAY // HOUR] += 1

    assert clicks == pytest.approx(2000 * TRAFFIC, rel=0.1)
    assert clicks.sum() == pytest.approx(2000, rel=0.01)


def test_decisions_that_will_not_be_rendered_do_not_slow_the_pace():
    engine = engine_of(cpm("A", 1000, daily_budget_micros=24_000), renders=True, window_s=1800)
    by_hour = np.zeros(4)
    for now in range(0, 4 * HOUR, MINUTE):
        names = ids(100, f"{now}-")
        rendered = names[engine.decide(names, MIDNIGHT + now).ad_id == "A"][1::2]
        engine.observe_renders(rendered, MIDNIGHT + now + 1000)
        by_hour[now // HOUR] += len(rendered)

    assert by_hour == pytest.approx([1000] * 4, rel=0.04)


def test_ad_added_at_noon_spreads_its_budget_over_what_is_left_of_its_flight():
    engine = engine_of(cpm("A", 1000, daily_budget_micros=1200, ends_at=MIDNIGHT + 14 * HOUR))

    by_hour = shown_by_hour(engine, lambda *_: 100, 12 * HOUR, 14 * HOUR, MINUTE)

    assert by_hour[12] == pytest.approx(600, rel=0.05)
    assert by_hour.sum() == 1200


def test_ad_added_late_in_an_hour_does_not_make_up_for_the_rest_of_it():
    engine = engine_of(cpm("A", 1000, daily_budget_micros=700))

    by_hour = shown_by_hour(engine, lambda *_: 200, 22 * HOUR + 50 * MINUTE, DAY, step=10_000)

    assert by_hour[22:] == pytest.approx([100, 600], rel=0.02)


def test_budget_raised_in_one_hour_causes_no_burst_in_the_next():
    engine = engine_of(cpm("A", 1000, daily_budget_micros=4800, ends_at=MIDNIGHT + 8 * HOUR))
    shown_by_hour(engine, lambda *_: 200, 0, 26 * MINUTE, MINUTE)
    engine.upsert_ads([cpm("A", 1000, daily_budget_micros=12_000, ends_at=MIDNIGHT + 8 * HOUR)])
    shown_by_hour(engine, lambda *_: 200, 26 * MINUTE, HOUR, MINUTE)

    first, second = (
        shown_by_hour(engine, lambda *_: 200, start, start + HOUR // 2, MINUTE)[1] for start in (HOUR, HOUR * 3 // 2)
    )

    assert first == pytest.approx(second, rel=0.15)


def test_budget_of_a_few_impressions_lasts_the_day():
    engine = engine_of(cpm("A", 1000, daily_budget_micros=12))

    by_hour = shown_by_hour(engine, lambda *_: 5, step=10 * MINUTE)

    assert 3 <= by_hour[:12].sum() <= 9
    assert by_hour.sum() == 12


def two_weeks_of_spending():
    engine = engine_of(*(cpm(f"ad{n}", 1000, daily_budget_micros=1) for n in range(200)), policy="random")
    sizes = []
    for day in range(14):
        for batch in range(3):
            engine.decide(ids(400, f"{day}-{batch}-"), MIDNIGHT + (day + 1) * DAY - MINUTE + batch)
        sizes.append(len(engine.snapshot()))
    return engine, sizes


def test_old_days_are_forgotten():
    _, sizes = two_weeks_of_spending()

    assert sizes[-1] < 1.01 * sizes[-4]


@pytest.mark.parametrize("days_ago", [1, 10])
def test_request_from_a_past_day_cannot_spend_its_budget_again(days_ago):
    engine, _ = two_weeks_of_spending()

    out = engine.decide(["late"], MIDNIGHT + (14 - days_ago) * DAY - MINUTE)

    assert served(out) == {None: 1}


def test_burst_of_wrong_clocks_does_not_renew_or_close_a_days_budget():
    engine = engine_of(cpm("A", 1000, daily_budget_micros=50))
    evening = MIDNIGHT + DAY - MINUTE
    assert served(engine.decide(ids(30), evening))["A"] == 30
    for batch in range(10):
        engine.decide(ids(300, f"wild{batch}-"), evening + 400 * DAY + batch * 1000)

    assert served(engine.decide(ids(30, "later"), evening + 1000))["A"] == 20


def spend_by_day(site, days, serve):
    spent = [0]
    for now in range(0, days * DAY, 5 * MINUTE):
        serve(now)
        if (now + 5 * MINUTE) % DAY == 0:
            spent.append(site.arm("A")["spend_micros"])
            site.restart()
    return np.diff(spent)


def test_budget_follows_an_audience_that_sleeps():
    site = Site(cpm("A", 1000, daily_budget_micros=2800, targeting={"geo": ["de"]}), {"ad_id": "house"})

    days = spend_by_day(
        site, 2, lambda now: site.serve(now, 150, context=site.geos(150, 0.4 * (now % DAY < 14 * HOUR)))
    )

    assert days[0] > 0.68 * 2800
    assert days[1] > 0.97 * 2800
    assert site.hourly("A", 48)[24:38] == pytest.approx([200] * 14, rel=0.15)


def test_budget_is_spent_in_the_hours_when_it_can_win():
    site = Site(cpm("A", 1000, daily_budget_micros=2400), cpm("rival", 9000, schedule=["12:00-24:00"]))

    days = spend_by_day(site, 2, lambda now: site.serve(now, 60))

    assert days[1] > 0.97 * 2400


def test_audience_that_moves_is_followed_on_the_same_day():
    site = Site(cpm("A", 1000, daily_budget_micros=1200, targeting={"geo": ["de"]}), {"ad_id": "house"})

    def serve(now):
        is_awake = (now % DAY < 12 * HOUR) == (now >= DAY)
        site.serve(now, 100, context=site.geos(100, 0.4 * is_awake))

    spend_by_day(site, 2, serve)

    assert site.hourly("A", 48)[24:36].sum() > 0.35 * 1200


def test_total_budget_is_spread_over_its_flight():
    site = Site(cpc("A", 10, total_budget_micros=9000, ends_at=MIDNIGHT + 3 * DAY), {"ad_id": "house"})

    days = spend_by_day(site, 3, lambda now: site.serve(now, 80, 0.1))

    assert days == pytest.approx([3000] * 3, rel=0.06)
    assert days.sum() > 0.99 * 9000

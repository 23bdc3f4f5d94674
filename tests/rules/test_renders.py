from itertools import permutations

import pytest

from stream_bandit import Engine, InvalidInput
from tests.engine.helpers import books, ids
from tests.rules.helpers import HOUR, MIDNIGHT, MINUTE, cpc, cpm, engine_of, figures, served
from tests.rules.site import Site


@pytest.mark.parametrize("order", sorted(set(permutations(["decide", "render", "render", "click"]))))
def test_order_and_duplicates_do_not_matter(order):
    engine = engine_of(cpm("A", 3000), renders=True)
    for step in order:
        if step == "decide":
            engine.decide(["rendered", "clicked", "both", "neither"], MIDNIGHT)
        elif step == "render":
            engine.observe_renders(["rendered", "both"], MIDNIGHT + 100)
        else:
            engine.observe_clicks(["clicked", "both"], MIDNIGHT + 2000)
        engine = Engine.restore(engine.snapshot())
    engine.advance(MIDNIGHT + HOUR)

    [arm] = engine.arms()
    assert (arm["impressions"], arm["clicks"], arm["spend_micros"]) == (3, 2, 9)
    assert arm["rate"] == pytest.approx(2 / 3)


def test_late_or_mismatched_render_is_no_impression():
    engine = engine_of(cpc("A", 5), renders=True)
    engine.decide(["late", "other"], MIDNIGHT)

    engine.observe_renders(["late", "other"], [MIDNIGHT + 60_001, MIDNIGHT], ad_id=["A", "B"])

    assert books(engine) == {"A": (0, 0)}


@pytest.mark.parametrize("limit", [{"max_impressions": 10}, {"total_budget_micros": 10, "campaign_id": "c"}])
def test_decision_holds_its_place_under_a_limit_until_it_can_no_longer_render(limit):
    engine = engine_of(cpm("A", 1000, **limit), renders=True)
    assert served(engine.decide(ids(20), MIDNIGHT))["A"] == 10
    engine.observe_renders(ids(6), MIDNIGHT + 100)
    assert served(engine.decide(ids(20, "soon"), MIDNIGHT + 30_000))["A"] == 0

    assert served(engine.decide(ids(20, "later"), MIDNIGHT + 150_000))["A"] == 4
    engine.observe_renders(ids(20), MIDNIGHT + 100)
    engine.observe_renders(ids(20, "later"), MIDNIGHT + 150_100)

    assert figures(engine, "impressions") == figures(engine, "spend_micros") == {"A": 10}


def test_renders_are_refused_unless_switched_on():
    with pytest.raises(InvalidInput, match="renders=True"):
        engine_of().observe_renders(["r1"], MIDNIGHT)


@pytest.mark.parametrize(("most", "per_step"), [(2000, 100), (20, 1)])
@pytest.mark.parametrize("working_minutes", [0, 5])
def test_limit_holds_when_renders_stop(working_minutes, most, per_step):
    site = Site(cpm("A", 1000, max_impressions=most), {"ad_id": "house"}, renders=True, window_s=600)
    for now in range(0, 3 * HOUR, MINUTE):
        names, _ = site.serve(now, per_step, 0.05)
        if now < working_minutes * MINUTE:
            site.engine.observe_renders(names, MIDNIGHT + now + 1000)
        if now % HOUR == 0:
            site.restart()

    assert site.hourly("A", 3).sum() == most


def test_places_are_given_back_again_once_renders_return():
    site = Site(cpm("A", 1000, max_impressions=3000), {"ad_id": "house"}, renders=True, window_s=600)
    for now in range(0, 3 * HOUR, MINUTE):
        names, _ = site.serve(now, 100)
        if now >= 10 * MINUTE:
            site.engine.observe_renders(names[::2], MIDNIGHT + now + 1000)

    assert site.arm("A")["impressions"] == pytest.approx(2000, abs=2)


def test_goal_is_not_overserved_while_renders_are_stopped():
    site = Site(cpm("A", 1000, impression_goal=1200, ends_at=MIDNIGHT + 2 * HOUR), cpm("B", 9000), renders=True)
    for now in range(0, 2 * HOUR, MINUTE):
        names, _ = site.serve(now, 100)
        if now < 30 * MINUTE:
            site.engine.observe_renders(names, MIDNIGHT + now + 1000)

    assert site.hourly("A", 2).sum() == pytest.approx(1200, rel=0.01)

"""What an engine learns while no clicks are reported."""

from itertools import pairwise

import numpy as np
import pytest

from stream_bandit import Engine
from tests.engine.helpers import EVERY_POLICY, NOON, engine_with, ids
from tests.rules.helpers import figures

RATES = {"A": 0.05, "B": 0.2}


def serve(engine, steps, step_ms=5000):
    """Returns each batch's clicks, as the arguments of `observe_clicks`."""
    for step in steps:
        request_ids, now = ids(200, f"s{step}-"), NOON + step * step_ms
        out = engine.decide(request_ids, now)
        chance = np.array([RATES[ad_id] for ad_id in out.ad_id])
        yield request_ids[np.random.default_rng(step).random(200) < chance], now + 2000


def serve_and_report(engine, steps):
    for clicks in serve(engine, steps):
        engine.observe_clicks(*clicks)


@pytest.mark.parametrize("policy", [name for name in EVERY_POLICY if name != "fixed:ad=A"])
def test_an_outage_pauses_learning_and_leaves_the_rates_as_they_were(policy):
    engine = engine_with(RATES, policy)
    serve_and_report(engine, range(20))
    before = figures(engine, "rate")

    list(serve(engine, range(20, 100)))

    assert engine.learning_paused
    assert figures(engine, "rate") == pytest.approx(before, rel=0.1)
    assert sum(figures(engine, "impressions").values()) == 100 * 200

    engine = Engine.restore(engine.snapshot())
    assert engine.learning_paused
    serve_and_report(engine, range(100, 120))
    assert not engine.learning_paused
    assert figures(engine, "rate")["B"] == pytest.approx(0.2, abs=0.025)


def test_clicks_that_are_only_reported_late_are_all_learned_from():
    engine = engine_with(RATES, "random", window_s=3600)

    for start in range(0, 40, 10):
        backlog = list(serve(engine, range(start, start + 10), step_ms=120_000))
        assert engine.learning_paused or not start
        for clicks in backlog:
            engine.observe_clicks(*clicks)
    engine.advance(NOON + 3 * 3_600_000)

    assert not engine.learning_paused
    for arm in engine.arms():
        assert arm["rate"] == pytest.approx(arm["clicks"] / arm["impressions"], rel=1e-9)


def test_clicks_that_the_caller_has_not_read_yet_are_no_outage():
    engine = engine_with(RATES)
    serve_and_report(engine, range(20))
    engine.advance(NOON + 20 * 5000)

    list(serve(engine, range(20, 100)))

    assert not engine.learning_paused


@pytest.mark.parametrize("order", ["newest first", "shuffled"])
def test_a_backlog_is_learned_from_in_any_order(order):
    engine = engine_with(RATES, "random", window_s=7200)
    serve_and_report(engine, range(200))
    backlog = list(serve(engine, range(200, 800)))
    assert engine.learning_paused

    steps = range(599, -1, -1) if order == "newest first" else np.random.default_rng(0).permutation(600)
    for step in steps:
        engine.observe_clicks(*backlog[step])
    engine.advance(NOON + 5 * 3_600_000)

    for arm in engine.arms():
        assert arm["rate"] == pytest.approx(arm["clicks"] / arm["impressions"], rel=1e-9)


def test_a_few_stragglers_from_an_outage_do_not_undo_it():
    engine = engine_with(RATES, "random", window_s=3600)
    serve_and_report(engine, range(20))
    lost = list(serve(engine, range(20, 200)))
    serve_and_report(engine, range(200, 220))

    engine.observe_clicks(*lost[0])
    engine.advance(NOON + 3 * 3_600_000)

    assert figures(engine, "rate") == pytest.approx(RATES, abs=0.025)


def test_an_outage_is_noticed_after_requests_with_a_wrong_clock():
    engine = engine_with(RATES, "random")
    serve_and_report(engine, range(20))
    for step in range(2):
        engine.decide(ids(5, f"wrong{step}-"), NOON + 365 * 86_400_000 + step * 2000)
    serve_and_report(engine, range(20, 40))

    list(serve(engine, range(40, 100)))

    assert engine.learning_paused


@pytest.mark.parametrize(("floor", "pauses"), [(0, 0), (0.01, 1)])
def test_a_leader_that_stops_earning_pauses_learning_at_most_once(floor, pauses, monkeypatch):
    monkeypatch.setitem(RATES, "A", 0.01)
    engine, paused = engine_with(RATES, floor=floor), []
    serve_and_report(engine, range(100))
    monkeypatch.setitem(RATES, "B", 0)

    for step in range(100, 500):
        serve_and_report(engine, [step])
        paused.append(engine.learning_paused)

    assert list(pairwise(paused)).count((False, True)) == pauses
    assert figures(engine, "rate")["B"] < 0.1

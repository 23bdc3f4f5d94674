import numpy as np
import pytest

from stream_bandit import Engine
from tests.engine.helpers import NOON, books, counted, engine_with, ids

HOUR = 3_600_000


@pytest.fixture
def engine():
    return engine_with("A")


def test_unclicked_impressions_settle_once_and_a_late_click_adds_nothing(engine):
    engine.decide(["d1", "d2", "d3"], NOON)
    engine.observe_clicks("d1", NOON + 5_000)

    engine.advance(NOON + 59_999)
    assert engine.arms()[0]["rate"] > 1 / 3
    engine.advance(NOON + 61_000)
    [settled] = engine.arms()
    engine.observe_clicks("d3", NOON + 90_000)
    engine.advance(NOON + HOUR)

    assert settled["rate"] == pytest.approx(1 / 3)
    assert engine.arms() == [settled]
    assert books(engine) == {"A": (3, 1)}
    assert counted(engine) == {"requests": 3, "clicks": 1, "late_clicks": 1}


def test_many_clicks_on_one_impression_reward_it_once_across_a_restart(engine):
    engine.decide("d1", NOON)
    engine.observe_clicks(["d1"] * 3, [NOON + 1000, NOON + 2000, NOON + 3000])
    engine.observe_clicks("d1", NOON + 2000)
    engine = Engine.restore(engine.snapshot())
    engine.observe_clicks("d1", NOON + 3000)

    assert books(engine) == {"A": (1, 1)}
    assert counted(engine) == {"requests": 1, "clicks": 1, "duplicate_clicks": 4}
    assert engine.arms()[0]["high"] <= 1


def test_a_click_read_before_its_request_waits_for_it(engine):
    engine.observe_clicks("d7", NOON + 2000)
    assert counted(engine) == {"held_clicks": 1}

    engine.decide("d7", NOON)

    assert books(engine) == {"A": (1, 1)}
    assert counted(engine) == {"requests": 1, "clicks": 1}


@pytest.mark.parametrize("click_time", [NOON, 0, NOON + 10_000 * HOUR])
@pytest.mark.parametrize("told", [True, False], ids=["advance", "requests"])
def test_a_click_whose_request_never_comes_becomes_an_orphan(engine, told, click_time):
    engine.decide("d1", NOON)
    engine.observe_clicks("d99", click_time)

    if told:
        engine.advance(NOON + HOUR)
    else:
        engine.decide(ids(10), NOON + HOUR)

    totals = engine.totals()
    assert (totals["orphan_clicks"], totals["held_clicks"], totals["clicks"]) == (1, 0, 0)


def test_a_click_is_late_by_its_own_time_not_by_when_it_is_read(engine):
    engine.decide(["last", "late"], NOON)
    engine.advance(NOON + 100_000)

    engine.observe_clicks(["last", "late"], [NOON + 60_000, NOON + 60_001])

    assert counted(engine) == {"requests": 2, "clicks": 1, "late_clicks": 1}


def test_a_click_long_after_the_window_is_an_orphan(engine):
    engine.decide("d1", NOON)
    engine.advance(NOON + HOUR)
    engine.observe_clicks("d1", NOON + HOUR)
    engine.advance(NOON + 2 * HOUR)

    assert counted(engine) == {"requests": 1, "orphan_clicks": 1}


def test_a_click_that_names_another_ad_does_not_use_up_the_impression(engine):
    engine.decide("d1", NOON)

    engine.observe_clicks(["d1", "d1"], NOON + 1000, ad_id=["B", "A"])

    assert counted(engine) == {"requests": 1, "clicks": 1, "mismatched_clicks": 1}


def test_a_removed_ad_still_earns_its_clicks(engine):
    engine.decide("d1", NOON)
    engine.remove_ads(["A"])
    engine.observe_clicks("d1", NOON + 1000)
    assert books(engine) == {}

    engine.upsert_ads([{"ad_id": "A"}])

    assert books(engine) == {"A": (1, 1)}


def test_each_use_of_a_request_id_earns_its_own_click():
    engine = engine_with("AB", window_s=600)
    engine.decide(["d1", "d1"], [NOON, NOON + 120_000], candidates=[["A"], ["B"]])

    engine.observe_clicks("d1", NOON + 130_000)
    assert books(engine) == {"A": (1, 0), "B": (1, 1)}
    engine.observe_clicks("d1", NOON + 5_000)
    assert books(engine) == {"A": (1, 1), "B": (1, 1)}


@pytest.mark.parametrize("wild", [NOON + 10_000 * HOUR, 0, -1, 2**59, -(2**60)])
@pytest.mark.parametrize("before", [1, 2, 100])
def test_one_wild_timestamp_closes_no_window(engine, wild, before):
    engine.decide(ids(before), NOON)

    engine.decide("wild", wild)
    engine.observe_clicks("unknown", wild)
    engine.decide(ids(3, "next"), NOON + 1000)
    engine.observe_clicks(ids(before), NOON + 2000)

    assert books(engine) == {"A": (before + 4, before)}


@pytest.mark.parametrize("wild", [NOON + 10_000 * HOUR, 0])
def test_a_wild_first_timestamp_does_not_stop_the_clock(engine, wild):
    engine.observe_clicks("unknown", wild)
    engine.decide("wild", wild)
    for second in range(20):
        engine.decide(f"r{second}", NOON + 1000 * second)
    engine.observe_clicks(ids(10), NOON + 20_000)
    engine.observe_clicks("unknown too", NOON + 20_000)
    engine.decide(ids(10, "later"), NOON + HOUR)

    assert engine.arms()[0]["rate"] == pytest.approx(0.5, abs=0.03)
    assert engine.totals()["orphan_clicks"] == 2


def test_a_lagging_click_reader_does_not_look_like_users_who_stopped_clicking(engine):
    def click_a_fifth(minute):
        engine.observe_clicks(ids(500, f"m{minute}-")[::5], NOON + 60_000 * minute + 5_000)
        engine.advance(NOON + 60_000 * (minute + 1) - 1)

    engine.decide(ids(500, "m0-"), NOON)
    click_a_fifth(0)
    for minute in range(1, 30):
        engine.decide(ids(500, f"m{minute}-"), NOON + 60_000 * minute)
    assert engine.arms()[0]["rate"] == pytest.approx(0.2, abs=0.02)

    for minute in range(1, 30):
        click_a_fifth(minute)
    assert counted(engine) == {"requests": 15_000, "clicks": 3_000}


def test_the_rate_is_right_long_before_the_window_closes():
    engine, luck = engine_with("A", window_s=1800), np.random.default_rng(1)
    shown = NOON + np.arange(60_000) * 5
    clicked = np.where(luck.random(len(shown)) < 0.1, shown + luck.exponential(60_000, len(shown)), np.inf)
    names = ids(len(shown))

    for start in range(NOON, NOON + 300_000, 5_000):
        asked, due = ((start <= times) & (times < start + 5_000) for times in (shown, clicked))
        engine.decide(names[asked], shown[asked])
        engine.observe_clicks(names[due], clicked[due])

    [arm] = engine.arms()
    assert arm["clicks"] / arm["impressions"] < 0.085
    assert arm["rate"] == pytest.approx(0.1, abs=0.008)


def test_traffic_without_any_click_still_teaches(engine):
    engine.decide(ids(1000), NOON)
    engine.decide(ids(10, "later"), NOON + 61_000)

    assert engine.arms()[0]["high"] < 0.005


@pytest.mark.parametrize("wild_rows", [3, 100])
@pytest.mark.parametrize("next_rows", [1, 100])
def test_one_wild_time_for_a_whole_batch_loses_no_click(engine, wild_rows, next_rows):
    engine.decide(ids(50), NOON)
    engine.decide(ids(wild_rows, "wild"), NOON * 10_000)
    engine.decide(ids(next_rows, "next"), NOON + 1000)

    engine.observe_clicks(ids(50), NOON + 5000)

    assert engine.totals()["clicks"] == 50


@pytest.mark.parametrize("restored", [False, True])
def test_a_batch_that_spans_many_windows_earns_all_its_clicks(engine, restored):
    for batch in range(4):
        names, times = ids(2000, f"b{batch}-"), NOON + batch * HOUR + 1000 * np.arange(2000)
        engine.decide(names, times)
        engine = Engine.restore(engine.snapshot()) if restored else engine
        engine.observe_clicks(names, times + 5000)

    assert books(engine) == {"A": (8000, 8000)}


def test_a_trickle_of_requests_dated_far_ahead_does_not_keep_the_others(engine):
    sizes = []
    for step in range(300):
        times = np.full(200, NOON + 10_000 * step)
        times[7] += 1000 * HOUR
        engine.decide(ids(200, f"s{step}-"), times)
        sizes.append(len(engine.snapshot()))

    assert max(sizes[200:]) < 1.2 * max(sizes[:100])

from collections import Counter

import numpy as np
import pytest

from tests.engine.helpers import EVERY_POLICY, NOON, books, counted, engine_with, ids, play


@pytest.mark.parametrize("batch", [1, 10, 300])
def test_a_burst_before_any_feedback_is_spread_over_new_ads(batch):
    engine = engine_with("ABC", "ucb1")

    for names in ids(300).reshape(-1, batch):
        engine.decide(names, NOON)

    assert all(75 <= impressions <= 125 for impressions, _ in books(engine).values())


@pytest.mark.parametrize("policy", ["ucb1", "thompson", "con-cname", "random"])
def test_equal_ads_have_equal_chances(policy):
    shares = Counter()
    for seed in range(30):
        shares.update(engine_with("ABCD", policy, seed=seed).decide(ids(100), NOON).ad_id)

    assert [shares[ad] / 3000 for ad in "ABCD"] == pytest.approx([0.25] * 4, abs=0.04)


def test_the_floor_is_shared_by_the_eligible_ads_and_is_part_of_the_propensity():
    out = engine_with("ABCDE", "fixed:ad=A", floor=0.2).decide(ids(10_000), NOON, exclude=["E"])

    assert dict(zip(out.ad_id, out.propensity, strict=True)) == pytest.approx(
        {"A": 0.85, "B": 0.05, "C": 0.05, "D": 0.05}
    )
    assert np.mean(out.reason == "floor") == pytest.approx(0.2, abs=0.02)
    assert set(out.ad_id[out.reason == "policy"]) == {"A"}


@pytest.mark.parametrize("policy", EVERY_POLICY)
def test_an_ineligible_ad_is_never_chosen(policy):
    engine, luck = engine_with("ABCDEF", policy, floor=0.3), np.random.default_rng(2)
    play(engine, range(8))
    engine.upsert_ads([{"ad_id": "B", "active": False}])
    engine.remove_ads(["C"])
    pool = [*"ABCDEF", "unknown"]
    candidates = [None if luck.random() < 0.3 else list(luck.choice(pool, luck.integers(6))) for _ in range(1000)]
    exclude = [list(luck.choice(pool, luck.integers(4))) for _ in range(1000)]

    out = engine.decide(ids(1000), NOON + 8000, candidates=candidates, exclude=exclude)

    for ad_id, listed, barred in zip(out.ad_id, candidates, exclude, strict=True):
        eligible = set("ADEF").intersection(pool if listed is None else listed).difference(barred)
        assert ad_id in (eligible or {None})


@pytest.mark.parametrize("policy", EVERY_POLICY)
def test_an_empty_catalog_gives_an_explicit_no_ad_until_an_ad_is_added(policy):
    engine = engine_with([], policy)

    out = engine.decide("r1", NOON)
    assert (out.ad_id[0], out.propensity[0], out.reason[0]) == (None, 0, "no_eligible_ad")

    engine.upsert_ads([{"ad_id": "new"}])
    out = engine.decide("r2", NOON)
    assert (out.ad_id[0], out.propensity[0]) == ("new", pytest.approx(1))
    assert counted(engine) == {"requests": 2, "no_eligible_ad": 1}


def test_a_retry_gets_the_same_ad_and_counts_once():
    engine = engine_with("ABCDEFGH", "random")
    both = engine.decide(np.tile(ids(50), 2), NOON)

    later = engine.decide(ids(50), NOON + 60_000)

    assert list(both.ad_id[:50]) == list(both.ad_id[50:]) == list(later.ad_id)
    assert list(later.propensity) == list(both.propensity[:50])
    assert {*both.reason[50:], *later.reason} == {"retry"}
    assert counted(engine) == {"requests": 50, "retries": 100}
    assert sum(impressions for impressions, _ in books(engine).values()) == 50


@pytest.mark.parametrize("restored", [False, True])
def test_a_retry_of_a_request_that_got_no_ad_counts_once(restored):
    engine = engine_with("A")
    engine.decide(["none", "none", "late"], NOON, candidates=[[], [], None], expires_at=[None, None, NOON - 1])
    engine = type(engine).restore(engine.snapshot()) if restored else engine

    again = engine.decide(["none", "late"], NOON + 60_000, candidates=[[], None])

    assert list(again.ad_id) == [None, "A"]
    assert counted(engine) == {"requests": 2, "retries": 3, "no_eligible_ad": 1, "stale": 1}
    engine.decide("none", NOON + 60_001, candidates=[])
    assert counted(engine) == {"requests": 3, "retries": 3, "no_eligible_ad": 2, "stale": 1}


def test_a_retry_that_comes_too_late_for_its_ad_counts_once():
    engine = engine_with("A")
    engine.decide("r1", NOON)

    assert engine.decide("r1", NOON + 1000, expires_at=NOON).reason[0] == "stale"
    assert counted(engine) == {"requests": 1, "retries": 1}


def test_requests_that_got_no_ad_are_forgotten_in_time():
    engine = engine_with([])
    engine.decide(ids(5000), NOON)

    for minute in range(20, 30):
        engine.decide(f"later{minute}", NOON + 60_000 * minute)

    engine.decide(ids(5000), NOON)
    assert engine.totals()["retries"] == 0


def test_an_id_used_again_after_a_minute_is_a_new_request():
    engine = engine_with("A")
    engine.decide("r1", NOON)

    engine.decide("r1", NOON + 60_001)

    assert books(engine) == {"A": (2, 0)}


def test_a_stale_request_gets_no_ad_and_teaches_nothing():
    engine = engine_with("A")

    out = engine.decide(["old", "due", "open"], NOON, expires_at=[NOON - 1, NOON, None])
    engine.observe_clicks("old", NOON + 1000)

    assert list(out.ad_id) == [None, "A", "A"]
    assert (out.reason[0], out.propensity[0]) == ("stale", 0)
    assert books(engine) == {"A": (2, 0)}


def test_changing_the_returned_arrays_does_not_change_the_engine():
    engine = engine_with("AB", "random")
    out = engine.decide("r1", NOON)
    out.propensity[:] = 9

    assert engine.decide("r1", NOON).propensity[0] == pytest.approx(0.5)


@pytest.mark.parametrize("generator", [np.random.default_rng, lambda seed: np.random.default_rng(seed).spawn(1)[0]])
def test_draws_are_independent_of_a_numpy_generator_with_the_same_seed(generator):
    engine, rng = engine_with("AB", "random", floor=0.5, seed=7), generator(7)

    out = engine.decide(ids(20_000), NOON)

    assert abs(np.corrcoef(out.reason == "floor", rng.random(20_000))[0, 1]) < 0.03

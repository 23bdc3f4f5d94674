"""A logged propensity is the probability with which that ad was really drawn."""

import numpy as np
import pytest

from tests.engine.helpers import EVERY_POLICY, NOON, engine_with, ids, play

pytestmark = pytest.mark.parametrize("policy", EVERY_POLICY)


def assert_mean_is(expected, values):
    assert abs(values.mean() - expected) <= 4.5 * values.std() / np.sqrt(len(values)) + 1e-6


def test_frequencies_match_propensities_in_each_context(policy):
    engine, draws = engine_with("ABCDE", policy, floor=0.1), 30_000
    play(engine, range(12))
    geo = np.resize(["de", "fr", "new"], draws)

    out = engine.decide(ids(draws), NOON + 12_000, context={"geo": geo}, exclude=["E"])

    for place in set(geo):
        ads, propensities = out.ad_id[geo == place], out.propensity[geo == place]
        logged = {ad: np.unique(propensities[ads == ad]).item() for ad in "ABCD"}
        assert sum(logged.values()) == pytest.approx(1)
        for ad, propensity in logged.items():
            assert_mean_is(propensity, ads == ad)


def test_inverse_propensities_average_one_while_the_policy_learns(policy):
    decisions = play(engine_with("ABC", policy, floor=0.3), range(60), size=100)

    for ad in "ABC":
        assert_mean_is(1, np.array([(chosen == ad) / propensity for chosen, propensity, _ in decisions]))


def test_inverse_propensities_average_the_number_of_eligible_ads_in_a_large_catalog(policy):
    others = ids(3000, "ad")
    engine = engine_with([*"ABC", *others], policy, floor=0.3)
    play(engine, range(3))

    out = engine.decide(ids(5000), NOON + 3000, exclude=others[:300])

    assert not set(out.ad_id) & set(others[:300])
    assert_mean_is(2703, 1 / out.propensity)

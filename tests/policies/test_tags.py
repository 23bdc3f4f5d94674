"""Contextual policies on requests that have many values of one key."""

import numpy as np
import pytest

from tests.engine.helpers import NOON, engine_with, ids


def regret(policy, lift, seed):
    """Return the regret as a share of even rotation's. Each request has about 8 of 20 tags, and 2 lift each ad."""
    luck, engine, lost = np.random.default_rng(seed), engine_with(range(10), policy, seed=seed), np.zeros(2)
    base, log_lifts = 0.04 * luck.lognormal(0, 0.3, 10), np.log(lift) * np.eye(10).repeat(2, axis=0)
    for step in range(50):
        names, now, has = ids(500, f"{step}-"), NOON + 60_000 * step, luck.random((500, 20)) < 0.4
        rates = base * np.exp(has @ log_lifts)
        shown = engine.decide(names, now, tags={"topic": [row.nonzero()[0].tolist() for row in has]}).ad_id.astype(int)
        got = rates[np.arange(500), shown]
        engine.observe_clicks(names[luck.random(500) < got], now + 1000)
        lost += rates.max(axis=1).sum() - [got.sum(), rates.mean(axis=1).sum()]
    return lost[0] / lost[1]


@pytest.mark.parametrize(("policy", "lift", "most"), [("linucb", 2.5, 0.4), ("auto", 1, 0.22)])
def test_many_tags_of_one_key_are_learned_from_and_do_no_harm(policy, lift, most):
    assert np.mean([regret(policy, lift, seed) for seed in range(4)]) < most

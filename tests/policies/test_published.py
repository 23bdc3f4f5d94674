"""Published results, over fewer runs than the benchmark makes."""

import numpy as np
import pytest

from benchmarks.regret.published import auer_bound, regret_with_delay, regret_without_delay


def test_ucb1_stays_under_auers_bound():
    regret = regret_without_delay("ucb1", 200_000, seed=0)

    # Uniform choice would reach 18,000, twice the bound.
    assert regret[-1] < auer_bound(200_000)


def test_thompson_matches_chapelle_and_li():
    regret = np.mean([regret_without_delay("thompson", 100_000, seed) for seed in range(16)], axis=0)

    assert regret[[9_999, -1]] == pytest.approx([240, 325], rel=0.2)


def test_allowing_for_delay_halves_thompsons_regret():
    aware, unaware = (np.mean([regret_with_delay(aware, seed) for seed in range(60)]) for aware in (True, False))

    assert aware < unaware / 2

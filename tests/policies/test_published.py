"""Published results, over fewer runs than the benchmark makes."""

import numpy as np
import pytest

from benchmarks.regret.published import auer_bound, regret_with_delay, regret_without_delay, textbook_thompson


def test_ucb1_stays_under_auers_bound():
    regret = regret_without_delay("ucb1", 200_000, seed=0)

    # Uniform choice would reach 18,000, twice the bound.
    assert regret[-1] < auer_bound(200_000)


def test_thompson_matches_the_textbook_loop_on_chapelle_and_lis_ads():
    regret = np.mean([regret_without_delay("thompson", 10_000, seed)[-1] for seed in range(16)])

    assert regret == pytest.approx(textbook_thompson(10_000, 60).mean(), rel=0.2)
    assert regret < 240


def test_allowing_for_delay_halves_thompsons_regret():
    aware, unaware = (np.mean([regret_with_delay(aware, seed) for seed in range(100)]) for aware in (True, False))

    assert aware < unaware / 2

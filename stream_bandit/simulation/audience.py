"""Simulated users: who asks for an ad, who clicks, and how much later."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stream_bandit.columns.hashing import keys_of, mix, unit_interval
from stream_bandit.columns.kernel import Array

SAMPLE_RATES = {"bikes": 0.030, "books": 0.015, "coffee": 0.045, "hats": 0.020, "shoes": 0.080, "travel": 0.010}
_LOWEST_RATE, _HIGHEST_RATE = 0.005, 0.08
_CONTEXT = {"geo": ["de", "fr", "jp", "us"], "device": ["desktop", "phone", "tablet"]}
_USERS = 100_000


def sample_ad_ids(count: int) -> list[str]:
    return [*SAMPLE_RATES, *(f"ad-{number}" for number in range(len(SAMPLE_RATES) + 1, count + 1))][:count]


def true_rates(ad_ids: Sequence[str]) -> Array:
    """Return each ad's click rate. It follows from the ad's id alone, so that every run agrees on it."""
    spread = unit_interval(mix(keys_of(ad_ids)))
    drawn = _LOWEST_RATE * (_HIGHEST_RATE / _LOWEST_RATE) ** spread
    return np.array([SAMPLE_RATES.get(ad_id, rate) for ad_id, rate in zip(ad_ids, drawn.tolist(), strict=True)])


class Audience:
    def __init__(self, mean_delay_s: float, seed: int | None) -> None:
        self._mean_delay_s = mean_delay_s
        # The spawn key keeps these draws independent of a worker that was given the same seed.
        self._rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(1,)))

    def visit(self, count: int) -> list[dict[str, Any]]:
        """Return a user id and a context for each of `count` visits."""
        users = self._rng.integers(_USERS, size=count).tolist()
        columns = [self._rng.choice(values, count).tolist() for values in _CONTEXT.values()]
        return [
            {"user_id": f"user-{user}", "context": dict(zip(_CONTEXT, values, strict=True))}
            for user, *values in zip(users, *columns, strict=True)
        ]

    def react(self, ad_ids: Sequence[str]) -> tuple[Array, Array]:
        """Return the indexes of the impressions that are clicked, and each click's delay in seconds."""
        clicked = np.flatnonzero(self._rng.random(len(ad_ids)) < true_rates(ad_ids))
        return clicked, self._rng.exponential(self._mean_delay_s, len(clicked))

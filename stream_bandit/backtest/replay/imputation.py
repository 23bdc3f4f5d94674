"""Imputes the feedback for impressions that a candidate chose and the log does not hold.

Without it, a candidate would never learn about an ad that the log rarely shows. A policy that favours its least
tried ad would then choose that ad for ever, which it would not do live. Imputed feedback only teaches the
candidate: no estimate counts it.
"""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from stream_bandit.backtest.replay.steps import Step
from stream_bandit.columns.kernel import Array
from stream_bandit.engine import Core
from stream_bandit.evidence import CLICKS, EXPOSURE, TRIES


class RewardModel:
    """Each ad's click rate in the rows so far, shrunk toward the overall rate.

    The doubly robust estimate starts from this model, and imputed clicks are drawn from it.
    """

    _PRIOR_CLICKS = 5

    def __init__(self, ads: int) -> None:
        self._shown, self._clicks = np.zeros((2, ads + 1))

    def predict(self) -> tuple[float, Array]:
        """Return the overall click rate, and each ad's [ads + 1]. The last entry is for rows with no known ad."""
        overall = float(self._clicks.sum() / (self._shown.sum() + 1))
        prior_rows = self._PRIOR_CLICKS / max(overall, 1e-9)
        return overall, (self._clicks + overall * prior_rows) / (self._shown + prior_rows)

    def add(self, ad: Array, clicked: Array, sample_weight: Array) -> None:
        np.add.at(self._shown, ad, sample_weight)
        np.add.at(self._clicks, ad[clicked], sample_weight[clicked])


class _Waiting(NamedTuple):
    """A step whose imputed impressions have no outcome yet."""

    until: int  # When the step's last real click arrives.
    logged: Array
    clicked: Array
    sample_weight: Array
    ad_index: Array
    impressions: Array


class ImputedFeedback:
    """Adds evidence to a candidate's engine for the impressions that it chose and did not get from the log."""

    def __init__(self, core: Core, ad_keys: Array, rng: Generator) -> None:
        self._core, self._ad_keys, self._rng = core, ad_keys, rng
        self._model = RewardModel(len(ad_keys))
        self._missing = np.zeros(len(ad_keys), np.int64)  # This is negative if the log gave more than was chosen.
        self._waiting: deque[_Waiting] = deque()

    def impute(self, step: Step, chosen: Array, seen: Array) -> None:
        """Impute impressions now, and their clicks once the step's real clicks have arrived.

        `chosen` holds the ad indexes that the candidate drew in this step, and `seen` those that it learned from.
        """
        ads = len(self._missing)
        self._missing += np.bincount(chosen[chosen >= 0], minlength=ads) - np.bincount(seen, minlength=ads)
        ad_index = np.flatnonzero(self._missing > 0)
        impressions, self._missing[ad_index] = self._missing[ad_index], 0
        # Only each ad's totals are imputed. The effects of features are learned from real rows alone.
        sums = np.zeros((ads, 3))
        sums[ad_index, TRIES] = impressions

        now, clicked = int(step.requests.time[-1]), step.clicked
        until = int(step.click_time[clicked].max(initial=now))
        self._waiting.append(_Waiting(until, step.ad, clicked, step.sample_weight, ad_index, impressions))
        while self._waiting and self._waiting[0].until <= now:
            past = self._waiting.popleft()
            self._model.add(past.logged, past.clicked, past.sample_weight)
            clicks = self._rng.binomial(past.impressions, self._model.predict()[1][past.ad_index])
            sums[past.ad_index, EXPOSURE] += past.impressions
            sums[past.ad_index, CLICKS] += clicks
        if len(changed := np.flatnonzero(sums.any(axis=1))):
            self._core.add_evidence([{"ads/keys": self._ad_keys[changed], "ads/sums": sums[changed]}])

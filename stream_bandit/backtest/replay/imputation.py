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
from stream_bandit.columns.bundle import nest
from stream_bandit.columns.kernel import Array
from stream_bandit.engine import Core
from stream_bandit.evidence import CLICKS, EXPOSURE, TRIES, Ledger


class RewardModel:
    """Each ad's click rate in the rows so far, shrunk toward the overall one."""

    _PRIOR_CLICKS = 5

    def __init__(self, ads: int) -> None:
        self._shown, self._clicks = np.zeros((2, ads + 1))

    def predict(self) -> tuple[float, Array]:
        overall = float(self._clicks.sum() / (self._shown.sum() + 1))
        prior_rows = self._PRIOR_CLICKS / max(overall, 1e-9)
        return overall, (self._clicks + overall * prior_rows) / (self._shown + prior_rows)

    def add(self, ad: Array, clicked: Array) -> None:
        np.add.at(self._shown, ad, 1.0)
        np.add.at(self._clicks, ad[clicked], 1.0)


class _Waiting(NamedTuple):
    """A step whose made-up tries have no outcome yet."""

    until: int  # when its last real click arrives
    logged: Array
    clicked: Array
    slots: Array
    tries: Array


class ImputedFeedback:
    def __init__(self, core: Core, ad_keys: Array, rng: Generator) -> None:
        self._core, self._ad_keys, self._rng = core, ad_keys, rng
        self._model = RewardModel(len(ad_keys))
        self._owed = np.zeros(len(ad_keys), np.int64)  # Negative where it was given more rows than it chose.
        self._waiting: deque[_Waiting] = deque()

    def make_up(self, step: Step, chosen: Array, seen: Array) -> None:
        """`chosen` holds the slots that the candidate drew in this step, and `seen` those that it learned from."""
        ads = len(self._owed)
        self._owed += np.bincount(chosen[chosen >= 0], minlength=ads) - np.bincount(seen, minlength=ads)
        slots = np.flatnonzero(self._owed > 0)
        tries, self._owed[slots] = self._owed[slots], 0
        # Only each ad's totals are made up. What a context does to a rate is left for real rows to tell.
        imputed = Ledger()
        imputed.ads.add(self._ad_keys[slots], TRIES, tries.astype(float))

        now, clicked = int(step.requests.time[-1]), step.clicked
        self._waiting.append(_Waiting(int(step.click_time[clicked].max(initial=now)), step.ad, clicked, slots, tries))
        while self._waiting and self._waiting[0].until <= now:
            past = self._waiting.popleft()
            self._model.add(past.logged, past.clicked)
            clicks = self._rng.binomial(past.tries, self._model.predict()[1][past.slots])
            for column, amounts in ((EXPOSURE, past.tries), (CLICKS, clicks)):
                imputed.ads.add(self._ad_keys[past.slots], column, amounts.astype(float))
        if len(imputed.ads.keys):
            self._core.add_evidence([nest(ads=imputed.ads.take_changes())])

"""Makes up the tries that a candidate wanted and the log does not hold.

Without them it would never get to know an ad that the log rarely shows. A policy that favours what it has tried
least would then choose that ad for ever, which it would not do live. Made-up outcomes only teach the candidate:
no estimate counts them.
"""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from stream_bandit.backtest.reward_model import RewardModel
from stream_bandit.backtest.steps import Step
from stream_bandit.columns.kernel import Array
from stream_bandit.engine.bandit import Bandit
from stream_bandit.evidence import CLICKS, EXPOSURE, TRIES


class _Waiting(NamedTuple):
    """A step whose made-up tries have no outcome yet."""

    until: int  # when its last real click arrives
    logged: Array
    clicked: Array
    slots: Array
    tries: Array


class Shortfall:
    def __init__(self, bandit: Bandit, ads: int, rng: Generator) -> None:
        self._bandit, self._rng = bandit, rng
        self._model = RewardModel(ads)
        self._owed = np.zeros(ads, np.int64)  # by slot; negative where chance has given it more rows than it chose
        self._waiting: deque[_Waiting] = deque()

    def make_up(self, step: Step, chosen: Array, seen: Array) -> None:
        """`chosen` holds the slots that the candidate drew in this step, and `seen` those that it learned from."""
        ads = len(self._owed)
        self._owed += np.bincount(chosen[chosen >= 0], minlength=ads) - np.bincount(seen, minlength=ads)
        slots = np.flatnonzero(self._owed > 0)
        tries, self._owed[slots] = self._owed[slots], 0
        self._teach(TRIES, slots, tries)
        self._bandit.schedule.count_tries(int(tries.sum()))

        now, clicked = int(step.requests.time[-1]), step.clicked
        self._waiting.append(_Waiting(int(step.click_time[clicked].max(initial=now)), step.ad, clicked, slots, tries))
        while self._waiting and self._waiting[0].until <= now:
            self._settle(self._waiting.popleft())

    def _settle(self, step: _Waiting) -> None:
        self._model.add(step.logged, step.clicked)
        clicks = self._rng.binomial(step.tries, self._model.predict()[1][step.slots])
        self._teach(EXPOSURE, step.slots, step.tries)
        self._teach(CLICKS, step.slots, clicks)
        self._bandit.schedule.count_clicks(int(clicks.sum()))

    def _teach(self, column: int, slots: Array, amounts: Array) -> None:
        # Only each ad's totals: what a context does to a rate is left for real rows to tell.
        self._bandit.ledger.ads.add(self._bandit.catalog.index.keys[slots], column, amounts.astype(np.float64))

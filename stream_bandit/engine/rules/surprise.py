"""Compares each account's latest clicks with those predicted, so that it reserves more when its rate is in doubt."""

from typing import Final

import numpy as np

from stream_bandit.columns.kernel import Array
from stream_bandit.engine.outcomes.accounts import CLICK_COST, EXPOSED_COST
from stream_bandit.engine.rules.budgets import Budgets
from stream_bandit.engine.state import State
from stream_bandit.evidence import Tally

_RECENT_CLICKS = 20
_LEAST_EXPECTED = 0.1  # So an ad with no record reserves for ten times its predicted rate.


class Surprise:
    scope: Final = "snapshot_only"

    def __init__(self) -> None:
        # For each account: the cost of its clicks and of those predicted as last seen, and both as recent clicks.
        self._seen = Tally(4)

    def factors(self, budgets: Budgets, sums: Array) -> Array:
        """Return what to multiply each account's predicted rates by, given its all-time sums. It is at least 1."""
        if len(self._seen.keys) > 2 * len(budgets.keys):
            self._seen.keep(np.flatnonzero(np.isin(self._seen.keys, budgets.keys)))
        rows, totals = self._seen.rows(budgets.keys), sums[:, [CLICK_COST, EXPOSED_COST]]
        seen = self._seen.sums[rows]
        recent = (seen[:, 2:] + (totals - seen[:, :2]) / budgets.highest_click_price.clip(1)[:, None]).clip(0)
        recent /= np.maximum(recent.max(axis=1, keepdims=True) / _RECENT_CLICKS, 1)
        # Exposure is entered in steps. Clicks that come in between are not compared with it until it has caught up.
        has_aged = totals[:, 1] != seen[:, 1]
        self._seen.sums[rows[has_aged]] = np.hstack([totals, recent])[has_aged]
        clicks, expected = self._seen.sums[rows, 2:].T
        factors: Array = np.maximum((clicks + np.sqrt(clicks) + 1) / (expected + _LEAST_EXPECTED), 1)
        return factors

    def save(self, changes_only: bool) -> State:
        return self._seen.save()

    def load(self, state: State) -> None:
        self._seen.add_rows(state["keys"], state["sums"])

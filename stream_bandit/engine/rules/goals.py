"""Follows how long each impression goal has been behind its plan, to put it first and to say if it will be missed.

While a goal is behind, its ads take every request that they can win. So what it delivers then, against what an even
plan asks for, shows whether the traffic is enough.
"""

from typing import Any, Final

import numpy as np

from stream_bandit.columns.kernel import Array
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.outcomes.accounts import GOAL
from stream_bandit.engine.rules.budgets import Budgets
from stream_bandit.engine.rules.pacing import Pace
from stream_bandit.engine.rules.supply import Supply
from stream_bandit.engine.state import State
from stream_bandit.evidence import Tally

_OVERDUE_MS = 300_000
_MOST_OVERDUE = 64  # Only so many ads are put first, since each decision names them.
# A goal is judged once an even plan has asked for this many impressions, and for this share of those that are left.
_LEAST_ASKED, _LEAST_ASKED_SHARE = 20, 0.02
# The columns for each goal: when it was last on its plan and what it had delivered then; the same when it was last
# looked at; the supply in between, and after; and its `Pace.short_of_half`.
_SINCE, _DELIVERED_THEN, _SEEN_AT, _DELIVERED, _PAST_SUPPLY, _LATER_SUPPLY, _SHORT_OF_HALF = range(7)


class Goals:
    scope: Final = "per_worker"

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._goals = catalog, Tally(7)

    def update(self, budgets: Budgets, pace: Pace, supply: Supply, now: int) -> Array:
        """Note where the goals stand, and return the active indexes of the ads that are overdue."""
        own = np.flatnonzero(budgets.plans.limit == GOAL)
        account, _, goal, ends = (column[own] for column in budgets.plans)
        keys, delivered = budgets.keys[account], pace.used[own]
        if len(self._goals.keys) > len(keys):
            self._goals.keep(np.flatnonzero(np.isin(self._goals.keys, keys)))
        if not len(own):
            return np.empty(0, np.int32)
        is_new = self._goals.index.find(keys) < 0
        rows = self._goals.rows(keys)
        state = self._goals.sums[rows]
        seen, reached, last = supply.until(account, np.stack([state[:, _SEEN_AT], np.full(len(own), now), ends]))
        state[:, _PAST_SUPPLY] += reached - seen  # Times that go back and forth cancel out.
        state[:, _LATER_SUPPLY] = last - reached
        state[:, _SEEN_AT], state[:, _DELIVERED], state[:, _SHORT_OF_HALF] = now, delivered, pace.short_of_half[own]
        is_running = (budgets.starts[account] <= now) & (now < ends) & (delivered < goal) & (state[:, _SINCE] <= now)
        self._goals.sums[rows] = state
        self._set_on_plan(rows[is_new | ~is_running])

        behind_ms = np.zeros(len(budgets.keys))
        behind_ms[account] = (now - self._goals.sums[rows, _SINCE]) * (pace.room[own] > 0)
        ads = np.flatnonzero(behind_ms[budgets.account] > _OVERDUE_MS)
        ads = ads[np.argsort(-behind_ms[budgets.account[ads]], kind="stable")[:_MOST_OVERDUE]]
        overdue: Array = budgets.active_indexes[np.sort(ads)].astype(np.int32)
        return overdue

    def note_progress(self, budgets: Budgets, is_ahead: Array, won: Array) -> None:
        """Mark the goals that have caught up, given the impressions that each account has `won` since `update`."""
        accounts = np.flatnonzero(is_ahead & (budgets.goal < np.inf))
        rows = self._goals.index.find(budgets.keys[accounts])
        state, won = self._goals.sums[rows[rows >= 0]], won[accounts[rows >= 0]]
        # Luck can put an overdue goal ahead early in an hour, so it must also have had half of the hour's allotment.
        # An hour with no allotment says nothing, since every goal is then ahead.
        was_on_time = (state[:, _SEEN_AT] - state[:, _SINCE] <= _OVERDUE_MS) & (state[:, _SHORT_OF_HALF] < np.inf)
        self._set_on_plan(rows[rows >= 0][was_on_time | (won >= state[:, _SHORT_OF_HALF])])

    def at_risk(self, budgets: Budgets) -> list[dict[str, Any]]:
        """Return the goals that will be missed if they go on as they have, with a forecast for each."""
        own = np.flatnonzero(budgets.plans.limit == GOAL)
        account, _, goal, ends = (column[own] for column in budgets.plans)
        since, then, seen_at, delivered, past, later, _ = self._goals.get(budgets.keys[account]).T
        left, won, past = goal - delivered, (delivered - then).clip(0), past.clip(1e-12)
        asked = (goal - then).clip(0) * past / (past + later.clip(0))
        is_judged = (seen_at - since > _OVERDUE_MS) & (asked >= np.maximum(_LEAST_ASKED, _LEAST_ASKED_SHARE * left))
        forecast, found = delivered + won * later / past, []
        for row in np.flatnonzero(is_judged & (left > 0) & (won + 4 * np.sqrt(asked) < asked)):
            first = budgets.members.values[budgets.members.offsets[account[row]]]
            ad = self._catalog.ads[self._catalog.ids[budgets.ad_indexes[first]]]
            name = {"campaign_id": ad.campaign_id, "ad_id": None if ad.campaign_id else ad.ad_id}
            figures = {"impression_goal": goal, "ends_at": ends, "delivered": delivered, "forecast": forecast}
            found.append(name | {figure: round(values[row]) for figure, values in figures.items()})
        return found

    def save(self, changes_only: bool) -> State:
        return self._goals.save()

    def load(self, state: State) -> None:
        self._goals.add_rows(state["keys"], state["sums"])

    def _set_on_plan(self, rows: Array) -> None:
        state = self._goals.sums
        state[rows, _SINCE], state[rows, _DELIVERED_THEN] = state[rows, _SEEN_AT], state[rows, _DELIVERED]
        state[rows, _PAST_SUPPLY] = 0

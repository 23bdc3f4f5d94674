"""Works out the allowance: the least of what the limits, this worker's lease and the hour's plan have left."""

from collections import Counter

import numpy as np

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.engine.join import Join
from stream_bandit.engine.rules.accounts import AT_STAKE, SHOWN_COST, sums_of
from stream_bandit.engine.rules.allowance import Allowance
from stream_bandit.engine.rules.budgets import DAILY, Budgets, Outlook, Standing
from stream_bandit.engine.rules.days import Days, Hour
from stream_bandit.engine.rules.lease import Lease
from stream_bandit.engine.rules.pacing import Pacing
from stream_bandit.engine.rules.periods import HOUR_SPEND, is_forgotten
from stream_bandit.engine.rules.traffic import Traffic
from stream_bandit.evidence import CLICKS, EXPOSURE, Ledger


class Treasury:
    def __init__(self, ledger: Ledger, join: Join, days: Days, counts: Counter[str]) -> None:
        self._ledger, self._join, self._days, self._counts = ledger, join, days, counts
        self.traffic = Traffic(ledger, days)
        self.pacing = Pacing(self.traffic)
        self.lease: Lease | None = None  # None where this engine is alone, and all of each limit is its own
        self._allowance: Allowance | None = None

    def outlook(self) -> Outlook:
        """The usual rate starts at 1, so that nothing is overspent before any is known."""
        maturity = self._join.delays.maturity(self._join.clicks_through)
        sums = self._ledger.ads.sums
        clicks, exposure = max(sums[:, CLICKS].sum(), 0), max(sums[:, EXPOSURE].sum(), 0)
        return Outlook(min(1.0, (clicks + 1) / (exposure * maturity + 1)), maturity)

    def allowance(self, budgets: Budgets, hour: Hour, now: int) -> Allowance:
        """All decisions that were taken from the last one must be in the ledger by now."""
        moment, last = (now, self._join.clicks_through, self._counts["clicks"]), self._allowance
        if last and last.budgets is budgets and last.hour_start == hour.start and not last.is_stale(*moment):
            return last
        self.recall()
        standing = budgets.standing(sums_of(self._ledger, budgets.keys, [hour.day], [hour.start]), self.outlook())
        room = np.column_stack([budgets.room(standing, 1), self._pace(budgets, standing, hour, now)])
        if is_forgotten(self._ledger, hour.day):
            room[budgets.paced, DAILY] = 0
        if self.lease:
            self.lease.bound(room[:, : DAILY + 1], budgets, hour.day, standing.price)
        self._allowance = Allowance.fresh(
            budgets, room, standing.price, budgets.left(standing, 1), (hour.start, *moment)
        )
        return self._allowance

    def recall(self) -> None:
        """End the allowance. Call this when the lease is to change, or spending is entered by another way."""
        allowance, self._allowance = self._allowance, None
        if allowance and self.lease:
            self.lease.spend(allowance.budgets, self._days.at(allowance.hour_start), allowance.taken)

    def state(self, budgets: Budgets) -> Arrays:
        """The allowance, if it is for these budgets."""
        return self._allowance.state if self._allowance and self._allowance.budgets is budgets else {}

    def load(self, budgets: Budgets, state: Arrays) -> None:
        self._allowance = Allowance(budgets, state)

    def _pace(self, budgets: Budgets, standing: Standing, hour: Hour, now: int) -> Array:
        room = np.full(len(budgets.keys), np.inf)
        if len(budgets.paced):
            share, unseen = self.lease.share if self.lease else 1, np.zeros(len(room))
            if share < 1:
                # Other workers' spending is seen a checkpoint late. Until then they are taken to keep step with this.
                own = HOUR_SPEND.tally(self._ledger, hour.start).unshared(budgets.keys)
                unseen = (own[:, SHOWN_COST] + own[:, AT_STAKE] * standing.rate).clip(0) * (1 / share - 1)
            room[budgets.paced] = share * self.pacing.room(budgets, standing, unseen, hour, now)
        return room

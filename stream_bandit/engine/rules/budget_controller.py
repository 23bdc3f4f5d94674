"""Works out the headroom of limited ads: the least that their limits, this worker's lease and pacing leave."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Final, NamedTuple

import numpy as np

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.engine.event_time import EventTime
from stream_bandit.engine.join.delay import DelayCurve
from stream_bandit.engine.outcomes.billing import AT_STAKE, RESERVED_COST, account_sums
from stream_bandit.engine.periods import HOUR_SPEND, Calendar, Hour, is_forgotten
from stream_bandit.engine.rules.budgets import DAILY, Budgets, ClickForecast, Usage
from stream_bandit.engine.rules.headroom import Headroom
from stream_bandit.engine.rules.lease import Lease, LeaseClaim
from stream_bandit.engine.rules.pacing import Pacing
from stream_bandit.engine.rules.rulebook import Rulebook
from stream_bandit.engine.state import State
from stream_bandit.evidence import CLICKS, EXPOSURE, Ledger


class LeaseStatus(NamedTuple):
    """Why a worker may want its next checkpoint, and with it a new lease, sooner than usual."""

    has_new_limits: bool  # The catalog's limits are not those of the last claim. Other workers wait for the next.
    ran_out: bool  # Only the lease has kept an ad from serving.
    is_missing: bool  # There is no lease at all for the time that was asked about.


class BudgetController:
    scope: Final = "snapshot_only"

    def __init__(
        self,
        rules: Callable[[], Rulebook | None],
        ledger: Ledger,
        pacing: Pacing,
        time: EventTime,
        delays: DelayCurve,
        calendar: Calendar,
        counts: Counter[str],
        needs_lease: bool,
    ) -> None:
        """`rules` returns those of the current catalog. An engine that needs no lease has all of each limit."""
        self._rules, self._ledger, self._pacing, self._time = rules, ledger, pacing, time
        self._delays, self._calendar, self._counts = delays, calendar, counts
        self._lease = Lease() if needs_lease else None
        self._headroom: Headroom | None = None

    def headroom(self, hour: Hour, now: int) -> Headroom:
        """Return the current headroom. Every decision that was taken from the last one must have been billed."""
        rules, last = self._rules(), self._headroom
        assert rules is not None
        budgets, moment = rules.budgets, (now, self._time.watermark, self._counts["clicks"])
        if last and last.budgets is budgets and last.hour_start == hour.start and not last.is_stale(*moment):
            return last
        self.reset_headroom()
        usage = budgets.usage(account_sums(self._ledger, budgets.keys, [hour.day], [hour.start]), self._forecast())
        room = np.column_stack([budgets.room(usage, 1), self._paced_room(budgets, usage, hour, now)])
        if is_forgotten(self._ledger, hour.day):
            room[budgets.paced, DAILY] = 0
        if self._lease:
            self._lease.bound(room[:, : DAILY + 1], budgets, hour.day, usage.expected_cost)
        left = budgets.left(usage, 1)
        self._headroom = Headroom.fresh(budgets, room, usage.expected_cost, left, (hour.start, *moment))
        return self._headroom

    def reset_headroom(self) -> None:
        """Call this before the lease changes, and when spending has been entered without being drawn here."""
        headroom, self._headroom = self._headroom, None
        if headroom and self._lease:
            self._lease.spend(headroom.budgets, self._calendar.day_at(headroom.hour_start), headroom.taken)

    def lease_status(self, request_time: int | None) -> LeaseStatus:
        """With a `request_time`, the next claim also asks for that day."""
        budgets, lease, is_missing = self._budgets(), self._lease, False
        assert lease is not None
        if budgets and request_time is not None:
            lease.days.add(day := self._calendar.day_at(request_time))
            is_missing = day not in lease.granted_days and not (lease.granted_days and not len(budgets.paced))
        if budgets and lease.budgets and budgets.has_limits_of(lease.budgets):
            lease.budgets = budgets  # The next comparison is then quick.
        return LeaseStatus(budgets is not lease.budgets, lease.ran_out, is_missing)

    def claim_lease(self, share: float, times: Iterable[int]) -> LeaseClaim | None:
        """Ask for this share of what is left on the days of these times. Call it as the ledger's changes are saved."""
        self.reset_headroom()
        if self._lease is None or (budgets := self._budgets()) is None:
            self.revoke_lease()
            return None
        days = {self._calendar.day_at(time) for time in (*times, self._time.now)}
        return self._lease.claim(budgets, self._ledger, days, self._forecast(), share)

    def extend_lease(self, claim: LeaseClaim, grant: Arrays) -> None:
        self.reset_headroom()
        if self._lease:
            self._lease.extend(claim, grant)

    def revoke_lease(self) -> None:
        self.reset_headroom()
        self._lease = self._lease and Lease()

    def save(self, changes_only: bool) -> State:
        rules, headroom = self._rules(), self._headroom
        return headroom.state if rules and headroom and headroom.budgets is rules.budgets else {}

    def load(self, state: State) -> None:
        if rules := self._rules():
            self._headroom = Headroom(rules.budgets, state)

    def _budgets(self) -> Budgets | None:
        rules = self._rules()
        return rules.budgets if rules and len(rules.budgets.keys) else None

    def _forecast(self) -> ClickForecast:
        """The usual click rate starts at 1, so that nothing is overspent before any rate is known."""
        maturity, sums = self._delays.maturity(self._time.watermark), self._ledger.ads.sums
        clicks, exposure = max(sums[:, CLICKS].sum(), 0), max(sums[:, EXPOSURE].sum(), 0)
        return ClickForecast(min(1.0, (clicks + 1) / (exposure * maturity + 1)), maturity)

    def _paced_room(self, budgets: Budgets, usage: Usage, hour: Hour, now: int) -> Array:
        room = np.full(len(budgets.keys), np.inf)
        if len(budgets.paced):
            share, unseen = self._lease.share if self._lease else 1, np.zeros(len(room))
            if share < 1:
                # Other workers' spending is seen a checkpoint late. Until then it is taken to keep step with ours.
                own = HOUR_SPEND.tally(self._ledger, hour.start).unshared(budgets.keys)
                unseen = (own[:, RESERVED_COST] + own[:, AT_STAKE] * usage.click_rate).clip(0) * (1 / share - 1)
            room[budgets.paced] = share * self._pacing.room(budgets, usage, unseen, hour, now)
        return room

"""Works out the headroom of limited ads: the least that their limits, this worker's lease and pacing leave."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Final, NamedTuple

import numpy as np

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.event_time import EventTime
from stream_bandit.engine.join.join import Join
from stream_bandit.engine.outcomes.accounts import DAILY, GOAL, PREDICTED_COST, RESERVED, RESERVED_COST, account_sums
from stream_bandit.engine.outcomes.predictor import Predictor
from stream_bandit.engine.periods import HOUR_SPEND, Calendar, Hour, is_forgotten
from stream_bandit.engine.rules.budgets import Budgets, Forecast, Usage
from stream_bandit.engine.rules.goals import Goals
from stream_bandit.engine.rules.headroom import Headroom
from stream_bandit.engine.rules.lease import Lease, LeaseClaim
from stream_bandit.engine.rules.pacing import Pacing
from stream_bandit.engine.rules.rulebook import Rulebook
from stream_bandit.engine.rules.supply import SupplyForecaster
from stream_bandit.engine.rules.surprise import Surprise
from stream_bandit.engine.rules.traffic import Traffic
from stream_bandit.engine.state import State
from stream_bandit.evidence import Ledger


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
        catalog: Catalog,
        ledger: Ledger,
        traffic: Traffic,
        predictor: Predictor,
        time: EventTime,
        join: Join,
        calendar: Calendar,
        counts: Counter[str],
        needs_lease: bool,
    ) -> None:
        """`rules` returns those of the current catalog. An engine that needs no lease has all of each limit."""
        self._rules, self._ledger, self._predictor, self._time = rules, ledger, predictor, time
        self._join, self._calendar, self._counts = join, calendar, counts
        self._forecaster = SupplyForecaster(catalog, ledger, traffic)
        self.pacing, self.goals, self.surprise = Pacing(), Goals(catalog), Surprise()  # Each has state of its own.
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
        sums = account_sums(self._ledger, budgets.keys, [hour.day], [hour.start])
        usage = budgets.usage(sums, forecast := self._forecast(budgets, sums[:, 0]))
        paced_room, overdue = self._pace(budgets, usage, forecast.surprise, hour, now)
        room = np.hstack([budgets.room(usage, 1), paced_room])
        if is_forgotten(self._ledger, hour.day):
            room[budgets.daily, DAILY] = 0
        if self._lease:
            self._lease.bound(room[:, : DAILY + 1], budgets, hour.day, usage.expected_cost)
        left, costs = budgets.left(usage, 1), {"price": usage.expected_cost, "surprise": forecast.surprise}
        self._headroom = Headroom.fresh(budgets, room, left, costs, overdue, (hour.start, *moment))
        return self._headroom

    def reset_headroom(self) -> None:
        """Call this before the lease changes, and when spending has been entered without being drawn here."""
        headroom, self._headroom = self._headroom, None
        if headroom is None:
            return
        budgets, hour = headroom.budgets, self._calendar.hour_at(headroom.hour_start)
        if self._lease:
            self._lease.spend(budgets, hour.day, headroom.taken)
        if len(budgets.plans.account):
            self._forecaster.count_wins(headroom, hour)
            self.goals.note_progress(budgets, headroom.is_ahead, headroom.taken[:, 0])

    def goals_at_risk(self) -> list[dict[str, Any]]:
        return self.goals.at_risk(budgets) if (budgets := self._budgets()) else []

    def lease_status(self, request_time: int | None) -> LeaseStatus:
        """With a `request_time`, the next claim also asks for that day."""
        budgets, lease, is_missing = self._budgets(), self._lease, False
        assert lease is not None
        if budgets and request_time is not None:
            lease.days.add(day := self._calendar.day_at(request_time))
            is_missing = day not in lease.granted_days and not (lease.granted_days and not len(budgets.daily))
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
        forecast = self._forecast(budgets, account_sums(self._ledger, budgets.keys, [])[:, 0])
        return self._lease.claim(budgets, self._ledger, days, forecast, share)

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

    def _forecast(self, budgets: Budgets, sums: Array) -> Forecast:
        """Return what to assume about the clicks and renders to come, given the accounts' all-time sums."""
        rates, surprise = np.zeros(len(budgets.account)), np.ones(len(budgets.keys))
        if budgets.has_cpc:
            rates = self._predictor.cautious_rates(budgets.ad_indexes) * (budgets.click_price > 0)
            # No rate can be above 1.
            surprise = np.minimum(self.surprise.factors(budgets, sums), 1 / budgets.highest(rates, 1e-9))
        maturity = self._join.delays.maturity(self._time.watermark)
        return Forecast(rates, surprise, maturity, self._join.renders_have_stopped())

    def _pace(self, budgets: Budgets, usage: Usage, surprise: Array, hour: Hour, now: int) -> tuple[Array, Array]:
        """Return the money and the impressions that pacing allows each account, and the ads that are overdue."""
        room, plans = np.full((len(budgets.keys), 2), np.inf), budgets.plans
        if not len(plans.account):
            return room, np.empty(0, np.int32)
        share, unseen = self._lease.share if self._lease else 1, np.zeros(room.shape)
        if share < 1:
            # Other workers' spending is seen a checkpoint late. Until then it is taken to keep step with ours.
            own = HOUR_SPEND.tally(self._ledger, hour.start).unshared(budgets.keys)
            money = own[:, RESERVED_COST] + own[:, PREDICTED_COST] * surprise
            unseen = np.column_stack([own[:, RESERVED], money]).clip(0) * (1 / share - 1)
        supply = self._forecaster.supply(budgets, hour)
        pace = self.pacing.pace(budgets, usage, unseen, supply, now)
        np.minimum.at(room, (plans.account, (plans.limit == GOAL).astype(np.int64)), share * pace.room)
        return room, self.goals.update(budgets, pace, supply, now)

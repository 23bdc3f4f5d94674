"""When a tenure needs a new lease on the ads' limits. Each checkpoint brings one."""

import numpy as np

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.engine.bandit import Bandit
from stream_bandit.engine.rules.budgets import DAILY, Budgets
from stream_bandit.engine.rules.lease import Lease, LeaseClaim
from stream_bandit.service.broker import Clock

_PATIENCE_MS = 500  # Requests wait this long for a first lease. Then they go on without the limited ads.
_REFILL_MS = 500
_AHEAD_MS = 3_600_000  # Tomorrow's budgets are leased this long before midnight.


class AwaitingLease(Exception):
    """The batch should be offered again in a moment."""


class Leasing:
    def __init__(self, bandit: Bandit, clock: Clock) -> None:
        self._bandit, self._clock = bandit, clock
        self._lease = bandit.gate.lease = Lease()
        self._leased: Budgets | None = None
        self._leased_days: set[int] = set()
        self._waiting_since: int | None = None
        self._claimed_at = clock.elapsed_ms()

    def require(self, times: Array) -> None:
        """Raise if requests of these times would miss an ad only because no lease has been asked for yet."""
        if (budgets := self._budgets()) is None or not len(times):
            return
        day = self._bandit.gate.days.at(int(times[len(times) // 2]))
        self._lease.days.add(day)
        covers_day = day in self._leased_days or np.isinf(budgets.limits[:, DAILY]).all()
        if covers_day and self._leased is not None and budgets.has_limits_of(self._leased):
            return
        if self._waiting_since is None:
            self._waiting_since = self._clock.elapsed_ms()
        if self.holds_requests():
            raise AwaitingLease

    def holds_requests(self) -> bool:
        return self._waiting_since is not None and self._clock.elapsed_ms() - self._waiting_since < _PATIENCE_MS

    def is_urgent(self) -> bool:
        refill = self._lease.ran_out and self._clock.elapsed_ms() - self._claimed_at >= _REFILL_MS
        return refill or self._waiting_since is not None

    def claim(self, share: float) -> LeaseClaim | None:
        """Call this as a checkpoint is captured. `share` is this worker's part of the shards."""
        gate, now = self._bandit.gate, self._clock.now_ms()
        self._claimed_at = self._clock.elapsed_ms()
        if (budgets := self._budgets()) is None:
            self._lease = gate.lease = Lease()
            self._leased = self._waiting_since = None
            return None
        moments = (now, now + _AHEAD_MS, self._bandit.clock.now)
        return self._lease.claim(budgets, self._bandit.ledger, set(map(gate.days.at, moments)), gate.outlook(), share)

    def is_worth_storing(self, claim: LeaseClaim | None) -> bool:
        return claim is not None and (claim.differs or self._waiting_since is not None)

    def granted(self, claim: LeaseClaim, lease: Arrays) -> None:
        self._lease.extend(claim, lease)
        self._leased, self._leased_days, self._waiting_since = claim.budgets, set(claim.days), None

    def _budgets(self) -> Budgets | None:
        rules = self._bandit.current_chooser().rules
        return rules.budgets if rules and len(rules.budgets.keys) else None

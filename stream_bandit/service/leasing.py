"""When a tenure needs a new lease on the ads' limits, and when it must give one up. Each checkpoint brings one."""

import numpy as np

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.engine.bandit import Bandit
from stream_bandit.engine.rules.budgets import Budgets
from stream_bandit.engine.rules.lease import Lease, LeaseClaim
from stream_bandit.service.broker import Clock

_PATIENCE_MS = 500  # Requests wait this long for a first lease. Then they go on without the limited ads.
_REFILL_MS = 500
_RETRY_MS = 50  # at first, while another worker has yet to hear of a limit
_AHEAD_MS = 3_600_000  # Tomorrow's budgets are leased this long before midnight.
_FROZEN_MS = 3000  # half the time after which the group gives a silent worker's shards away


class AwaitingLease(Exception):
    """The batch should be offered again in a moment."""


class Leasing:
    def __init__(self, bandit: Bandit, clock: Clock) -> None:
        self._bandit, self._treasury, self._clock = bandit, bandit.gate.treasury, clock
        self._claimed_at, self._awake_at = clock.elapsed_ms(), clock.now_ms()
        self.void()

    def void(self) -> None:
        """Stop serving limited ads. The shards may have other owners, and only a later checkpoint can tell."""
        self._treasury.recall()
        self._lease = self._treasury.lease = Lease()
        self._claim: LeaseClaim | None = None
        self._claimed: Budgets | None = None
        self._is_news = False  # whether the last claim was for other limits than the one before
        self._leased_days: set[int] = set()
        self._waiting_since: int | None = None
        self._retry_ms = 0  # 0 unless the last grant had to leave some limit out

    def require(self, times: Array) -> None:
        """Raise if requests of these times would miss ads only because there is no lease at all for them yet."""
        self._notice_freeze()
        if (budgets := self._budgets()) is None or not len(times):
            return
        day = self._bandit.gate.days.at(times.item(len(times) // 2))
        self._lease.days.add(day)
        if day in self._leased_days or (self._leased_days and not len(budgets.paced)):
            return
        if self._waiting_since is None:
            self._waiting_since = self._clock.elapsed_ms()
        if self.holds_requests():
            raise AwaitingLease

    def holds_requests(self) -> bool:
        return self._waiting_since is not None and self._clock.elapsed_ms() - self._waiting_since < _PATIENCE_MS

    def is_urgent(self) -> bool:
        """Call this at every step. Even an idle worker reports new limits at once, since the others wait for that."""
        self._notice_freeze()
        if self._has_new_limits():
            return True
        since = self._clock.elapsed_ms() - self._claimed_at
        if self._retry_ms:
            return since >= self._retry_ms
        return self._waiting_since is not None or (self._lease.ran_out and since >= _REFILL_MS)

    def claim(self, share: float) -> LeaseClaim | None:
        """Call this as a checkpoint is captured. `share` is this worker's part of the shards."""
        is_news, budgets, now = self._has_new_limits(), self._budgets(), self._clock.now_ms()
        if budgets is None:
            self.void()
        else:
            self._treasury.recall()
            self._lease.share = share
            days = set(map(self._bandit.gate.days.at, (now, now + _AHEAD_MS, self._bandit.clock.now)))
            self._claim = self._lease.claim(budgets, self._bandit.ledger, days, self._treasury.outlook())
        self._claimed_at, self._claimed, self._is_news = self._clock.elapsed_ms(), budgets, is_news
        return self._claim

    def is_worth_storing(self, claim: LeaseClaim | None) -> bool:
        is_awaited = self._is_news or self._waiting_since is not None or self._retry_ms > 0
        return is_awaited or (claim is not None and claim.differs)

    def granted(self, claim: LeaseClaim, lease: Arrays) -> None:
        self._notice_freeze()
        if claim is not self._claim:
            return
        self._treasury.recall()
        self._lease.extend(claim, lease)
        self._retry_ms = min(max(2 * self._retry_ms, _RETRY_MS), _REFILL_MS) if lease["is_early"] else 0
        if not self._retry_ms or np.any(lease["amounts"]):
            self._leased_days, self._waiting_since = set(claim.days), None

    def _notice_freeze(self) -> None:
        # By the wall clock, since the other stands still while a machine is suspended.
        before, self._awake_at = self._awake_at, self._clock.now_ms()
        if abs(self._awake_at - before) >= _FROZEN_MS and self._claimed:
            self.void()

    def _has_new_limits(self) -> bool:
        budgets = self._budgets()
        if budgets and self._claimed and budgets.has_limits_of(self._claimed):
            self._claimed = budgets  # The next comparison is then quick.
        return budgets is not self._claimed

    def _budgets(self) -> Budgets | None:
        rules = self._bandit.current_chooser().rules if self._bandit.catalog.ruled else None
        return rules.budgets if rules and len(rules.budgets.keys) else None

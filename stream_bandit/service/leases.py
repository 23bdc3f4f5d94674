"""Decides when a worker needs a new lease, and when it must give one up.

A lease is the part of each ad's budget and impression limit that one worker may use. Each checkpoint brings a new one.
"""

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.engine import Core, LeaseClaim
from stream_bandit.timing import Clock

_FIRST_LEASE_WAIT_MS = 500  # Requests wait this long for a first lease. Then they go on without the limited ads.
_REFILL_MS = 500
_RETRY_MS = 50  # The first wait before asking again, while another worker has yet to hear of a limit.
_AHEAD_MS = 3_600_000  # Tomorrow's budgets are leased this long before midnight.
_FROZEN_MS = 3000  # This is half the time after which the group gives a silent worker's shards away.


class AwaitingLease(Exception):
    """The batch must wait for a lease, and should be handled again in a moment."""


class LeaseTimer:
    def __init__(self, core: Core, clock: Clock) -> None:
        self._core, self._clock = core, clock
        self._claimed_at, self._awake_at = clock.elapsed_ms(), clock.now_ms()
        self.revoke()

    def revoke(self) -> None:
        """Stop serving limited ads. The shards may have other owners, and only a later checkpoint can tell."""
        self._core.revoke_lease()
        self._claim: LeaseClaim | None = None
        self._waiting_since: int | None = None
        self._retry_ms = 0  # This is 0 unless the last grant had to leave some limit out.

    def require(self, times: Array) -> None:
        """Raise AwaitingLease if requests of these times would miss ads only because no lease covers them yet."""
        self._notice_freeze()
        if len(times) and self._core.lease_status(times.item(len(times) // 2)).is_missing:
            if self._waiting_since is None:
                self._waiting_since = self._clock.elapsed_ms()
            if self.holds_requests():
                raise AwaitingLease

    def holds_requests(self) -> bool:
        return self._waiting_since is not None and self._clock.elapsed_ms() - self._waiting_since < _FIRST_LEASE_WAIT_MS

    def is_urgent(self) -> bool:
        """Return whether to checkpoint now. Call this at every step, since other workers wait to hear of new limits."""
        self._notice_freeze()
        status, since = self._core.lease_status(), self._clock.elapsed_ms() - self._claimed_at
        if status.has_new_limits:
            return True
        if self._retry_ms:
            return since >= self._retry_ms
        return self._waiting_since is not None or (status.ran_out and since >= _REFILL_MS)

    def is_awaited(self) -> bool:
        """Return whether this worker or another waits for the next checkpoint, even if nothing else has changed."""
        return self._core.lease_status().has_new_limits or self._waiting_since is not None or self._retry_ms > 0

    def times_to_lease(self) -> tuple[int, int]:
        now = self._clock.now_ms()
        return now, now + _AHEAD_MS

    def claimed(self, claim: LeaseClaim | None) -> None:
        """Note the claim of a checkpoint that has just been taken. It is None if no ad has a limit."""
        if claim is None:
            self.revoke()
        self._claim, self._claimed_at = claim, self._clock.elapsed_ms()

    def granted(self, claim: LeaseClaim, grant: Arrays) -> None:
        """Give the engine the lease that a stored checkpoint brought, unless its claim has been revoked since."""
        self._notice_freeze()
        if claim is self._claim:
            self._core.extend_lease(claim, grant)
            self._retry_ms = min(max(2 * self._retry_ms, _RETRY_MS), _REFILL_MS) if grant["is_early"] else 0
            if not self._retry_ms or grant["amounts"].any():
                self._waiting_since = None

    def _notice_freeze(self) -> None:
        """Revoke the lease if the process was paused for long enough to have lost its shards."""
        # This goes by the wall clock, since the monotonic one stands still while a machine is suspended.
        before, self._awake_at = self._awake_at, self._clock.now_ms()
        if abs(self._awake_at - before) >= _FROZEN_MS and self._claim:
            self.revoke()

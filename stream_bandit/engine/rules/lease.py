"""A worker's share of each limit. Workers see each other's spending late, so each stays within its own share.

A checkpoint stores the lease beside the spending it commits, and the lease bounds all that its worker decides
afterwards. Leases are granted one at a time from what is neither committed nor leased, so they cannot add up to
more than a limit, whoever crashes or loses the database. A worker that has not heard of a limit, or knows a higher
one, may have spent anything: none of that limit is granted until its next checkpoint.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.engine.outcomes.accounts import DAILY, account_ledger, account_sums
from stream_bandit.engine.rules.budgets import Budgets, Forecast, limit_columns
from stream_bandit.evidence import Ledger

_PATIENCE = 3  # A remainder too small to split is given up after so many checkpoints unused.
_MOST_DAYS = 3  # At most so many of the days that requests ask for are leased, as wrong clocks could name thousands.


class Shares(NamedTuple):
    """An amount of each account's limits, with those limits as the worker knew them."""

    accounts: Array = np.zeros(0, np.uint64)
    limits: Array = np.zeros((0, 3))
    days: Array = np.zeros(0, np.int64)
    amounts: Array = np.zeros((0, DAILY))  # [accounts, limit_columns(len(days))]

    @classmethod
    def of(cls, budgets: Budgets, days: Sequence[int], amounts: Array) -> "Shares":
        return cls(budgets.keys, budgets.limits, np.array(days, np.int64), amounts)

    def under(self, budgets: Budgets, days: Sequence[int], if_unknown: float = 0) -> Array:
        """Return the amounts for other budgets and days, with `if_unknown` where those have a new or lower limit."""
        limits, amounts, known = self.limits, self.amounts, self.days.tolist()
        if not np.array_equal(self.accounts, budgets.keys):
            rows = KeyIndex(self.accounts).find(budgets.keys)
            limits = np.vstack([limits, np.full(3, np.inf)])[rows]
            amounts = np.vstack([amounts, np.zeros(amounts.shape[1])])[rows]
        daily = (amounts[:, DAILY + known.index(day)] if day in known else np.zeros(len(amounts)) for day in days)
        is_known = (limits <= budgets.limits)[:, limit_columns(len(days))]
        return np.where(is_known, np.column_stack([amounts[:, :DAILY], *daily]), if_unknown)


class Lease:
    def __init__(self) -> None:
        self._left = Shares()
        self._unused_for = Shares()  # For how many checkpoints each share has been held and not used.
        self.share = 1.0  # This worker's part of the shards.
        self.budgets: Budgets | None = None  # Those that the last claim was for.
        self.granted_days: set[int] = set()
        self.days: set[int] = set()  # The days that requests have been dated since the last claim.
        self.ran_out = False  # Whether, since then, only this lease has kept an ad from serving.

    def bound(self, room: Array, budgets: Budgets, day: int, expected_cost: Array) -> None:
        """Lower `room`, which is [accounts, LIMIT_FIELDS], to what is left of this lease."""
        self.days.add(day)
        left, cost = (
            np.where(budgets.limits < np.inf, self._left.under(budgets, [day]), np.inf),
            budgets.cost(expected_cost, 1),
        )
        self.ran_out |= bool(((left < cost) & (room > left)).any())
        np.minimum(room, left, out=room)

    def spend(self, budgets: Budgets, day: int, taken: Array) -> None:
        """Use up part of the lease. `taken` has each account's impressions and money."""
        days = self._left.days.tolist()
        spent = np.column_stack([taken, *(taken[:, 1] * (leased == day) for leased in days)])
        self._left = Shares.of(budgets, days, (self._left.under(budgets, days) - spent).clip(0))
        self._unused_for = Shares.of(budgets, days, self._unused_for.under(budgets, days) * (spent == 0))

    def claim(self, budgets: Budgets, ledger: Ledger, days: set[int], forecast: Forecast, share: float) -> "LeaseClaim":
        """Call this as the ledger's changes are taken. What is held beyond a fair share is given up at once."""
        days = days.union(sorted(self.days)[-_MOST_DAYS:])
        claim = LeaseClaim(budgets, ledger, sorted(days), forecast, share)
        self.budgets, self.share = budgets, share
        room, least = claim.room_and_least()
        held = self._left.under(budgets, claim.days)
        # The last few impressions cannot be split, so a worker that did not use them lets another try.
        unused_for = (self._unused_for.under(budgets, claim.days) + 1) * (held > 0)
        claim.gives_way = (room * self.share < least) & (unused_for > _PATIENCE)
        claim.kept = claim.part_of(held, room, least)
        claim.differs = not np.allclose(held, claim.part_of(room, room, least), rtol=1e-12)
        self._left, self._unused_for = (Shares.of(budgets, claim.days, part) for part in (claim.kept, unused_for))
        self.days, self.ran_out = set(), False
        return claim

    def extend(self, claim: "LeaseClaim", granted: Arrays) -> None:
        """Add what was granted. Call this once the checkpoint that holds the grant has been committed."""
        left = self._left.under(claim.budgets, claim.days) + granted["amounts"] - claim.kept
        self._left = Shares.of(claim.budgets, claim.days, left)
        if not granted["is_early"] or np.any(granted["amounts"]):
            self.granted_days = set(claim.days)


class LeaseClaim:
    """A request for a lease. It has its own copy of the sums, so it can be granted on another thread.

    Its tables are [accounts, limit_columns(len(days))], and hold 0 where there is no limit.
    """

    def __init__(self, budgets: Budgets, ledger: Ledger, days: Sequence[int], forecast: Forecast, share: float) -> None:
        self.budgets, self.days, self._forecast, self._share = budgets, days, forecast, share
        self._sums = account_sums(ledger, budgets.keys, days)
        self.kept = np.zeros((len(budgets.keys), DAILY + len(days)))
        self.gives_way = self.kept > 0
        self.differs = True  # Whether the claim asks for anything but the lease that is held.

    def room_and_least(self, sums: Array | None = None) -> tuple[Array, Array]:
        """Return what all workers together have left, and the least that is of use to one."""
        usage = self.budgets.usage(self._sums if sums is None else sums, self._forecast)
        room = self.budgets.room(usage, len(self.days))
        room[room == np.inf] = 0
        return room, np.minimum(self.budgets.cost(usage.expected_cost, len(self.days)), room)

    def part_of(self, available: Array, room: Array, least: Array) -> Array:
        """Return this worker's fair part, or nothing if that is too little to use, since another may need it."""
        part = np.minimum(np.minimum(available, room), np.maximum(np.ceil(room * self._share), least))
        return np.where(self.gives_way | (part < least), 0, part)

    def grant(self, changes: Iterable[Arrays], complete: bool, leases: Iterable[Arrays]) -> Arrays:
        """Return the lease to store.

        `changes` are those to the ledger that this worker has not seen, or all of them if `complete`. `leases` has
        every other worker's lease, which is empty for a worker that has stored none.
        """
        sums = account_sums(account_ledger(changes), self.budgets.keys, self.days) + (0 if complete else self._sums)
        room, least = self.room_and_least(sums)
        free = room.copy()
        for lease in leases:
            shares = Shares(*(lease[name] for name in Shares._fields)) if "accounts" in lease else Shares()
            free -= shares.under(self.budgets, self.days, if_unknown=np.inf)
        # What was kept may have been spent while this checkpoint was on its way, so it is never taken back.
        amounts = np.maximum(self.kept, self.part_of(free, room, least))
        is_early = ((free == -np.inf) & (room > 0) & (amounts == 0)).any()
        return {**Shares.of(self.budgets, self.days, amounts)._asdict(), "is_early": np.array(is_early)}

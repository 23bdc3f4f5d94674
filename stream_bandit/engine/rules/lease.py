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
from stream_bandit.engine.rules.accounts import sums_of
from stream_bandit.engine.rules.budgets import DAILY, Budgets, Outlook, meters_for
from stream_bandit.evidence import Ledger

_TURN = 3
_MOST_DAYS = 3  # of those that requests ask for, since wrong clocks could name thousands


class Shares(NamedTuple):
    """Amounts under the limits that a worker knew."""

    accounts: Array = np.zeros(0, np.uint64)
    limits: Array = np.zeros((0, 3))
    days: Array = np.zeros(0, np.int64)
    amounts: Array = np.zeros((0, DAILY))  # [accounts, meters_for(len(days))]

    @classmethod
    def of(cls, budgets: Budgets, days: Sequence[int], amounts: Array) -> "Shares":
        return cls(budgets.keys, budgets.limits, np.array(days, np.int64), amounts)

    def under(self, budgets: Budgets, days: Sequence[int], unheeded: float = 0) -> Array:
        """The amounts for other budgets and days, with `unheeded` where those have a new or lower limit."""
        limits, amounts, known = self.limits, self.amounts, self.days.tolist()
        if not np.array_equal(self.accounts, budgets.keys):
            rows = KeyIndex(self.accounts).find(budgets.keys)
            limits = np.vstack([limits, np.full(3, np.inf)])[rows]
            amounts = np.vstack([amounts, np.zeros(amounts.shape[1])])[rows]
        daily = (amounts[:, DAILY + known.index(day)] if day in known else np.zeros(len(amounts)) for day in days)
        heeded = (limits <= budgets.limits)[:, meters_for(len(days))]
        return np.where(heeded, np.column_stack([amounts[:, :DAILY], *daily]), unheeded)


class Lease:
    def __init__(self) -> None:
        self._left = Shares()
        self._untouched = Shares()  # counts checkpoints for which a share was held and not used
        self.share = 1.0  # this worker's part of the shards
        self.days: set[int] = set()  # that requests have been dated since the last claim
        self.ran_out = False  # whether an ad has since stopped for want of a share alone

    def bound(self, room: Array, budgets: Budgets, day: int, price: Array) -> None:
        """Lower `room`, which is [accounts, METERS], to what is left of this lease."""
        self.days.add(day)
        left, cost = np.where(budgets.limits < np.inf, self._left.under(budgets, [day]), np.inf), budgets.cost(price, 1)
        self.ran_out |= bool(((left < cost) & (room > left)).any())
        np.minimum(room, left, out=room)

    def spend(self, budgets: Budgets, day: int, taken: Array) -> None:
        """`taken` has each account's impressions and money."""
        days = self._left.days.tolist()
        spent = np.column_stack([taken, *(taken[:, 1] * (leased == day) for leased in days)])
        self._left = Shares.of(budgets, days, (self._left.under(budgets, days) - spent).clip(0))
        self._untouched = Shares.of(budgets, days, self._untouched.under(budgets, days) * (spent == 0))

    def claim(self, budgets: Budgets, ledger: Ledger, days: set[int], outlook: Outlook) -> "LeaseClaim":
        """Call this as the ledger's changes are taken. What is held beyond a fair share is given up at once."""
        days = days.union(sorted(self.days)[-_MOST_DAYS:])
        claim = LeaseClaim(budgets, ledger, sorted(days), outlook, self.share)
        room, least = claim.room_and_least()
        held = self._left.under(budgets, claim.days)
        # The last few impressions cannot be split, so a worker that did not use them lets another try.
        untouched = (self._untouched.under(budgets, claim.days) + 1) * (held > 0)
        claim.passes = (room * self.share < least) & (untouched > _TURN)
        claim.kept = claim.part_of(held, room, least)
        claim.differs = not np.allclose(held, claim.part_of(room, room, least), rtol=1e-12)
        self._left, self._untouched = (Shares.of(budgets, claim.days, part) for part in (claim.kept, untouched))
        self.days, self.ran_out = set(), False
        return claim

    def extend(self, claim: "LeaseClaim", granted: Arrays) -> None:
        """The checkpoint that holds `granted` has been committed."""
        left = self._left.under(claim.budgets, claim.days) + granted["amounts"] - claim.kept
        self._left = Shares.of(claim.budgets, claim.days, left)


class LeaseClaim:
    """A request for a lease. It has its own copy of the sums, so it can be granted on another thread.

    Its tables are [accounts, meters_for(len(days))], and hold 0 where there is no limit.
    """

    def __init__(self, budgets: Budgets, ledger: Ledger, days: Sequence[int], outlook: Outlook, share: float) -> None:
        self.budgets, self.days, self._outlook, self._share = budgets, days, outlook, share
        self._sums = sums_of(ledger, budgets.keys, days)
        self.kept = np.zeros((len(budgets.keys), DAILY + len(days)))
        self.passes = self.kept > 0
        self.differs = True  # from the lease that is held

    def room_and_least(self, sums: Array | None = None) -> tuple[Array, Array]:
        """What all workers together have left, and the least that is of use to one."""
        standing = self.budgets.standing(self._sums if sums is None else sums, self._outlook)
        room = self.budgets.room(standing, len(self.days))
        room[room == np.inf] = 0
        return room, np.minimum(self.budgets.cost(standing.price, len(self.days)), room)

    def part_of(self, available: Array, room: Array, least: Array) -> Array:
        """As much as is fair to take. Nothing if that is too little to use, since another worker may need it."""
        part = np.minimum(np.minimum(available, room), np.maximum(np.ceil(room * self._share), least))
        return np.where(self.passes | (part < least), 0, part)

    def grant(self, changes: Iterable[Arrays], complete: bool, leases: Iterable[Arrays]) -> Arrays:
        """The lease to store, given the ledger's changes (the unseen ones, or all) and every other worker's lease.

        That is empty for a worker that has stored none.
        """
        ledger = Ledger()
        for change in changes:
            ledger.merge({name: part for name, part in change.items() if name.startswith(("limits", "books/"))})
        sums = sums_of(ledger, self.budgets.keys, self.days) + (0 if complete else self._sums)
        room, least = self.room_and_least(sums)
        free = room.copy()
        for lease in leases:
            shares = Shares(*(lease[name] for name in Shares._fields)) if "accounts" in lease else Shares()
            free -= shares.under(self.budgets, self.days, unheeded=np.inf)
        # What was kept may have been spent while this checkpoint was on its way, so it is never taken back.
        amounts = np.maximum(self.kept, self.part_of(free, room, least))
        is_early = ((free == -np.inf) & (room > 0) & (amounts == 0)).any()
        return {**Shares.of(self.budgets, self.days, amounts)._asdict(), "is_early": np.array(is_early)}

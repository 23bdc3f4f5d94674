"""A worker's share of each limit. Workers see each other's spending late, so each stays within its own share.

A checkpoint stores the lease beside the spending it commits, and the lease bounds all that its worker decides
afterwards. Leases are granted one at a time from what is neither committed nor leased, so they cannot add up to
more than a limit, whoever crashes or loses the database.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.engine.rules.accounts import day_keys, limits_tally
from stream_bandit.engine.rules.budgets import Budgets, Outlook
from stream_bandit.evidence import Ledger, Tally

_LEFT, _UNTOUCHED = range(2)  # the second counts checkpoints for which a share was held and not used
_TURN = 3


class Lease:
    def __init__(self) -> None:
        self._meters = Tally(2)
        self.days: set[int] = set()  # that requests have been dated since the last claim
        self.ran_out = False  # whether an ad has since stopped for want of a share alone

    def left(self, keys: Array) -> Array:
        return self._meters.get(keys)[..., _LEFT]

    def spend(self, keys: Array, amounts: Array) -> None:
        rows = self._meters.rows(keys)
        self._meters.sums[rows, _LEFT] -= amounts
        self._meters.sums[rows[amounts > 0], _UNTOUCHED] = 0

    def claim(self, budgets: Budgets, ledger: Ledger, days: set[int], outlook: Outlook, share: float) -> "LeaseClaim":
        """Call this as the ledger's changes are taken. What is held beyond a fair `share` is given up at once."""
        claim = LeaseClaim(budgets, ledger, sorted(days | self.days), outlook, share)
        room, least = claim.room_and_least(ledger)
        held = self._meters.get(claim.keys)
        # The last few impressions cannot be split, so a worker that did not use them lets another try.
        untouched = (held[:, _UNTOUCHED] + 1) * (held[:, _LEFT] > 0)
        claim.passes = (room * share < least) & (untouched > _TURN)
        claim.kept = claim.part_of(held[:, _LEFT], room, least)
        claim.differs = not np.allclose(held[:, _LEFT], claim.part_of(room, room, least), rtol=1e-12)
        self._meters, self.days, self.ran_out = Tally(2), set(), False
        self._meters.merge(claim.keys, np.stack([claim.kept, untouched], axis=1), shared=False)
        return claim

    def extend(self, claim: "LeaseClaim", granted: Arrays) -> None:
        """The checkpoint that holds `granted` has been committed."""
        self._meters.add(claim.keys, _LEFT, granted["amounts"] - claim.kept)


class LeaseClaim:
    """A request for a lease. It has its own copy of the sums, so it can be granted on another thread."""

    def __init__(self, budgets: Budgets, ledger: Ledger, days: Sequence[int], outlook: Outlook, share: float) -> None:
        self.budgets, self.days, self._outlook, self._share = budgets, days, outlook, share
        self._ledger = Ledger()
        rows = np.concatenate([budgets.keys, *(day_keys(budgets.keys, day) for day in days)])
        limits_tally(self._ledger).merge(rows, limits_tally(ledger).get(rows), shared=True)
        self._ledger.books.merge(budgets.keys, ledger.books.get(budgets.keys), shared=True)
        keys = np.stack([budgets.meter_keys(day) for day in days]).ravel()
        limited = np.flatnonzero(np.tile(np.isfinite(budgets.limits).ravel(), len(days)))
        self.keys, first = np.unique(keys[limited], return_index=True)
        self._meters = limited[first]
        self.kept, self.passes = np.zeros(len(first)), np.zeros(len(first), bool)
        self.differs = True  # from the lease that is held

    def room_and_least(self, ledger: Ledger) -> tuple[Array, Array]:
        """For each meter, what all workers together have left, and the least that is of use to one."""
        standings = [self.budgets.standing(ledger, day, self._outlook) for day in self.days]
        room = np.stack([standing.room for standing in standings]).ravel()
        least = np.stack([self.budgets.highest(standing.cost) for standing in standings]).ravel()
        return room[self._meters], np.minimum(least, room)[self._meters]

    def part_of(self, available: Array, room: Array, least: Array) -> Array:
        """As much as is fair to take. Nothing if that is too little to use, since another worker may need it."""
        part = np.minimum(np.minimum(available, room), np.maximum(np.ceil(room * self._share), least))
        return np.where(self.passes | (part < least), 0, part)

    def grant(self, changes: Iterable[Arrays], complete: bool, leases: Iterable[Arrays]) -> Arrays:
        """The lease to store, given all other leases and the ledger's changes: the unseen ones, or all of them."""
        ledger = Ledger()
        if not complete:
            ledger.merge(self._ledger.contents())
        for change in changes:
            ledger.merge({name: part for name, part in change.items() if name.startswith(("limits/", "books/"))})
        leased = Tally(1)
        for lease in leases:
            leased.add(lease["keys"], 0, lease["amounts"])
        room, least = self.room_and_least(ledger)
        free = room - leased.get(self.keys)[:, 0]
        # What was kept may have been spent while this checkpoint was on its way, so it is never taken back.
        return {"keys": self.keys, "amounts": np.maximum(self.kept, self.part_of(free, room, least))}

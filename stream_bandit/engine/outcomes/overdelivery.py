"""Keeps billed spend within budgets. The part of a charge that would pass one is written off as overdelivery.

A worker does this twice: at once, against the spend that it knows of, and again inside its checkpoint's transaction,
against all that any worker has stored. So stored spend never passes a budget, even for a moment.
"""

from collections.abc import Iterable
from typing import Final, NamedTuple

import numpy as np

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.outcomes.accounts import (
    ACCOUNTS,
    DAILY,
    TOTAL,
    WIDTH,
    WRITTEN_OFF,
    account_ledger,
    accounts_of,
    billed,
    lowest_limits,
)
from stream_bandit.engine.periods import DAY_SPEND
from stream_bandit.engine.state import State
from stream_bandit.evidence import Ledger
from stream_bandit.evidence.ledger import OVERDELIVERY, SPEND


class Charges(NamedTuple):
    """Amounts that have just been entered in the ledger, a row each, oldest first. Money is in nanos."""

    ad_key: Array
    account: Array
    day: Array
    amount: Array
    budgets: Array  # [charges, 2] The account's total and daily budget.

    def billed_in(self, ledger: Ledger) -> Array:
        """Return [charges, 2]: what each one's account has been billed in all, and on that charge's day."""
        total = np.empty((len(self.day), 2))
        total[:, 0] = billed(ledger.get(ACCOUNTS, WIDTH, self.account))
        for day in set(self.day.tolist()):
            total[self.day == day, 1] = billed(DAY_SPEND.get(ledger, day, self.account[self.day == day]))
        return total

    def write_off(self, billed_so_far: Array, ledger: Ledger) -> Array:
        """Enter in the ledger the part of each charge that is past a budget, and return those parts.

        `billed_so_far` is what `billed_in` gives, with these charges counted. The latest are written off first.
        """
        excess, parts = billed_so_far - self.budgets, np.zeros(len(self.day))
        if not (excess > 0).any():
            return parts
        # The days come first, since what they write off also brings the total down.
        by_day: dict[tuple[int, int], float] = {}
        for row in np.flatnonzero(excess[:, 1] > 0)[::-1]:
            left = by_day.setdefault(key := (self.account[row], self.day[row]), excess[row, 1])
            parts[row] = min(left, self.amount[row])
            by_day[key] -= parts[row]
        by_account = {self.account[row]: excess[row, 0] for row in np.flatnonzero(excess[:, 0] > 0)}
        for row in np.flatnonzero((excess[:, 0] > 0) & (parts > 0)):
            by_account[self.account[row]] -= parts[row]
        for row in np.flatnonzero(excess[:, 0] > 0)[::-1]:
            more = max(0, min(by_account[self.account[row]], self.amount[row] - parts[row]))
            parts[row] += more
            by_account[self.account[row]] -= more

        rows = np.flatnonzero(parts)
        ledger.books.add(self.ad_key[rows], SPEND, -parts[rows])
        ledger.books.add(self.ad_key[rows], OVERDELIVERY, parts[rows])
        ledger.tally(ACCOUNTS, WIDTH).add(self.account[rows], WRITTEN_OFF, parts[rows])
        for day in set(self.day[rows].tolist()):
            own = rows[self.day[rows] == day]
            DAY_SPEND.tally(ledger, day).add(self.account[own], WRITTEN_OFF, parts[own])
        return parts


class Settlement(NamedTuple):
    """The charges in one checkpoint. It has its own copy of their sums, so it can be settled on another thread."""

    charges: Charges
    billed_so_far: Array

    def overdelivery(self, changes: Iterable[Arrays], complete: bool) -> Arrays:
        """Return the change to the ledger that writes off what is past a budget, which is empty if nothing is.

        `changes` are those that this worker has not seen, or all of them if `complete`.
        """
        total, change = self.charges.billed_in(account_ledger(changes)), Ledger()
        parts = self.charges.write_off(total if complete else total + self.billed_so_far, change)
        return change.save() if parts.any() else {}


class BudgetCap:
    """Holds the budgets that charges are checked against. Those of removed ads stay, since clicks may still come."""

    scope: Final = "per_worker"

    def __init__(self, catalog: Catalog, ledger: Ledger, takes_checkpoints: bool) -> None:
        self._catalog, self._ledger, self._takes_checkpoints = catalog, ledger, takes_checkpoints
        self._accounts, self._budgets = KeyIndex(), np.zeros((0, 2))
        self._catalog_version = -1
        self._unsettled: list[Charges] = []

    def apply(self, ad_keys: Array, accounts: Array, day: int, amounts: Array) -> None:
        """Write off whatever part of these charges is past a budget. They must be in the ledger already."""
        self.follow_catalog()
        found = self._accounts.find(accounts)
        if len(rows := np.flatnonzero(found >= 0)):
            days = np.full(len(rows), day)
            charges = Charges(ad_keys[rows], accounts[rows], days, amounts[rows], self._budgets[found[rows]])
            charges.amount[:] -= charges.write_off(charges.billed_in(self._ledger), self._ledger)
            if self._takes_checkpoints:
                self._unsettled.append(charges)

    def take_settlement(self) -> Settlement | None:
        """Hand over the charges since the last call. Call this as the ledger's changes are taken."""
        if not self._unsettled:
            return None
        charges, self._unsettled = Charges(*map(np.concatenate, zip(*self._unsettled, strict=True))), []
        # A budget that was changed in the meantime counts as it is now.
        self.follow_catalog()
        budgets = np.vstack([self._budgets, [np.inf, np.inf]])[self._accounts.find(charges.account)]
        return Settlement(charges._replace(budgets=budgets), charges.billed_in(self._ledger))

    def follow_catalog(self) -> None:
        """Take the catalog's present budgets. An account that has left it keeps its last while it can be charged."""
        catalog = self._catalog
        if self._catalog_version == catalog.version or not (catalog.with_rules or len(self._accounts)):
            return
        self._catalog_version, accounts = catalog.version, accounts_of(catalog)
        index, limits = lowest_limits(catalog, accounts)
        budgets = limits[:, [TOTAL, DAILY]]
        has_budget = (budgets < np.inf).any(axis=1)
        old = np.flatnonzero(~np.append(has_budget, False)[index.find(self._accounts.keys)])
        if len(old):
            keys, is_listed = self._accounts.keys[old], catalog.is_listed[: len(accounts)]
            is_referred_to = np.isin(keys, np.append(catalog.index.keys, catalog.prices.campaign))
            old = old[is_referred_to & ~np.isin(keys, accounts[is_listed])]
        self._budgets = np.vstack([budgets[has_budget], self._budgets[old]])
        self._accounts = KeyIndex(np.append(index.keys[has_budget], self._accounts.keys[old]))

    def save(self, changes_only: bool) -> State:
        self.follow_catalog()
        return {"accounts": self._accounts.keys, "budgets": self._budgets}

    def load(self, state: State) -> None:
        self._accounts, self._budgets, self._catalog_version = KeyIndex(state["accounts"]), state["budgets"], -1

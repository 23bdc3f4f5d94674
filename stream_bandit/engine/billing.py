"""Enters what happens to impressions in the books, and in the accounts that limits are checked against."""

from collections import Counter

import numpy as np

from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.engine.catalog import Catalog
from stream_bandit.engine.impressions import AWAITS_RENDER, BY_FLOOR, OpenImpressions
from stream_bandit.engine.renders import Renders
from stream_bandit.engine.rules.accounts import Accounts
from stream_bandit.evidence.ledger import CLICKS, IMPRESSIONS, Tally

_FLOOR_COUNTS = {IMPRESSIONS: "floor_impressions", CLICKS: "floor_clicks"}


@kernel
def _entries(rows: Array, ads: Array, marks: Array, ad_keys: Array) -> tuple[Array, Array, int]:
    """The key of each row's ad, an amount of 1 for each, and how many of them the floor chose."""
    keys, ones, by_floor = np.empty(len(rows), np.uint64), np.empty(len(rows)), 0
    for at in range(len(rows)):
        keys[at], ones[at] = ad_keys[ads[rows[at]]], 1.0
        by_floor += marks[rows[at]] & BY_FLOOR != 0
    return keys, ones, by_floor


class Billing:
    """Each method takes rows of the open impressions."""

    def __init__(
        self,
        impressions: OpenImpressions,
        renders: Renders,
        catalog: Catalog,
        counts: Counter[str],
        books: Tally,
        accounts: Accounts,
    ) -> None:
        self._impressions, self._renders, self._catalog = impressions, renders, catalog
        self._counts, self._books, self._accounts = counts, books, accounts

    def decided(self, rows: Array) -> None:
        if len(ruled := self._with_account(rows)):
            self._accounts.decided(*self._terms(ruled))
            self._await(ruled, 1)

    def shown(self, rows: Array) -> None:
        self._book(IMPRESSIONS, rows)
        if len(ruled := self._with_account(rows)):
            self._accounts.bill_impressions(*self._terms(ruled))
            self._await(ruled, -1)

    def clicked(self, rows: Array) -> None:
        self._book(CLICKS, rows)
        if len(ruled := self._with_account(rows)):
            self._accounts.bill_clicks(*self._terms(ruled))

    def exposed(self, rows: Array, amounts: Array) -> None:
        if len(self._catalog.terms) > 1:
            self._accounts.expose(*self._terms(rows), amounts)

    def lapsed(self, rows: Array, signs: Array) -> None:
        """They have stopped waiting for a render (1), or wait again because time was taken back (-1)."""
        self._accounts.lapsed(*self._terms(rows), signs)

    def _await(self, rows: Array, sign: int) -> None:
        if self._renders.in_use:
            self._accounts.awaited(*self._terms(rows[self._impressions["marks"][rows] & AWAITS_RENDER > 0]), sign)

    def _book(self, column: int, rows: Array) -> None:
        impressions = self._impressions
        keys, ones, by_floor = _entries(rows, impressions["ad"], impressions["marks"], self._catalog.index.keys)
        self._books.add(keys, column, ones)
        self._counts[_FLOOR_COUNTS[column]] += by_floor

    def _with_account(self, rows: Array) -> Array:
        """The books alone are enough for a free impression that has no campaign and needs no render."""
        if not self._renders.in_use and len(self._catalog.terms) == 1:
            return rows[:0]
        impressions = self._impressions
        return rows[(impressions["terms"][rows] > 0) | (impressions["marks"][rows] & AWAITS_RENDER > 0)]

    def _terms(self, rows: Array) -> tuple[Array, Array, Array]:
        return self._impressions["ad"][rows], self._impressions["terms"][rows], self._impressions["time"][rows]

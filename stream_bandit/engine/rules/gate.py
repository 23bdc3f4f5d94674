"""Draws ads under limits that can fill in the middle of a batch.

Draws stand up to the one that fills a limit, and the rest are drawn again from new odds. Whether a draw stands
depends only on the draws before it, never on itself, so every logged propensity is the true one.
"""

from collections import Counter

import numpy as np
from numpy.random import Generator

from stream_bandit.columns.hashing import MISSING
from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.columns.key_index import group_equal
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.batches import Choices, Reason, Requests
from stream_bandit.engine.catalog import Catalog
from stream_bandit.engine.chooser import Chooser
from stream_bandit.engine.join import Join
from stream_bandit.engine.rules.budgets import DAILY, Budgets, Outlook
from stream_bandit.engine.rules.caps import Sightings
from stream_bandit.engine.rules.days import Days
from stream_bandit.engine.rules.lease import Lease
from stream_bandit.engine.rules.pacing import Pacing
from stream_bandit.engine.rules.rulebook import Rulebook
from stream_bandit.evidence import CLICKS, EXPOSURE, Ledger

PACE = 3  # the column after the meters'
_LEAST_ROUND = 64  # requests drawn at once after a limit has filled


@kernel
def _accept(ads: Array, users: Array, capped: Array, limited: Array, meters: tuple[Array, ...]) -> tuple[Array, int]:
    """Which draws stand, and how many were looked at. Takes what they cost from `room`."""
    account, cost, room, needed = meters
    stands, waits = np.zeros(len(ads), np.bool_), np.zeros(len(ads), np.bool_)
    for row, ad in enumerate(ads):
        # Once a user is given a capped ad, their other requests wait for odds that allow for it.
        if users[row] >= 0 and waits[users[row]]:
            continue
        stands[row] = True
        if ad >= 0 and capped[ad] and users[row] >= 0:
            waits[users[row]] = True
        if ad >= 0 and limited[ad] >= 0:
            payer, filled = account[limited[ad]], False
            for meter in range(cost.shape[1]):
                room[payer, meter] -= cost[limited[ad], meter]
                filled |= max(room[payer, meter], 0) < needed[payer, meter]
            if filled:
                return stands, row + 1
    return stands, len(ads)


class Allowance:
    """What the limited ads may still take in one batch. Columns are METERS, then PACE."""

    def __init__(self, budgets: Budgets, room: Array, cost: Array, unaffordable: Array) -> None:
        self.budgets, self.room, self._unaffordable = budgets, room, np.pad(unaffordable, ((0, 0), (0, 1)))
        self.cost = np.hstack([cost, cost[:, DAILY:]])
        # Pace may be overstepped by one impression, or a budget of a few impressions would never start.
        self.needs = np.hstack([cost, np.minimum(cost[:, DAILY:], 1e-9)])

    def exhausted(self) -> Array:
        """[limited ads, 4] which meters hold each ad back."""
        exhausted: Array = self._unaffordable | (self.room[self.budgets.account].clip(0) < self.needs)
        return exhausted

    def stopped(self) -> Array:
        return np.asarray(self.exhausted().any(axis=1))


class Gate:
    def __init__(self, catalog: Catalog, ledger: Ledger, join: Join, days: Days, counts: Counter[str]) -> None:
        self._catalog, self._ledger, self._join, self._counts = catalog, ledger, join, counts
        self.days = days
        self.pacing = Pacing(ledger, days)
        self.sightings = Sightings(catalog)
        self.lease: Lease | None = None  # None where this engine is alone, and all of each limit is its own

    def outlook(self) -> Outlook:
        """The usual rate starts at 1, so that nothing is overspent before any is known."""
        maturity = self._join.delays.maturity(self._join.clicks_through)
        sums = self._ledger.ads.sums.sum(axis=0).clip(0)
        return Outlook(min(1.0, (sums[CLICKS] + 1) / (sums[EXPOSURE] * maturity + 1)), maturity)

    def allowance(self, budgets: Budgets, day: int, now: int) -> Allowance:
        used, room, cost, unaffordable = budgets.standing(self._ledger, day, self.outlook())
        if self.lease:
            leased = np.where(np.isfinite(room), self.lease.left(budgets.meter_keys(day)), np.inf)
            short = (leased[budgets.account] < cost) & (room[budgets.account] >= cost) & ~unaffordable
            self.lease.days.add(day)
            self.lease.ran_out |= bool(short.any())
            room = np.minimum(room, leased)
        pace = np.full(len(room), np.inf)
        if np.isfinite(budgets.limits[:, DAILY]).any():
            pace = self.pacing.room(budgets, used[:, DAILY], day, now)
        return Allowance(budgets, np.column_stack([room, pace]), cost, unaffordable)

    def held_by_caps(self, chooser: Chooser, rules: Rulebook, requests: Requests, now: int) -> Ragged:
        """For each request, the positions of the ads that frequency caps hold back."""
        if not rules.capped.any():
            return Ragged.empty(len(requests), np.int32)
        if self.sightings.make_room(len(requests), now):
            offsets, slots = self.sightings.reached(requests)
            return Ragged(offsets, chooser.position_of_slot[slots])
        # What cannot be remembered is not shown.
        known, capped = requests.user != MISSING, np.flatnonzero(rules.capped).astype(np.int32)
        self._counts["caps_full"] += int(known.sum())
        return Ragged.from_lengths(known * len(capped), np.tile(capped, known.sum()))

    def note_sightings(self, requests: Requests, rows: Array, ads: Array) -> None:
        sightings = self.sightings.note(requests.user[rows], requests.time[rows], requests.shard[rows], ads)
        if len(sightings["key"]):
            self._join.journal.sighted(sightings)

    def choose(
        self,
        chooser: Chooser,
        rules: Rulebook,
        requests: Requests,
        features: Ragged,
        now: int,
        rng: Generator,
    ) -> Choices:
        """Choose for requests of one day, and their features."""
        budgets, day = rules.budgets, self.days.at(int(requests.time[0]))
        # Nearly the latest time: one wild timestamp must not release hours of budget.
        nearly_last = (len(requests) - 1) * 99 // 100
        allowance = self.allowance(budgets, day, int(np.partition(requests.time, nearly_last)[nearly_last]))
        limited = np.full(len(rules.capped), -1)
        limited[budgets.positions] = np.arange(len(budgets.positions))
        room_before, closed = allowance.room.copy(), np.zeros(len(limited), bool)

        choices = Choices.none(len(requests), Reason.no_eligible_ad, rules.held_back_bytes)
        pending, size = np.arange(len(requests)), rules.most_requests
        while len(pending):
            rows = pending[:size]
            whole = len(rows) == len(requests)
            part, context = (requests, features) if whole else (requests.take(rows), features.take(rows))
            stopped = allowance.stopped()
            closed[budgets.positions] = stopped
            held = self.held_by_caps(chooser, rules, part, now)
            drawn = chooser.choose(chooser.eligibility(part, closed, held), context, rng)

            users = np.where(part.user == MISSING, -1, group_equal(part.user)[0])
            needed = budgets.highest(allowance.needs * ~stopped[:, None])
            meters = budgets.account, allowance.cost, allowance.room, needed
            stands, seen = _accept(chooser.position_of_slot[drawn.ad], users, rules.capped, limited, meters)
            drawn = drawn._replace(terms=self._catalog.terms_of[drawn.ad], held_back=rules.pack_held_back(closed, held))
            choices.put(rows[stands], drawn.take(stands))
            if rules.capped.any():
                self.note_sightings(part, np.flatnonzero(stands), drawn.ad[stands])
            pending = np.concatenate([rows[~stands], pending[len(rows) :]])
            size = min(rules.most_requests, max(_LEAST_ROUND, 4 * int(stands[:seen].sum())))

        if self.lease:
            metered = np.isfinite(budgets.limits)
            spent = room_before[:, :PACE][metered] - allowance.room[:, :PACE][metered]
            self.lease.spend(budgets.meter_keys(day)[metered], spent)
        return choices

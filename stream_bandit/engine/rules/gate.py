"""Draws ads under limits that can fill in the middle of a batch.

Draws stand up to the one that fills a limit, and the rest are drawn again from new odds. Whether a draw stands
depends only on the draws before it, never on itself, so every logged propensity is the true one.
"""

from collections import Counter

import numpy as np
from numpy.random import Generator

from stream_bandit.columns.hashing import MISSING
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.batches import Choices, Reason, Requests
from stream_bandit.engine.catalog import Catalog
from stream_bandit.engine.chooser import Chooser
from stream_bandit.engine.clock import EventClock
from stream_bandit.engine.join import Join
from stream_bandit.engine.rules.caps import Sightings
from stream_bandit.engine.rules.days import Days, Hour
from stream_bandit.engine.rules.periods import forget_past
from stream_bandit.engine.rules.rulebook import Rulebook
from stream_bandit.engine.rules.treasury import Treasury
from stream_bandit.evidence import Ledger

_LEAST_ROUND = 128  # requests drawn at once after a limit has filled


class Gate:
    def __init__(
        self, catalog: Catalog, ledger: Ledger, join: Join, clock: EventClock, days: Days, counts: Counter[str]
    ) -> None:
        self._catalog, self._ledger, self._join, self._clock, self._counts = catalog, ledger, join, clock, counts
        self.days = days
        self.treasury = Treasury(ledger, join, days, counts)
        self.sightings = Sightings(catalog)

    def forget_past(self) -> None:
        forget_past(self._ledger, self._sure_time())

    def _sure_time(self) -> int:
        """Forgetting cannot be undone, so it goes by a time that a burst of wrong clocks does not move."""
        return min(self._clock.now, self._clock.confirmed, self._join.confirmed)

    def held_by_caps(self, chooser: Chooser, rules: Rulebook, requests: Requests) -> Ragged:
        """For each request, the positions of the ads that frequency caps hold back."""
        if not rules.has_caps:
            return Ragged.empty(len(requests), np.int32)
        if self.sightings.make_room(len(requests), self._sure_time()):
            offsets, slots = self.sightings.reached(requests)
            return Ragged(offsets, chooser.position_of_slot[slots])
        self._counts["caps_full"] += int(np.count_nonzero(requests.user != MISSING))
        # What cannot be remembered is not shown.
        known, capped = requests.user != MISSING, np.flatnonzero(rules.capped).astype(np.int32)
        return Ragged.from_lengths(known * len(capped), np.tile(capped, known.sum()))

    def note_sightings(self, requests: Requests, rows: Array | slice, ads: Array) -> None:
        sightings = self.sightings.note(requests.user[rows], requests.time[rows], requests.shard[rows], ads)
        if len(sightings["key"]):
            self._join.journal.sighted(sightings)

    def choose(
        self, chooser: Chooser, rules: Rulebook, requests: Requests, features: Ragged, hour: Hour, rng: Generator
    ) -> Choices:
        """Choose for requests of one hour, and their features."""
        # Nearly the latest time: one wild timestamp must not release the hour's budget.
        nearly_last = (len(requests) - 1) * 99 // 100
        now = int(np.partition(requests.time, nearly_last)[nearly_last])
        allowance = self.treasury.allowance(rules.budgets, hour, now)

        def draw(part: Requests, context: Ragged) -> tuple[Choices, Array | slice]:
            """The draws that stand, and their rows."""
            held = self.held_by_caps(chooser, rules, part)
            drawn = chooser.choose(chooser.eligibility(part, allowance.closed, held), context, rng)
            held_back = rules.held_back.write(allowance.closed, held)
            drawn = drawn._replace(terms=self._catalog.terms_of[drawn.ad], held_back=held_back)
            fills_cap = self.sightings.may_fill(part.user, drawn.ad) if rules.has_caps else np.zeros(len(part), bool)
            stands, count = allowance.accept(chooser.position_of_slot[drawn.ad], part.user, fills_cap)
            drawn, rows = (drawn, slice(None)) if count == len(part) else (drawn.take(stands), stands.nonzero()[0])
            if rules.has_caps:
                self.note_sightings(part, rows, drawn.ad)
            return drawn, rows

        choices = Choices.none(len(requests), Reason.no_eligible_ad, with_rules=True)
        pending, size = np.arange(len(requests)), len(requests)
        while len(pending):
            rows = pending[:size]
            part = requests if len(rows) == len(requests) else requests.take(rows)
            if (size := rules.audiences.most_at_once(part)) < len(rows):
                continue
            drawn, stands = draw(part, features if part is requests else features.take(rows))
            if len(drawn.ad) == len(requests):
                return drawn
            choices.put(rows[stands], drawn)
            pending = np.concatenate([np.delete(rows, stands), pending[len(rows) :]])
            size = max(_LEAST_ROUND, 2 * len(drawn.ad))
        return choices

"""Joins clicks to impressions, and reports each try, click and step of exposure exactly once."""

from collections import Counter
from collections.abc import Callable
from copy import copy

import numpy as np

from stream_bandit.columns.bundle import nest, section
from stream_bandit.columns.fifo import take
from stream_bandit.columns.hashing import MISSING
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.columns.key_index import group_equal
from stream_bandit.engine import gaps
from stream_bandit.engine.batches import Clicks
from stream_bandit.engine.catalog import Catalog
from stream_bandit.engine.clock import AFTER_TIME, BEFORE_TIME
from stream_bandit.engine.delay import LEVELS, STEPS, DelayCurve
from stream_bandit.engine.held import HeldEvents
from stream_bandit.engine.impressions import AWAITS_RENDER, BY_FLOOR, CLICKED, RENDERED, OpenImpressions
from stream_bandit.engine.rules.accounts import Accounts
from stream_bandit.engine.window import Window
from stream_bandit.evidence import CLICKS, EXPOSURE, TRIES, Feedback

_GAP_MEMORY_MS = 86_400_000  # past the horizon, for a shard that is adopted long after its checkpoint
_FLOOR_COUNTS = {TRIES: "floor_impressions", CLICKS: "floor_clicks"}
_RENDER_GRACE_MS = 60_000  # past the window, before a decision with no render gives back what it reserved
_FEEDBACK_ROWS = 65_536  # Bounds the temporary arrays when a whole window changes level at once.

Listener = Callable[[Feedback], None]


def _complete(cutoffs: Array) -> Array:
    """State in format 1 has no cutoff for renders."""
    return np.append(cutoffs, np.full(len(LEVELS) + 1 - len(cutoffs), BEFORE_TIME))


def _exposure(times: Array, cutoffs: Array) -> Array:
    exposure = np.zeros(len(times))
    for step, cutoff in zip(STEPS, cutoffs[:-1], strict=True):
        exposure += step * (times <= cutoff)
    return exposure


class Journal:
    """Hears of every change to the join. This one keeps nothing; a service's feeds its checkpoints."""

    def opened(self, impressions: Arrays) -> None:
        """These impressions were added."""

    def marked(self, marks: Arrays) -> None:
        """The impressions with these keys, times and shards gained these marks."""

    def sighted(self, sightings: Arrays) -> None:
        """These decisions count toward frequency caps."""

    def admit(self, receipts: Array, shards: Array) -> Array:
        """Which of these events their impression's shard has not counted before."""
        return np.ones(len(receipts), bool)


class Join:
    def __init__(
        self,
        window_ms: int,
        catalog: Catalog,
        counts: Counter[str],
        book: Listener,
        learn: Listener,
        accounts: Accounts,
    ) -> None:
        self.window = Window(window_ms)
        self.impressions = OpenImpressions()
        self.held = HeldEvents()
        self.held_renders = HeldEvents()
        self.delays = DelayCurve(window_ms)
        self.journal = Journal()
        self.clicks_through = BEFORE_TIME
        # A leap of time may be a wrong clock, or a batch whose clicks are still to come. Exposure can be taken
        # back but forgetting cannot, so whatever was open at this time is kept.
        self.confirmed = AFTER_TIME
        # Exposure in the ledger always equals what these cutoffs give for the open impressions.
        # The last is not a level of exposure: a decision at or before it has stopped waiting for its render.
        self.cutoffs = _complete(np.empty(0, np.int64))
        self._accounts = accounts
        self.renders_matched = 0  # for monitoring only, so it is not saved
        self._any_render = False  # whether any impression has had to wait for a render
        self.gaps = gaps.NO_GAPS  # Impressions inside these are in the books, and nowhere else in the ledger.
        self.rolled_back = gaps.NO_GAPS  # Likewise, but what they had taught was taken out of the ledger for us.
        self._catalog, self._counts, self._book, self._learn = catalog, counts, book, learn

    @property
    def horizon(self) -> int:
        """Impressions before this are forgotten."""
        through = self.clicks_through
        return min(self.window.horizon(through), self.confirmed - self.window.longest_ms(through))

    def keep_from(self, horizon: int) -> None:
        """Forget nothing after this time until `confirmed` is next set."""
        self.confirmed = min(self.confirmed, horizon + self.window.longest_ms(self.clicks_through))

    def open(self, impressions: Arrays) -> None:
        first = len(self.impressions)
        self.adopt(impressions, np.full_like(self.cutoffs, BEFORE_TIME))
        self.journal.opened(impressions)
        rows = np.arange(first, len(self.impressions))
        if len(ruled := self._ruled(rows)):
            self._accounts.reserve(*self._billing(ruled), np.ones(len(ruled)))
            self._accounts.stake(*self._billing(ruled))
        self._count_shown(rows[~self._unseen(rows)] if self._any_render else rows)
        if self.held_renders.waiting and len((early := self.held_renders.claim(impressions["key"]))["key"]):
            self._confirm(early, self.impressions.find_shown(early["key"], early["time"], BEFORE_TIME))
        if self.held.waiting and len((early := self.held.claim(impressions["key"]))["key"]):
            self._credit(early, self.impressions.find_shown(early["key"], early["time"], BEFORE_TIME))

    def adopt(self, impressions: Arrays, cutoffs: Array, their_gaps: Array | None = None) -> None:
        """Add impressions whose exposure the ledger already holds, as of the given cutoffs and gaps."""
        first = len(self.impressions)
        self.impressions.append(impressions)
        self._any_render |= bool((impressions["marks"] & AWAITS_RENDER).any())
        cutoffs = _complete(cutoffs)
        if their_gaps is not None:
            self._relearn(their_gaps, cutoffs, first)
        self._age(cutoffs, self.cutoffs, first)

    def pause_learning(self, since: int) -> None:
        """Unlearn the impressions after this time, and learn from no new ones until a click is credited."""
        if not gaps.is_open(self.gaps):
            self._toggle_gap(since)

    def _toggle_gap(self, time: int) -> None:
        before, self.gaps = self.gaps, gaps.toggled(self.gaps, time)
        self._relearn(before, self.cutoffs)

    def _relearn(self, old_gaps: Array, cutoffs: Array, first: int = 0) -> None:
        """Add or take back all that was reported of the rows that have left or entered a gap."""
        if np.array_equal(old_gaps, self.gaps):
            return
        times = self.impressions["time"][first:]
        sign = gaps.inside(old_gaps, times).astype(np.int8) - gaps.inside(self.gaps, times)
        moved = np.flatnonzero(sign * ~gaps.inside(self.rolled_back, times))
        moved = moved[~self._unseen(moved + first)]
        rows, amounts = moved + first, sign[moved].astype(np.float64)
        clicked = self.impressions["marks"][rows] & CLICKED != 0
        exposure = _exposure(times[moved], cutoffs)
        self._tell(TRIES, rows, amounts, self._learn)
        self._tell(CLICKS, rows[clicked], amounts[clicked], self._learn)
        self._tell(EXPOSURE, rows, amounts * exposure, self._learn)

    def click(self, clicks: Clicks, stamps: Array) -> Array:
        """Credit clicks, and hold those whose impression is unknown. Returns the rewarded ones' times."""
        return self._credit(*self._match(clicks, stamps, self.held))

    def render(self, renders: Clicks, stamps: Array) -> None:
        """Count these decisions as shown, and hold the renders whose decision is unknown."""
        self._confirm(*self._match(renders, stamps, self.held_renders))

    def _match(self, clicks: Clicks, stamps: Array, held: HeldEvents) -> tuple[Arrays, Array]:
        events = {
            "key": clicks.key,
            "time": clicks.time,
            "ad_key": clicks.ad_key,
            "receipt": clicks.receipt,
            "stamp": stamps,
        }
        rows = self.impressions.find_shown(clicks.key, clicks.time, self.horizon)
        known = rows >= 0
        if self.horizon < (past_grace := self.window.horizon(self.clicks_through)):
            # What is kept only for want of confirmation takes timely events. A late one is an orphan as ever.
            shown = self.impressions["time"][rows[known]]
            known[rows >= 0] = (shown >= past_grace) | self.window.covers(shown, clicks.time[known])
        if not known.all():
            held.hold(take(events, ~known))
            events, rows = take(events, known), rows[known]
        return events, rows

    def _names_its_ad(self, events: Arrays, rows: Array) -> Array:
        named = events["ad_key"]
        fits: Array = (named == MISSING) | (named == self._catalog.index.keys[self.impressions["ad"][rows]])
        return fits

    def _unseen(self, rows: Array) -> Array:
        unseen: Array = self.impressions["marks"][rows] & (AWAITS_RENDER | RENDERED) == AWAITS_RENDER
        return unseen

    def _lapsed(self, rows: Array) -> Array:
        """Which of these have given back what they reserved. To count one now could overspend."""
        lapsed: Array = self._unseen(rows) & (self.impressions["time"][rows] <= self.cutoffs[-1])
        return lapsed

    def _confirm(self, renders: Arrays, rows: Array) -> None:
        timely = self.window.covers(self.impressions["time"][rows], renders["time"])
        rows = np.unique(rows[timely & self._names_its_ad(renders, rows) & ~self._lapsed(rows)])
        self.renders_matched += len(rows)
        self._mark_rendered(rows)

    def _mark_rendered(self, rows: Array) -> None:
        if len(rows := rows[self._unseen(rows)]):
            times = self._mark(rows, RENDERED)["time"]
            self._count_shown(rows)
            exposure = _exposure(times, self.cutoffs)
            self._report(EXPOSURE, rows[exposure > 0], exposure[exposure > 0])

    def _mark(self, rows: Array, mark: int) -> Arrays:
        self.impressions["marks"][rows] |= mark
        marks = {name: self.impressions[name][rows] for name in ("key", "time", "shard", "marks")}
        self.journal.marked(marks)
        return marks

    def _count_shown(self, rows: Array) -> None:
        self._report(TRIES, rows, np.ones(len(rows)))
        if len(ruled := self._ruled(rows)):
            self._accounts.bill_impressions(*self._billing(ruled))

    def _ruled(self, rows: Array) -> Array:
        return rows[self._has_account(rows)] if self._any_render or len(self._catalog.terms) > 1 else rows[:0]

    def _has_account(self, rows: Array) -> Array:
        """The books alone are enough for a free impression that has no campaign and needs no render."""
        has: Array = (self.impressions["terms"][rows] > 0) | (self.impressions["marks"][rows] & AWAITS_RENDER > 0)
        return has

    def _billing(self, rows: Array) -> tuple[Array, Array, Array]:
        return self.impressions["ad"][rows], self.impressions["terms"][rows], self.impressions["time"][rows]

    def _age(self, old: Array, new: Array, first: int = 0) -> None:
        rows, amounts = self.impressions.exposure_changes(old[:-1], new[:-1], first)
        if len(self._catalog.terms) > 1:
            self._accounts.expose(*self._billing(rows), amounts)
        self._report(EXPOSURE, *self._only_seen(rows, amounts))
        if self._any_render:
            rows, amounts = self.impressions.exposure_changes(old[-1:], new[-1:], first)
            unseen = self._unseen(rows)
            self._accounts.reserve(*self._billing(rows[unseen]), -np.sign(amounts[unseen]))

    def _only_seen(self, rows: Array, amounts: Array) -> tuple[Array, Array]:
        seen = ~self._unseen(rows) if self._any_render else slice(None)
        return rows[seen], amounts[seen]

    def _credit(self, clicks: Arrays, rows: Array) -> Array:
        impressions = self.impressions
        new = self.journal.admit(clicks["receipt"], impressions["shard"][rows])
        matching = new & self._names_its_ad(clicks, rows)
        timely = matching & self.window.covers(impressions["time"][rows], clicks["time"])
        if self._any_render:
            timely &= ~self._lapsed(rows)
        first = np.flatnonzero(timely & (impressions["marks"][rows] & CLICKED == 0))
        first = first[group_equal(rows[first].astype(np.uint64))[1]]

        read, matched, in_time = (int(np.count_nonzero(mask)) for mask in (new, matching, timely))
        self._counts["mismatched_clicks"] += read - matched
        self._counts["late_clicks"] += matched - in_time
        self._counts["duplicate_clicks"] += in_time - len(first)
        self._counts["clicks"] += len(first)
        if len(first):
            if gaps.is_open(self.gaps):
                # By the click's own time: if a tracker's backlog arrives after all, the gap shrinks to nothing.
                self._toggle_gap(int(clicks["time"][first].min()))
            rows = rows[first]
            self._mark_rendered(rows)  # A click implies a render.
            marks = self._mark(rows, CLICKED)
            if len(ruled := self._ruled(rows)):
                self._accounts.bill_clicks(*self._billing(ruled))
            # Clocks differ, so a click may seem to precede its request.
            delay = np.maximum(clicks["time"][first] - marks["time"], 0)
            self.delays.add(marks["key"], self._catalog.index.keys[impressions["ad"][rows]], marks["time"], delay)
            self._report(CLICKS, rows, np.ones(len(rows)))
        times: Array = clicks["time"][first]
        return times

    def settle(self) -> None:
        """Bring exposure up to `clicks_through`, and forget impressions past their grace."""
        cutoffs = self._cutoffs_by(self.delays)
        self._age(self.cutoffs, cutoffs)
        self.cutoffs = cutoffs
        self.impressions.expire(self.horizon)
        if len(self.gaps):
            self.gaps = gaps.since(self.gaps, self.horizon - _GAP_MEMORY_MS)

    def exposure_due(self) -> tuple[Array, Array]:
        """The ads and amounts that `settle` would report. Changes nothing."""
        cutoffs = self._cutoffs_by(copy(self.delays))
        rows, amounts = self._only_seen(*self.impressions.exposure_changes(self.cutoffs[:-1], cutoffs[:-1]))
        return self.impressions["ad"][rows], amounts

    def _cutoffs_by(self, delays: DelayCurve) -> Array:
        delays.update(self.clicks_through)
        ages = np.append(delays.ages, self.window.longest_ms(self.clicks_through) + _RENDER_GRACE_MS)
        cutoffs: Array = np.maximum(self.clicks_through - ages, BEFORE_TIME)
        return cutoffs

    def _report(self, column: int, rows: Array, amounts: Array) -> None:
        if column in _FLOOR_COUNTS:
            self._counts[_FLOOR_COUNTS[column]] += int(np.count_nonzero(self.impressions["marks"][rows] & BY_FLOOR))
        if len(self.gaps) or len(self.rolled_back):
            times = self.impressions["time"][rows]
            untaught = gaps.inside(self.gaps, times) | gaps.inside(self.rolled_back, times)
            self._tell(column, rows[untaught], amounts[untaught], self._book)
            rows, amounts = rows[~untaught], amounts[~untaught]
        self._tell(column, rows, amounts, self._book, self._learn)

    def _tell(self, column: int, all_rows: Array, amounts: Array, *listeners: Listener) -> None:
        impressions = self.impressions
        for start in range(0, len(all_rows), _FEEDBACK_ROWS):
            rows = all_rows[start : start + _FEEDBACK_ROWS]
            feedback = Feedback(
                column,
                amounts[start : start + _FEEDBACK_ROWS],
                impressions["key"][rows],
                self._catalog.index.keys[impressions["ad"][rows]],
                impressions["propensity"][rows],
                impressions.features(rows),
            )
            for listener in listeners:
                listener(feedback)

    def progress(self) -> Arrays:
        """All state but the impressions and the held clicks."""
        times = {"clicks_through": np.array(self.clicks_through), "cutoffs": self.cutoffs, "gaps": self.gaps}
        return {**times, **nest(delays=self.delays.state())}

    def resume(self, progress: Arrays) -> None:
        self.clicks_through, self.cutoffs = int(progress["clicks_through"]), _complete(progress["cutoffs"])
        self.gaps = progress["gaps"]
        self.delays.load(section(progress, "delays"))

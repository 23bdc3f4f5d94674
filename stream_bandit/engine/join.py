"""Joins clicks and renders to impressions, and reports each try, click and step of exposure exactly once."""

from collections import Counter
from collections.abc import Callable
from copy import copy

import numpy as np

from stream_bandit.columns.bundle import nest, section
from stream_bandit.columns.fifo import take
from stream_bandit.columns.hashing import MISSING
from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.engine import gaps
from stream_bandit.engine.batches import Clicks
from stream_bandit.engine.billing import Billing
from stream_bandit.engine.catalog import Catalog
from stream_bandit.engine.clock import AFTER_TIME, BEFORE_TIME
from stream_bandit.engine.delay import LEVELS, DelayCurve
from stream_bandit.engine.held import HeldEvents
from stream_bandit.engine.impressions import AWAITS_RENDER, CLICKED, RENDERED, OpenImpressions, exposure_at
from stream_bandit.engine.renders import RENDER_GRACE_MS, Renders
from stream_bandit.engine.rules.accounts import Accounts
from stream_bandit.engine.teaching import Learner, Teacher
from stream_bandit.engine.window import Window
from stream_bandit.evidence import CLICKS, EXPOSURE, TRIES, Tally

Stamps = Callable[[], Array]  # for events that have to be held
_BEFORE_ALL = np.full(len(LEVELS) + 1, BEFORE_TIME)


def _complete(cutoffs: Array) -> Array:
    """State in format 1 has no cutoff for renders."""
    return np.append(cutoffs, _BEFORE_ALL[len(cutoffs) :])


@kernel
def _judge(
    rows: Array, named: Array, new: Array, timely: Array, ads: Array, ad_keys: Array, marks: Array, mark: int
) -> tuple[Array, int, int, int]:
    """The first good event for each impression that lacks the mark; and how many are mismatched, late or repeats."""
    first = np.empty(len(rows), np.int64)
    count = mismatched = late = repeated = 0
    for at in range(len(rows)):
        if not new[at]:
            continue
        if named[at] != MISSING and named[at] != ad_keys[ads[rows[at]]]:
            mismatched += 1
        elif not timely[at]:
            late += 1
        elif marks[rows[at]] & mark:
            repeated += 1
        else:
            marks[rows[at]] |= mark  # only so that a repeat within this call is seen
            first[count] = at
            count += 1
    for at in range(count):
        marks[rows[first[at]]] ^= mark
    return first[:count], mismatched, late, repeated


class Journal:
    """Hears of every change to the join. This one keeps nothing; a service's feeds its checkpoints."""

    def opened(self, impressions: Arrays) -> None:
        """These impressions were added."""

    def marked(self, marks: Arrays) -> None:
        """The impressions with these keys, times and shards gained these marks."""

    def sighted(self, sightings: Arrays) -> None:
        """These decisions count toward frequency caps."""

    def left_unserved(self, requests: Arrays) -> None:
        """The requests with these keys, times and shards got no ad."""

    def admit(self, receipts: Array, shards: Array) -> Array:
        """Which of these events their impression's shard has not counted before."""
        return np.ones(len(receipts), bool)


class Join:
    def __init__(
        self, window_ms: int, catalog: Catalog, counts: Counter[str], books: Tally, learn: Learner, accounts: Accounts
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
        self.cutoffs = _BEFORE_ALL
        self.renders_matched = 0  # for monitoring only, so it is not saved
        self._renders = Renders(self.impressions)
        self.teacher = Teacher(self.impressions, self._renders, catalog, learn)
        self._billing = Billing(self.impressions, self._renders, catalog, counts, books, accounts)
        self._catalog, self._counts = catalog, counts

    @property
    def horizon(self) -> int:
        """Impressions before this are forgotten."""
        through = self.clicks_through
        return min(self.window.horizon(through), self.confirmed - self.window.longest_ms(through))

    @property
    def is_paused(self) -> bool:
        return gaps.is_open(self.teacher.gaps)

    def keep_from(self, horizon: int) -> None:
        """Forget nothing after this time until `confirmed` is next set."""
        self.confirmed = min(self.confirmed, horizon + self.window.longest_ms(self.clicks_through))

    def open(self, impressions: Arrays) -> None:
        first = len(self.impressions)
        if self._append(impressions) <= max(self.cutoffs.tolist()):
            self._age(_BEFORE_ALL, self.cutoffs, first)
        self.journal.opened(impressions)
        rows = np.arange(first, len(self.impressions))
        self.teacher.untaught += len(rows)
        self._billing.decided(rows)
        self._billing.shown(rows[self._renders.seen(rows)])
        if self.held_renders.waiting and len((early := self.held_renders.claim(impressions["key"]))["key"]):
            self._confirm(early, self.impressions.find_shown(early["key"], early["time"], BEFORE_TIME))
        if self.held.waiting and len((early := self.held.claim(impressions["key"]))["key"]):
            self._credit(early, self.impressions.find_shown(early["key"], early["time"], BEFORE_TIME))

    def adopt(self, impressions: Arrays, cutoffs: Array, their_gaps: Array | None = None) -> None:
        """Add impressions whose exposure the ledger already holds, as of the given cutoffs and gaps."""
        self.teacher.catch_up()
        first, cutoffs = len(self.impressions), _complete(cutoffs)
        self._append(impressions)
        if their_gaps is not None:
            self.teacher.relearn(their_gaps, cutoffs, first)
        self._age(cutoffs, self.cutoffs, first)

    def _append(self, impressions: Arrays) -> int:
        earliest, marks = self.impressions.append(impressions)
        self._renders.in_use |= bool(marks & AWAITS_RENDER)
        return earliest

    def keep_shards(self, shards: list[int]) -> None:
        self.teacher.catch_up()
        self.impressions.keep(np.isin(self.impressions["shard"], shards))

    def pause_learning(self, since: int) -> None:
        """Unlearn the impressions after this time, and learn from no new ones until a click is credited."""
        if not self.is_paused:
            self.teacher.toggle_gap(since, self.cutoffs)

    def click(self, clicks: Clicks, stamps: Stamps) -> Array:
        """Credit clicks, and hold those whose impression is unknown. Returns the rewarded ones' times."""
        return self._credit(*self._match(clicks, stamps, self.held))

    def render(self, renders: Clicks, stamps: Stamps) -> None:
        """Count these decisions as shown, and hold the renders whose decision is unknown."""
        self._confirm(*self._match(renders, stamps, self.held_renders))

    def _match(self, clicks: Clicks, stamps: Stamps, held: HeldEvents) -> tuple[Arrays, Array]:
        events = {"key": clicks.key, "time": clicks.time, "ad_key": clicks.ad_key, "receipt": clicks.receipt}
        horizon = self.horizon
        rows = self.impressions.find_shown(clicks.key, clicks.time, horizon)
        known = rows >= 0
        if horizon < (past_grace := self.window.horizon(self.clicks_through)):
            # What is kept only for want of confirmation takes timely events. A late one is an orphan as ever.
            shown = self.impressions["time"][rows[known]]
            known[rows >= 0] = (shown >= past_grace) | self.window.covers(shown, clicks.time[known])
        if np.count_nonzero(known) < len(known):
            held.hold(take({**events, "stamp": stamps()}, ~known))
            events, rows = take(events, known), rows[known]
        return events, rows

    def _judge(self, events: Arrays, rows: Array, new: Array, mark: int) -> tuple[Array, int, int, int]:
        timely = self.window.covers(self.impressions["time"][rows], events["time"])
        if self._renders.in_use:
            timely &= ~self._renders.lapsed(rows, self.cutoffs[-1])
        ads, marks = self.impressions["ad"], self.impressions["marks"]
        return _judge(rows, events["ad_key"], new, timely, ads, self._catalog.index.keys, marks, mark)

    def _confirm(self, renders: Arrays, rows: Array) -> None:
        first, _, _, repeated = self._judge(renders, rows, np.ones(len(rows), bool), RENDERED)
        self.renders_matched += len(first) + repeated
        rows = np.sort(rows[first])
        self._count_rendered(rows[self._renders.unseen(rows)])

    def _count_rendered(self, rows: Array) -> None:
        if len(rows):
            exposure = exposure_at(self._mark(rows, RENDERED)["time"], self.cutoffs)
            self._billing.shown(rows)
            self.teacher.teach(TRIES, rows, np.ones(len(rows)))
            self.teacher.teach(EXPOSURE, rows[exposure > 0], exposure[exposure > 0])

    def _mark(self, rows: Array, mark: int) -> Arrays:
        self.impressions["marks"][rows] |= mark
        marks = {name: self.impressions[name][rows] for name in ("key", "time", "shard", "marks")}
        self.journal.marked(marks)
        return marks

    def _credit(self, clicks: Arrays, rows: Array) -> Array:
        impressions, counts = self.impressions, self._counts
        new = self.journal.admit(clicks["receipt"], impressions["shard"][rows])
        first, mismatched, late, duplicate = self._judge(clicks, rows, new, CLICKED)
        counts["mismatched_clicks"] += mismatched
        counts["late_clicks"] += late
        counts["duplicate_clicks"] += duplicate
        counts["clicks"] += len(first)
        times: Array = clicks["time"][first]
        if len(first):
            rows = rows[first]
            if self.is_paused:
                # By the click's own time: if a tracker's backlog arrives after all, the gap shrinks to nothing.
                self.teacher.toggle_gap(int(times.min()), self.cutoffs)
            if self._renders.in_use:  # A click implies a render.
                self._count_rendered(rows[self._renders.unseen(rows)])
            marks = self._mark(rows, CLICKED)
            self._billing.clicked(rows)
            # Clocks differ, so a click may seem to precede its request.
            delay = np.maximum(times - marks["time"], 0)
            self.delays.add(marks["key"], self._catalog.index.keys[impressions["ad"][rows]], marks["time"], delay)
            self.teacher.teach(CLICKS, rows, np.ones(len(rows)))
        return times

    def settle(self) -> None:
        """Bring tries and exposure up to `clicks_through`, and forget impressions past their grace."""
        self.teacher.catch_up()
        cutoffs = self._cutoffs_by(self.delays)
        self._age(self.cutoffs, cutoffs)
        self.cutoffs, horizon = cutoffs, self.horizon
        self.impressions.expire(horizon)
        self.teacher.forget_gaps(horizon)

    def exposure_due(self) -> tuple[Array, Array]:
        """The ads and amounts that `settle` would report. Changes nothing."""
        rows, amounts = self.impressions.exposure_changes(self.cutoffs[:-1], self._cutoffs_by(copy(self.delays))[:-1])
        seen = self._renders.seen(rows)
        return self.impressions["ad"][rows[seen]], amounts[seen]

    def _age(self, old: Array, new: Array, first: int = 0) -> None:
        rows, amounts = self.impressions.exposure_changes(old[:-1], new[:-1], first)
        self._billing.exposed(rows, amounts)
        seen = self._renders.seen(rows)
        self.teacher.teach(EXPOSURE, rows[seen], amounts[seen])
        if self._renders.in_use:
            rows, amounts = self.impressions.exposure_changes(old[-1:], new[-1:], first)
            unseen = self._renders.unseen(rows)
            self._billing.lapsed(rows[unseen], np.sign(amounts[unseen]))

    def _cutoffs_by(self, delays: DelayCurve) -> Array:
        delays.update(self.clicks_through)
        ages = [*delays.ages.tolist(), self.window.longest_ms(self.clicks_through) + RENDER_GRACE_MS]
        return np.array([max(self.clicks_through - age, BEFORE_TIME) for age in ages])

    def progress(self) -> Arrays:
        """All state but the impressions and the held clicks."""
        times = {"clicks_through": np.array(self.clicks_through), "cutoffs": self.cutoffs, "gaps": self.teacher.gaps}
        return {**times, **nest(delays=self.delays.state())}

    def resume(self, progress: Arrays) -> None:
        self.clicks_through, self.cutoffs = int(progress["clicks_through"]), _complete(progress["cutoffs"])
        self.teacher.gaps = progress["gaps"]
        self.delays.load(section(progress, "delays"))

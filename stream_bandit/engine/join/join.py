"""Joins events to their impressions, and tells the sinks of each outcome exactly once."""

from collections import Counter
from collections.abc import Callable, Collection
from copy import copy
from typing import Final, TypeAlias

import numpy as np

from stream_bandit.columns.fifo import take
from stream_bandit.columns.hashing import MISSING
from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.engine.batches import Events
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.event_time import BEFORE_TIME, EventTime
from stream_bandit.engine.join import renders
from stream_bandit.engine.join.click_filter import ClickFilter
from stream_bandit.engine.join.delay import DelayCurve
from stream_bandit.engine.join.events import EVENT_KINDS, RENDER, EventKind, OutcomeKind, Outcomes, OutcomeSink
from stream_bandit.engine.join.gaps import Gaps, inside
from stream_bandit.engine.join.impressions import INVALID, LEVELS, RENDER_LOST, RENDERED, OpenImpressions, exposure_at
from stream_bandit.engine.join.pending import PendingEvents
from stream_bandit.engine.state import State, Table, UnsavedRows, take_rows
from stream_bandit.evidence import Ledger

# Given events' receipts and their impressions' shards, this returns which of them that shard has not counted before.
IsFirstDelivery: TypeAlias = Callable[[EventKind, Array, Array], Array]

_RENDER_GRACE_MS = 60_000  # This long after its window, a decision with no render gives back what it reserved.
_RENDER_PAUSE_MS = 60_000  # A tracker that reports in batches may send nothing for this long.
_OUTAGE_MEMORY_MS = 86_400_000  # Past the horizon, for a shard that is taken over long after its checkpoint.
_NO_CUTOFFS = np.full(len(LEVELS) + 1, BEFORE_TIME)


@kernel
def _classify(
    rows: Array,
    reported: Array,
    is_new: Array,
    is_timely: Array,
    ads: Array,
    ad_keys: Array,
    flags: Array,
    bits: tuple[int, int],
) -> tuple[Array, int, int, int]:
    """Return the first good event for each impression without the flag, and the mismatched, late and repeat counts.

    `reported` has the key of the ad that each event names, if it names one. `bits` are that flag, and the one that
    an impression has instead if such an event was invalid.
    """
    flag, rejected = bits
    accepted = np.empty(len(rows), np.int64)
    count = mismatched = late = repeated = 0
    for at in range(len(rows)):
        if not is_new[at]:
            continue
        if reported[at] != MISSING and reported[at] != ad_keys[ads[rows[at]]]:
            mismatched += 1
        elif not is_timely[at]:
            late += 1
        elif flags[rows[at]] & (flag | rejected):
            repeated += 1
        else:
            flags[rows[at]] |= flag  # This is undone below. It only reveals a repeat within this call.
            accepted[count] = at
            count += 1
    for at in range(count):
        flags[rows[accepted[at]]] ^= flag
    return accepted[:count], mismatched, late, repeated


class Join:
    scope: Final = "per_shard"

    def __init__(
        self,
        time: EventTime,
        catalog: Catalog,
        ledger: Ledger,
        invalid_click_factor: float,
        counts: Counter[str],
        is_first_delivery: IsFirstDelivery | None,
        takes_checkpoints: bool,
    ) -> None:
        self.impressions = OpenImpressions()
        self.pending = {kind: PendingEvents() for kind in EVENT_KINDS}
        self.delays = DelayCurve(time.window_ms, catalog)
        self.click_filter = ClickFilter(
            invalid_click_factor, self.impressions, self.delays, catalog, ledger, takes_checkpoints
        )
        self.gaps = Gaps()
        self._sinks: dict[OutcomeKind, list[OutcomeSink]] = {kind: [] for kind in OutcomeKind}
        self.add_sinks(self.delays)
        self.matched: Counter[str] = Counter()  # Events that found their impression, by kind. It is not saved.
        self._time, self._catalog, self._counts, self._is_first_delivery = time, catalog, counts, is_first_delivery
        # An impression at or before a cutoff has reached that level of exposure, and the sinks have been told so.
        # The last cutoff is not a level: a decision at or before it has stopped waiting for its render.
        self._cutoffs = _NO_CUTOFFS
        self._last_render_at = BEFORE_TIME  # The event time when a render last matched its impression.
        self._unsaved_impressions, self._unsaved_flags = UnsavedRows(takes_checkpoints), UnsavedRows(takes_checkpoints)

    def add_sinks(self, *sinks: OutcomeSink) -> None:
        """Give each sink its kinds of outcome from now on. Sinks hear of an outcome in the order they were added."""
        for sink in sinks:
            for kind in sink.kinds:
                self._sinks[kind].append(sink)

    def open(self, impressions: Arrays) -> None:
        """Add new impressions, which have the columns of `impressions.COLUMNS`, and wait for their events."""
        table, first = self.impressions, len(self.impressions)
        if table.append(impressions) <= max(self._cutoffs.tolist()):
            self._age(_NO_CUTOFFS, self._cutoffs, first)
        self._unsaved_impressions.add(impressions)
        rows = np.arange(first, first + len(impressions["key"]))
        self._emit(Outcomes(OutcomeKind.DECIDED, table, rows))
        self._emit(Outcomes(OutcomeKind.SHOWN, table, rows[table.has(RENDERED, rows)] if table.uses_renders else rows))
        for kind, pending in self.pending.items():
            if pending.waiting and len((early := pending.claim(impressions["key"]))["key"]):
                self._accept(kind, early, table.find_shown(early["key"], early["time"], BEFORE_TIME))

    def observe(self, kind: EventKind, events: Events, arrived: Array | int | None) -> Array:
        """Apply events to their impressions, and hold those that have none yet. Returns the accepted events' times."""
        columns = {"key": events.key, "time": events.time, "ad_key": events.ad_key, "receipt": events.receipt}
        horizon = self._time.horizon
        rows = self.impressions.find_shown(events.key, events.time, horizon)
        is_known = rows >= 0
        if horizon < (grace_start := self._time.grace_start):
            # Expired impressions that are not yet evicted still accept events dated inside their window.
            decided = self.impressions["time"][rows[is_known]]
            is_known[rows >= 0] = (decided >= grace_start) | self._time.is_timely(decided, events.time[is_known])
        if np.count_nonzero(is_known) < len(is_known):
            stamps = self._time.arrival_stamps(events.time) if arrived is None else np.full(len(events), arrived)
            self.pending[kind].hold(take({**columns, "stamp": stamps}, ~is_known))
            columns, rows = take(columns, is_known), rows[is_known]
        return self._accept(kind, columns, rows)

    def age(self) -> None:
        """Bring every impression's exposure up to the watermark."""
        cutoffs = self._cutoffs_by(self.delays)
        self._age(self._cutoffs, cutoffs)
        self._cutoffs = cutoffs

    def aging_due(self) -> Outcomes:
        """Return what `age` would emit now, without changing anything."""
        cutoffs = self._cutoffs_by(copy(self.delays))
        rows, exposure = self.impressions.exposure_changes(self._cutoffs[:-1], cutoffs[:-1])
        return Outcomes(OutcomeKind.AGED, self.impressions, rows, exposure=exposure)

    def renders_have_stopped(self) -> bool:
        """Return whether the newest decisions lie in a silence, and no render is arriving for older ones either."""
        table = self.impressions
        if not (table.uses_renders and len(table)) or self._time.now <= self._last_render_at + _RENDER_PAUSE_MS:
            return False
        return bool(renders.in_silence(table, np.arange(len(table) - 1, len(table)))[0])

    def expire(self) -> None:
        """Forget the impressions before the horizon. This renumbers the rows."""
        horizon = self._time.horizon
        for rows in (self.impressions, self._unsaved_impressions, self._unsaved_flags):
            rows.expire(horizon)
        self.click_filter.expire(self._time.certain)
        self.gaps.forget_outages(horizon - _OUTAGE_MEMORY_MS)

    def start_outage(self, since: int) -> None:
        """Start a gap in learning, and take back what was learned from the impressions since then."""
        self._set_outages(self.gaps.outages, since)

    def end_outage(self, until: int) -> None:
        """End the latest outage at this time, even if it had ended later, and learn from the impressions after it."""
        self._set_outages(self.gaps.outages if self.gaps.in_outage else self.gaps.outages[:-1], until)

    def keep_shards(self, shards: Collection[int]) -> None:
        self.impressions.keep(np.isin(self.impressions["shard"], list(shards)))

    def save(self, changes_only: bool) -> State:
        """The cutoffs and outages say what the sinks have been told of these impressions."""
        told = {"cutoffs": self._cutoffs, "outages": self.gaps.outages}
        if not changes_only:
            return {**told, "impressions": Table([self.impressions.contents()]), "last_render_at": self._last_render_at}
        rows = {"impressions": self._unsaved_impressions.take(), "flags": self._unsaved_flags.take()}
        return {**told, **rows, "handover": self._time.handover(self.impressions.newest)}

    def load(self, state: State) -> None:
        cutoffs, outages, horizon = state["cutoffs"], state["outages"], BEFORE_TIME
        self._last_render_at = state.get("last_render_at", self._last_render_at)
        if not len(self.impressions):
            self._cutoffs, self.gaps.outages = cutoffs, outages
        if handover := state.get("handover"):
            self._time.take_over(handover)
            self.age()
            horizon = handover["horizon"]
        if batch := state.get("impressions"):
            if len(batch["time"]) and batch["time"].min() < horizon:
                batch = take_rows(batch, np.flatnonzero(batch["time"] >= horizon))
            first = len(self.impressions)
            self.impressions.append(batch)
            if handover:
                self.click_filter.recall(first)
            self._correct(outages, cutoffs, first)
            self._age(cutoffs, self._cutoffs, first)

    def _emit(self, outcomes: Outcomes) -> None:
        if len(outcomes.rows):
            for sink in self._sinks[outcomes.kind]:
                if sink.takes_corrections or not outcomes.is_correction:
                    sink.apply(outcomes)

    def _accept(self, kind: EventKind, events: Arrays, rows: Array) -> Array:
        """Record the events that count, given each one's impression, and return their times."""
        table, counts = self.impressions, self._counts
        is_new = np.ones(len(rows), bool)
        if kind.has_totals and self._is_first_delivery:
            is_new = self._is_first_delivery(kind, events["receipt"], table["shard"][rows])
        request_times = table["time"][rows]
        is_timely = self._time.is_timely(request_times, events["time"])
        if table.uses_renders:
            # A lapsed decision has given back what it reserved, so counting it now could overspend.
            is_timely &= table.has(RENDERED, rows) | (request_times > self._cutoffs[-1])
        accepted, mismatched, late, repeated = _classify(
            rows,
            events["ad_key"],
            is_new,
            is_timely,
            table["ad"],
            self._catalog.index.keys,
            table["flags"],
            (kind.flag, INVALID * kind.is_filtered),
        )
        self.matched[kind.name] += len(accepted) + repeated
        if kind.has_totals:
            counts[f"mismatched_{kind.name}s"] += mismatched
            counts[f"late_{kind.name}s"] += late
            counts[f"duplicate_{kind.name}s"] += repeated
        if kind is RENDER and len(accepted):
            self._last_render_at = max(self._time.now, int(events["time"][accepted].min()))
        if kind.is_filtered and len(accepted):
            now = max(int(events["time"][accepted].max()), self._time.watermark)
            is_invalid = self.click_filter.are_invalid(rows[accepted], now)
            if np.count_nonzero(is_invalid):
                self._reject(kind, rows[accepted[is_invalid]])
                accepted = accepted[~is_invalid]
        times: Array = events["time"][accepted]
        if len(accepted):
            self._record(kind, rows[accepted], times)
        return times

    def _record(self, kind: EventKind, rows: Array, event_times: Array) -> None:
        table = self.impressions
        if kind.implies and np.count_nonzero(is_known := table.has(kind.implies.flag, rows)) < len(rows):
            self._record(kind.implies, rows[~is_known], event_times[~is_known])
        self._set_flag(rows, kind.flag)
        if kind.has_totals:
            self._counts[f"{kind.name}s"] += len(rows)
        self._emit(Outcomes(kind.outcome, table, rows, 1, self._exposure(kind, rows, self._cutoffs), event_times))

    def _reject(self, kind: EventKind, rows: Array) -> None:
        """Count invalid events, and take back what was learned from their impressions. They say nothing of the ad."""
        table = self.impressions
        self._set_flag(rows, INVALID)
        table.has_invalid = True
        self._counts[f"invalid_{kind.name}s"] += len(rows)
        rows = rows[table.has(RENDERED, rows) & ~self.gaps.contain(table["time"][rows])]
        exposure = self._exposure(RENDER, rows, self._cutoffs)
        self._emit(Outcomes(OutcomeKind.SHOWN, table, rows, -1, exposure, is_correction=True))

    def _set_flag(self, rows: Array, flag: int) -> None:
        table = self.impressions
        table["flags"][rows] |= flag
        if self._unsaved_flags.is_kept and len(rows):
            self._unsaved_flags.add({name: table[name][rows] for name in ("key", "time", "shard", "slot", "flags")})

    def _exposure(self, kind: EventKind, rows: Array, cutoffs: Array) -> Array | None:
        """An impression that is shown late brings the exposure that it has gained since it was decided."""
        return exposure_at(self.impressions["time"][rows], cutoffs[:-1]) if kind.outcome is OutcomeKind.SHOWN else None

    def _set_outages(self, earlier: Array, last: int) -> None:
        before, self.gaps.outages = self.gaps.outages, np.append(earlier, earlier.max(initial=last))
        self._correct(before, self._cutoffs)

    def _correct(self, old_outages: Array, cutoffs: Array, first: int = 0) -> None:
        """Take back the outcomes of rows that are now in an outage, and restate those of rows that no longer are."""
        if np.array_equal(old_outages, self.gaps.outages):
            return
        times = self.impressions["time"][first:]
        signs = inside(old_outages, times).astype(np.int8) - inside(self.gaps.outages, times)
        signs *= ~inside(self.gaps.rollbacks, times) & (self.impressions["flags"][first:] & INVALID == 0)
        for sign in (1, -1):
            rows = first + np.flatnonzero(signs == sign)
            for kind in EVENT_KINDS:
                own = rows[self.impressions.has(kind.flag, rows)]
                exposure = self._exposure(kind, own, cutoffs)
                self._emit(Outcomes(kind.outcome, self.impressions, own, sign, exposure, is_correction=True))

    def _age(self, old: Array, new: Array, first: int = 0) -> None:
        """Emit the changes between two sets of cutoffs, for the rows from `first` on."""
        table = self.impressions
        rows, exposure = table.exposure_changes(old[:-1], new[:-1], first)
        self._emit(Outcomes(OutcomeKind.AGED, table, rows, exposure=exposure))
        if table.uses_renders:
            rows, _ = table.exposure_changes(old[-1:], new[-1:], first)
            rows = rows[~table.has(RENDERED | RENDER_LOST, rows)]
            if new[-1] > old[-1]:
                # An ad may well have been displayed while the tracker was silent, so it keeps its place under limits.
                is_lost = renders.in_silence(table, rows)
                self._set_flag(rows[is_lost], RENDER_LOST)
                self._emit(Outcomes(OutcomeKind.LAPSED, table, rows[~is_lost]))
            else:  # Time was taken back, so the decisions in between wait for their renders again.
                self._emit(Outcomes(OutcomeKind.LAPSED, table, rows, -1))

    def _cutoffs_by(self, delays: DelayCurve) -> Array:
        watermark = self._time.watermark
        delays.update(watermark)
        ages = [*delays.ages.tolist(), self._time.longest_window_ms + _RENDER_GRACE_MS]
        return np.array([max(watermark - age, BEFORE_TIME) for age in ages])

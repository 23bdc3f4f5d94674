"""Where and when an ad may run: placements, targeting, flights and schedules, worked out once for each kind of request.

An ad is allowed when the request has one of the listed (name, value) pairs for each of the ad's conditions, and none
of the pairs that it rules out. Requests are of one kind if they have the same listed pairs, and the same flights and
schedules are running at their times.
"""

from typing import NamedTuple

import numpy as np

from stream_bandit.columns.hashing import key_of, mix
from stream_bandit.columns.kernel import Array, kernel, resized
from stream_bandit.columns.key_index import KeyIndex, bucket_of, group_equal
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.batches import Requests
from stream_bandit.engine.catalog.dayparts import WEEK_MINUTES
from stream_bandit.engine.catalog.rule_columns import PLACEMENT, RuleColumns, pair_key

_MOST_CELLS = 32_000_000  # Kinds of request times ads.
_MOST_KINDS = 16_384  # Each kind makes it slower to hold an ad back.
_RULED_OUT = -128  # An ad's count of conditions met is set to this, from which it cannot climb back to 0.


class _Matches(NamedTuple):
    """What each request of a batch has that targeting asks about."""

    kind: Array  # [requests] A key that is equal for requests of one kind.
    time: Array
    minute: Array  # [requests] The last minute of the week at which any schedule changed. It is empty if there is none.
    offsets: Array  # [requests + 1] Where each request's entries start in the next two.
    names: Array
    pairs: Array  # The numbers of the pairs that some active ad lists.


@kernel
def _listed_pair(known: tuple[Array, Array, Array], name: np.uint64, value: np.uint64) -> int:
    """Return the pair's number, or -1 if no active ad lists it."""
    buckets, keys, listings = known
    pair = np.int64(buckets[bucket_of(buckets, keys, pair_key(name, value))])
    return int(pair) if 0 <= 2 * pair < len(listings) - 1 and listings[2 * pair] < listings[2 * pair + 2] else -1


@kernel
def _match(
    when: tuple[Array, Array, Array],
    placement: tuple[np.uint64, Array],
    context: tuple[Array, Array, Array],
    tags: tuple[Array, Array, Array],
    known: tuple[Array, Array, Array],
) -> tuple[Array, Array, Array, Array]:
    """Return the `kind`, `offsets`, `names` and `pairs` of _Matches."""
    times, minutes, flight_bounds = when
    (placement_name, placements), pair_keys = placement, known[1]
    context_offsets, context_names, context_values = context
    tag_offsets, tag_names, tag_values = tags
    kinds, offsets = np.empty(len(times), np.uint64), np.zeros(len(times) + 1, np.int64)
    most, end = len(times) + len(context_names) + len(tag_names), 0
    names, pairs = np.empty(most, np.uint64), np.empty(most, np.int64)
    for row, time in enumerate(times):
        # Each entry is written in the next free place, which it keeps only if it counts.
        names[end], pairs[end] = placement_name, _listed_pair(known, placement_name, placements[row])
        end += pairs[end] >= 0
        for at in range(context_offsets[row], context_offsets[row + 1]):
            names[end], pairs[end] = context_names[at], _listed_pair(known, context_names[at], context_values[at])
            counts = pairs[end] >= 0 and names[end] != placement_name
            for later in range(at + 1, context_offsets[row + 1] if counts else 0):
                counts &= context_names[later] != names[end]  # Avro lets a map repeat a key, and the last counts.
            end += counts
        for at in range(tag_offsets[row], tag_offsets[row + 1]):
            names[end], pairs[end] = tag_names[at], _listed_pair(known, tag_names[at], tag_values[at])
            end += pairs[end] >= 0 and names[end] != placement_name
        offsets[row + 1] = end

        period, beyond = 0, len(flight_bounds)
        while period < beyond:
            middle = (period + beyond) // 2
            period, beyond = (middle + 1, beyond) if flight_bounds[middle] <= time else (period, middle)
        kinds[row] = mix(np.uint64(period * WEEK_MINUTES + (minutes[row] if len(minutes) else 0)))
        # Keys are summed, not numbers: a tag may be repeated, and twice one small number's hash can be another's.
        for at in range(offsets[row], end):
            kinds[row] += mix(pair_keys[pairs[at]])
    return kinds, offsets, names, pairs


@kernel
def _apply_schedules(schedules: tuple[Array, Array, Array, Array], minute: int) -> None:
    """Set each scheduled ad's starting count to _RULED_OUT, or to 0 if its schedule holds this minute of the week."""
    ads, spans, starting_count, applied_minute = schedules
    applied_minute[0] = minute
    for ad in ads:
        starting_count[ad] = _RULED_OUT
    for at, ad in enumerate(ads):
        if spans[at, 0] <= minute < spans[at, 1]:
            starting_count[ad] = 0


@kernel
def _fill_targeted(
    allowed: Array,
    rows: Array,
    matches: _Matches,
    ads_by_pair: Ragged,
    rules: tuple[Array, Array, Array],
    schedules: tuple[Array, Array, Array, Array],
) -> None:
    """Fill in which ads target each new kind, given the row of one request of that kind. This uses up its `pairs`."""
    _, times, minutes, offsets, names, pairs = matches
    listings, listing_ads = ads_by_pair
    conditions, starts, ends = rules
    starting_count, applied_minute = schedules[2:]
    met, last_met = np.empty(len(conditions), np.int8), np.full(len(conditions), -1, np.int32)
    for kind, row in enumerate(rows):
        if len(minutes) and minutes[row] != applied_minute[0]:
            _apply_schedules(schedules, minutes[row])
        for ad in range(len(conditions)):
            met[ad] = starting_count[ad]
        # All values of a name are taken together, so that several of them meet its condition only once.
        for first in range(offsets[row], offsets[row + 1]):
            for at in range(first, offsets[row + 1] if pairs[first] >= 0 else 0):
                if names[at] == names[first]:
                    pair, pairs[at] = pairs[at], -1
                    for listing in range(listings[2 * pair], listings[2 * pair + 1]):
                        ad = listing_ads[listing]
                        met[ad] += last_met[ad] != first
                        last_met[ad] = first
                    for listing in range(listings[2 * pair + 1], listings[2 * pair + 2]):
                        met[listing_ads[listing]] = _RULED_OUT
        time = times[row]
        for ad in range(len(conditions)):
            allowed[kind, ad] = (met[ad] == conditions[ad]) & (starts[ad] <= time) & (time < ends[ad])


class Targeted(NamedTuple):
    """The ads that target each request of a batch. It holds until `Targeting` is next called."""

    table: Array  # [at least `known` kinds, active ads]
    kinds: Array  # [requests] Each request's row in the table.
    unchanged: int  # So many rows are as they were after the last call.
    known: int  # So many rows are in use.


class Targeting:
    """A table of the ads that target each kind of request."""

    def __init__(self, rules: RuleColumns, indexes: Array, active_index: Array) -> None:
        """`indexes` are the active ads' ad indexes, and `active_index` maps each ad index back, or to -1."""
        flights, ads = rules.flights[indexes].T.copy(), len(indexes)
        self._rules = rules.condition_count[indexes], flights[0], flights[1]
        self._flight_bounds, self._pairs = np.sort(flights, axis=None), rules.pairs
        self._ads_by_pair = Ragged.grouped(rules.listed_pairs, 2 * len(rules.pairs), active_index[rules.listing_ads])
        self._schedules, scheduled = rules.schedules, active_index[rules.schedules.ads]
        spans = rules.schedules.spans[scheduled >= 0]
        self._schedule_state = scheduled[scheduled >= 0], spans, np.zeros(ads, np.int8), np.full(1, -1)
        self._last_change = np.zeros(WEEK_MINUTES + 1 if len(spans) else 0, np.int64)  # By minute of the week.
        self._last_change[spans] = spans
        np.maximum.accumulate(self._last_change, out=self._last_change)
        self._most_kinds = max(16, _MOST_CELLS // max(1, ads))
        self._kinds, self._table = KeyIndex(), np.zeros((1, ads), bool)

    def most_at_once(self, requests: Requests) -> int:
        """Return how many of the first requests are of few enough kinds to fit in the table."""
        if len(requests) <= self._most_kinds:
            return len(requests)
        first = group_equal(self._matches(requests).kind)[1]
        return int(first[self._most_kinds]) if len(first) > self._most_kinds else len(requests)

    def match(self, requests: Requests) -> Targeted:
        matches = self._matches(requests)
        if len(self._kinds) > min(self._most_kinds, _MOST_KINDS):
            self._kinds = KeyIndex()
        known = len(self._kinds)
        kinds = self._kinds.add(matches.kind)
        if len(self._kinds) > known:
            self._make_room(len(self._kinds))
            first = group_equal(matches.kind)[1]
            rows = first[kinds[first] >= known]
            _fill_targeted(self._table[known:], rows, matches, self._ads_by_pair, self._rules, self._schedule_state)
        return Targeted(self._table, kinds, known, len(self._kinds))

    def _matches(self, requests: Requests) -> _Matches:
        minutes = self._last_change
        if len(minutes):
            minutes = minutes[self._schedules.minutes_of_week(requests.time)]
        kinds, offsets, names, pairs = _match(
            (requests.time, minutes, self._flight_bounds),
            (key_of(PLACEMENT), requests.placement),
            (*requests.context_names, requests.context_values.values),
            (*requests.tag_names, requests.tag_values.values),
            (*self._pairs.table, self._ads_by_pair.offsets),
        )
        return _Matches(kinds, requests.time, minutes, offsets, names, pairs)

    def _make_room(self, kinds: int) -> None:
        if kinds > len(self._table):
            self._table = resized(self._table, max(kinds, min(2 * kinds, 2 * self._most_kinds)))

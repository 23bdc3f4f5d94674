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
_UNREACHABLE = 127  # No ad has so many conditions.
_DENSE_ONE_IN = 8  # A pair that more than one ad in so many target gets a flag for every ad, which is quicker to apply.


class _Matches(NamedTuple):
    """What each request of a batch has that targeting asks about."""

    kind: Array  # [requests] A key that is equal for requests of one kind.
    time: Array
    moment: (
        Array  # [requests] The flights' period times WEEK_MINUTES, plus the last minute at which a schedule changed.
    )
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
) -> tuple[Array, Array, Array, Array, Array]:
    """Return the fields of _Matches, but for `time`. The minutes in `when` are empty if no ad has a schedule."""
    times, minutes, flight_bounds = when
    (placement_name, placements), pair_keys = placement, known[1]
    context_offsets, context_names, context_values = context
    tag_offsets, tag_names, tag_values = tags
    kinds, offsets = np.empty(len(times), np.uint64), np.zeros(len(times) + 1, np.int64)
    moments, most, end = np.empty_like(times), len(times) + len(context_names) + len(tag_names), 0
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
        moments[row] = period * WEEK_MINUTES + (minutes[row] if len(minutes) else 0)
        kinds[row] = mix(np.uint64(moments[row]))
        # Keys are summed, not numbers: a tag may be repeated, and twice one small number's hash can be another's.
        for at in range(offsets[row], end):
            kinds[row] += mix(pair_keys[pairs[at]])
    return kinds, moments, offsets, names, pairs


@kernel
def _last_changes(spans: Array) -> Array:
    """Return for each minute of the week the latest, up to itself, at which one of these spans starts or ends."""
    last = np.zeros(WEEK_MINUTES + 1 if len(spans) else 0, np.int64)
    for at in range(len(spans)):
        last[spans[at, 0]], last[spans[at, 1]] = spans[at, 0], spans[at, 1]
    for minute in range(1, len(last)):
        last[minute] = max(last[minute], last[minute - 1])
    return last


class _Timing(NamedTuple):
    """The active ads' flights and schedules, and what they came to at one moment."""

    flights: Array  # [ads, 2]
    span_ads: Array  # [spans] Active indexes, or -1.
    spans: Array  # [spans, 2] As in `Schedules`.
    conditions: Array  # [ads] How many conditions the ad has.
    needed: Array  # [ads] The same where the ad is running, and else _UNREACHABLE.
    moment: Array  # [1] The moment that `needed` is for.


@kernel
def _move_to(timing: _Timing, moment: int, time: int) -> None:
    flights, span_ads, spans, conditions, needed, _ = timing
    timing.moment[0], minute = moment, moment % WEEK_MINUTES
    is_scheduled = np.ones(len(needed) + 1, np.bool_)
    for ad in span_ads:
        is_scheduled[ad] = False
    for at, ad in enumerate(span_ads):
        is_scheduled[ad] |= (spans[at, 0] <= minute) & (minute < spans[at, 1])
    for ad in range(len(needed)):
        is_running = is_scheduled[ad] & (flights[ad, 0] <= time) & (time < flights[ad, 1])
        needed[ad] = conditions[ad] if is_running else _UNREACHABLE


@kernel
def _fill_targeted(
    allowed: Array,
    rows: Array,
    matches: _Matches,
    ads_by_pair: Ragged,
    dense: tuple[Array, Array, Array],
    timing: _Timing,
) -> None:
    """Fill in which ads target each new kind, given the row of one request of that kind. This uses up its `pairs`."""
    _, times, moments, offsets, names, pairs = matches
    (listings, listing_ads), (dense_row, flags, is_filled), needed = ads_by_pair, dense, timing.needed
    met, met_by = np.empty(len(needed), np.int8), np.empty(len(needed), np.int16)
    for kind, row in enumerate(rows):
        if moments[row] != timing.moment[0]:
            _move_to(timing, moments[row], times[row])
        met[:], met_by[:] = 0, -1
        # All values of a name are taken together, so that several of them meet its condition only once.
        for first in range(offsets[row], offsets[row + 1]):
            name = np.int16(first - offsets[row])
            for at in range(first, offsets[row + 1] if pairs[first] >= 0 else 0):
                if names[at] != names[first]:
                    continue
                pair, pairs[at] = pairs[at], -1
                own = dense_row[pair]
                if own < 0:
                    for listing in range(listings[2 * pair], listings[2 * pair + 1]):
                        ad = listing_ads[listing]
                        met[ad] += met_by[ad] != name
                        met_by[ad] = name
                else:
                    for listing in range(listings[2 * pair], 0 if is_filled[own] else listings[2 * pair + 1]):
                        flags[own, listing_ads[listing]] = True
                    is_filled[own] = True
                    _meet(met, met_by, flags[own], name)
                for listing in range(listings[2 * pair + 1], listings[2 * pair + 2]):
                    met[listing_ads[listing]] = _RULED_OUT
        for ad in range(len(needed)):
            allowed[kind, ad] = met[ad] == needed[ad]


@kernel
def _meet(met: Array, met_by: Array, flags: Array, name: np.int16) -> None:
    """Count a condition as met for the flagged ads, unless another value of the same name has met it."""
    for ad in range(len(flags)):
        met[ad] += flags[ad] & (met_by[ad] != name)
        met_by[ad] = name if flags[ad] else met_by[ad]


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
        flights, ads, self._schedules = rules.flights.take(indexes, axis=0), len(indexes), rules.schedules
        conditions, spans = rules.condition_count[indexes], rules.schedules.spans
        span_ads = active_index[rules.schedules.ads]
        self._timing = _Timing(flights, span_ads, spans, conditions, np.empty_like(conditions), np.full(1, -1))
        self._flight_bounds, self._last_change = np.sort(flights, axis=None), _last_changes(spans)
        self._pairs = rules.pairs
        self._ads_by_pair = Ragged.grouped(rules.listed_pairs, 2 * len(rules.pairs), active_index[rules.listing_ads])
        is_dense = self._ads_by_pair.lengths[::2] > ads // _DENSE_ONE_IN
        # Each pair's row of flags or -1, the rows, and whether each has been filled, which waits until it is needed.
        dense = np.count_nonzero(is_dense)
        self._dense = np.where(is_dense, is_dense.cumsum() - 1, -1), np.zeros((dense, ads), bool), np.zeros(dense, bool)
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
            _fill_targeted(self._table[known:], rows, matches, self._ads_by_pair, self._dense, self._timing)
        return Targeted(self._table, kinds, known, len(self._kinds))

    def _matches(self, requests: Requests) -> _Matches:
        minutes = self._last_change
        if len(minutes):
            minutes = minutes[self._schedules.minutes_of_week(requests.time)]
        kinds, *found = _match(
            (requests.time, minutes, self._flight_bounds),
            (key_of(PLACEMENT), requests.placement),
            (*requests.context_names, requests.context_values.values),
            (*requests.tag_names, requests.tag_values.values),
            (*self._pairs.table, self._ads_by_pair.offsets),
        )
        return _Matches(kinds, requests.time, *found)

    def _make_room(self, kinds: int) -> None:
        if kinds > len(self._table):
            self._table = resized(self._table, max(kinds, min(2 * kinds, 2 * self._most_kinds)))

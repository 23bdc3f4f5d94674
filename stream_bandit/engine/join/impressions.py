"""The impressions that can still be clicked, as columns, with look-ups by request id and by time."""

import numpy as np

from stream_bandit import limits
from stream_bandit.columns.fifo import Fifo, KeyedFifo, newest_in_chain, older_in_chain
from stream_bandit.columns.hashing import mix
from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.columns.key_index import group_equal
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.event_time import AFTER_TIME, BEFORE_TIME
from stream_bandit.engine.state import take_rows
from stream_bandit.errors import InvalidInput

# An impression only ever gains flags. One that needs no render has RENDERED from the start.
CLICKED, AWAITS_RENDER, RENDERED, BY_FLOOR = 1, 2, 4, 128
RENDER_LOST = 8  # Its render was due while the tracker was silent, so it may have been displayed.
INVALID = 16  # It had an invalid click, and so is not learned from.
RETRY_MS = 60_000  # A request with the same id within this time is a retry.
# A batch of impressions has these columns, and "features", which holds all rows' features end to end.
COLUMNS = {
    "key": np.uint64,
    "time": np.int64,
    "shard": np.int16,
    "slot": np.uint8,
    "ad": np.int32,
    "price": np.uint32,
    "rate": np.uint8,  # The click rate that was predicted for it, as a place in RATE_OF_CODE.
    "viewer": np.uint64,  # Its user, and its place among that user's impressions. See `ClickFilter.number`.
    "propensity": np.float64,
    "flags": np.uint8,
    "feature_count": np.uint8,
}
OPTIONAL_COLUMNS = {"price": 0, "rate": 0, "viewer": 0}  # A batch may leave out one of these that is all 0.
_CODES_PER_HALVING = 12
RATE_OF_CODE = 0.5 ** (np.arange(256) / _CODES_PER_HALVING)
# An impression's exposure rises through these levels as it ages, so it is visited a fixed number of times.
# They are binary fractions, so sums of them are exact and a settled impression counts exactly 1.
LEVELS = np.array([1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64]) / 64
STEPS = np.diff(LEVELS, prepend=0.0)
_BLOCK = 256  # The earliest and latest time is kept for each block of so many rows.
_Chains = tuple[Array, Array, Array, int]


def rate_codes(rates: Array) -> Array:
    """Return the nearest place in RATE_OF_CODE for each rate."""
    codes: Array = (0.5 - np.log2(rates) * _CODES_PER_HALVING).clip(0, 255).astype(np.uint8)
    return codes


def exposure_at(times: Array, cutoffs: Array) -> Array:
    """Return the exposure of impressions with these times, given the cutoff for each of LEVELS."""
    exposure = np.zeros(len(times))
    for step, cutoff in zip(STEPS, cutoffs, strict=True):
        exposure += step * (times <= cutoff)
    return exposure


@kernel
def _first_row_since(latest: Array, offset: int, time: int) -> int:
    block = 0
    while block < len(latest) and latest[block] < time:
        block += 1
    return max(0, block * _BLOCK - offset)


@kernel
def _count_leading_before(times: Array, time: int) -> int:
    count = 0
    while count < len(times) and times[count] < time:
        count += 1
    return count


@kernel
def _find_retried(
    chains: _Chains, times: Array, shards: Array, latest: Array, key: Array, time: Array, shard: Array
) -> tuple[Array, Array, int]:
    heads, links, keys, dropped = chains
    earlier, original = np.empty(len(key), np.int64), np.empty(len(key), np.int64)
    identities, earliest, retries = np.empty(len(key), np.uint64), AFTER_TIME, 0
    for at in range(len(key)):  # A loop of its own lets the processor fetch many chains' heads at once.
        earlier[at] = newest_in_chain(heads, dropped, len(keys), key[at])
        identities[at], earliest = key[at] ^ mix(np.uint64(shard[at])), min(earliest, time[at])
    oldest = _first_row_since(latest, dropped % _BLOCK, earliest - RETRY_MS)
    group, first = group_equal(identities)
    reused = first.copy()
    for at in range(len(key)):
        row, earlier[at] = earlier[at], -1
        while row >= oldest:
            if keys[row] == key[at] and shards[row] == shard[at] and abs(times[row] - time[at]) <= RETRY_MS:
                earlier[at] = row
                break
            row = older_in_chain(links, row)
        original[at] = first[group[at]]
        if abs(time[at] - time[original[at]]) > RETRY_MS:
            # An id used again after more than a minute starts afresh, and later repeats retry that use.
            if abs(time[at] - time[reused[group[at]]]) > RETRY_MS:
                reused[group[at]] = at
            original[at] = reused[group[at]]
        retries += earlier[at] >= 0 or original[at] != at
    return earlier, original, retries


@kernel
def _find_shown(chains: _Chains, times: Array, horizon: int, key: Array, time: Array) -> Array:
    heads, links, keys, dropped = chains
    found = np.full(len(key), -1)
    for at in range(len(key)):
        best, row = -1, newest_in_chain(heads, dropped, len(keys), key[at])
        while row >= 0:
            if keys[row] == key[at] and times[row] >= horizon:
                # If an id was used several times, take the latest use before the event, or else the earliest.
                later = times[best] < times[row] <= time[at]
                if best < 0 or later or times[best] > max(time[at], times[row]):
                    best = row
            row = older_in_chain(links, row)
        found[at] = best
    return found


@kernel
def _index_blocks(
    rows: tuple[Array, Array, Array, Array], earliest: Array, latest: Array, offset: int, first: int, feature: int
) -> tuple[int, int]:
    times, flags, feature_count, first_feature = rows
    soonest, all_flags = AFTER_TIME, 0
    for row in range(first, len(times)):
        block = (row + offset) // _BLOCK
        earliest[block] = min(earliest[block], times[row])
        latest[block] = max(latest[block], times[row])
        # Serial numbers wrap at 2**32, which is more than the features that can be open at once.
        first_feature[row] = feature
        feature += feature_count[row]
        soonest, all_flags = min(soonest, times[row]), all_flags | flags[row]
    return soonest, all_flags


@kernel
def _describe(
    rows: Array, columns: tuple[Array, ...], ad_keys: Array, features: Array, dropped: int
) -> tuple[Array, ...]:
    keys, ads, propensities, feature_count, first_feature = columns
    key, ad_key, propensity = np.empty(len(rows), np.uint64), np.empty(len(rows), np.uint64), np.empty(len(rows))
    offsets = np.zeros(len(rows) + 1, np.int64)
    for at in range(len(rows)):
        row = rows[at]
        key[at], ad_key[at], propensity[at] = keys[row], ad_keys[ads[row]], propensities[row]
        offsets[at + 1] = offsets[at] + feature_count[row]
    values = np.empty(offsets[-1], np.uint32)
    for at in range(len(rows)):
        # Unsigned indexes spare Numba the check for ones that count from the end.
        start, to = np.uint64((first_feature[rows[at]] - dropped) & 0xFFFFFFFF), np.uint64(offsets[at])
        for item in range(offsets[at + 1] - offsets[at]):
            values[to + np.uint64(item)] = features[start + np.uint64(item)]
    return key, ad_key, propensity, offsets, values


@kernel
def _exposure_changes(
    earliest: Array, latest: Array, times: Array, offset: int, first: int, old: Array, new: Array
) -> tuple[Array, Array]:
    rows, amounts = np.empty(len(times) - first, np.int64), np.empty(len(times) - first)
    count, change = 0, np.empty(_BLOCK)
    for block in range((first + offset) // _BLOCK, len(earliest)):
        start, end = max(first, block * _BLOCK - offset), min(len(times), (block + 1) * _BLOCK - offset)
        crossed = False
        for level in range(len(old)):
            was, now, step = old[level], new[level], STEPS[level]
            if was != now and latest[block] > min(was, now) and earliest[block] <= max(was, now):
                for at in range(end - start):
                    time = times[np.uint64(start + at)]
                    change[at] = (change[at] if crossed else 0.0) + step * (int(time <= now) - int(time <= was))
                crossed = True
        for at in range(end - start if crossed else 0):
            if change[at]:
                rows[count], amounts[count] = start + at, change[at]
                count += 1
    return rows[:count], amounts[:count]


class OpenImpressions:
    """Rows are in arrival order, which is close to time order. Each block's span of time lets scans skip it."""

    def __init__(self) -> None:
        self.uses_renders = False  # Whether any impression has had to wait for a render.
        self.has_invalid = False  # Whether any has had an invalid click.
        self._clear()

    def _clear(self) -> None:
        self._rows = KeyedFifo({**COLUMNS, "first_feature": np.uint32})
        self._features = Fifo({"feature": np.uint32})
        self._blocks = Fifo({"earliest": np.int64, "latest": np.int64})

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, column: str) -> Array:
        return self._rows[column]

    @property
    def newest(self) -> int:
        return int(self._blocks["latest"].max(initial=BEFORE_TIME))

    @property
    def _offset(self) -> int:
        """How far into its block the first row lies."""
        return self._rows.dropped % _BLOCK

    def has(self, flag: int, rows: Array) -> Array:
        has_flag: Array = self._rows["flags"][rows] & flag != 0
        return has_flag

    def check_room(self, count: int) -> None:
        if len(self) + count > limits.MAX_OPEN_IMPRESSIONS:
            raise InvalidInput(
                f"One engine holds at most {limits.MAX_OPEN_IMPRESSIONS} open impressions. "
                "Shorten the click window, or add workers."
            )

    def append(self, batch: Arrays) -> int:
        """Add a batch of impressions, and return its earliest time."""
        rows, blocks, columns = self._rows, self._blocks, OPTIONAL_COLUMNS | batch
        first, feature = len(rows), self._features.dropped + len(self._features)
        self._features.append(len(batch["features"]), {"feature": columns.pop("features")})
        rows.append(len(batch["key"]), columns)
        offset = self._offset
        if (new_blocks := -(-(len(rows) + offset) // _BLOCK) - len(blocks)) > 0:
            blocks.append(new_blocks, {"earliest": 2**63 - 1, "latest": -(2**63)})
        indexed = rows["time"], rows["flags"], rows["feature_count"], rows["first_feature"]
        earliest, flags = _index_blocks(indexed, blocks["earliest"], blocks["latest"], offset, first, feature)
        self.uses_renders |= bool(flags & AWAITS_RENDER)
        self.has_invalid |= bool(flags & INVALID)
        return earliest

    def describe(self, rows: Array, ad_keys: Array) -> tuple[Array, Array, Array, Ragged]:
        """Return these rows' keys, ad keys, propensities and features. `ad_keys` is by ad index."""
        own, features = self._rows, self._features
        columns = own["key"], own["ad"], own["propensity"], own["feature_count"], own["first_feature"]
        key, ad_key, propensity, offsets, values = _describe(
            rows, columns, ad_keys, features["feature"], features.dropped
        )
        return key, ad_key, propensity, Ragged(offsets, values)

    def contents(self) -> Arrays:
        return {"features": self._features["feature"], **{name: self[name] for name in COLUMNS}}

    def find_retried(self, key: Array, time: Array, shard: Array) -> tuple[Array, Array, int]:
        """Find the retries among these requests.

        Returns the open row that each repeats, or -1; the request of this batch that each repeats, or its own row;
        and the number of retries.
        """
        rows = self._rows
        return _find_retried(rows.chains(), rows["time"], rows["shard"], self._blocks["latest"], key, time, shard)

    def find_shown(self, key: Array, time: Array, horizon: int) -> Array:
        """Return the row that each event belongs to, or -1. Rows before the horizon are ignored."""
        return _find_shown(self._rows.chains(), self["time"], horizon, key, time)

    def exposure_changes(self, old: Array, new: Array, first: int = 0) -> tuple[Array, Array]:
        """Return the rows from `first` on whose exposure differs between two sets of cutoffs, and by how much.

        A row has reached a level if its time is at or before that level's cutoff.
        """
        blocks = self._blocks
        return _exposure_changes(blocks["earliest"], blocks["latest"], self["time"], self._offset, first, old, new)

    def expire(self, horizon: int) -> None:
        """Drop the rows before the horizon, as far as they stand at the front."""
        if count := _count_leading_before(self["time"], horizon):
            self._features.drop_first(int(self["feature_count"][:count].sum()))
            self._blocks.drop_first((count + self._offset) // _BLOCK)
            self._rows.drop_first(count)
        # One row dated far ahead keeps all behind it from expiring, so sweep when a sample shows enough of those.
        elif np.count_nonzero(self["time"][:: _BLOCK + 1] < horizon) > 16 + len(self._blocks) // 4:
            self.keep(self["time"] >= horizon)

    def keep(self, wanted: Array) -> None:
        kept = take_rows(self.contents(), np.flatnonzero(wanted))
        self._clear()
        self.append(kept)

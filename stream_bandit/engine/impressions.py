"""The impressions that can still be clicked, in arrays."""

import numpy as np

from stream_bandit import limits
from stream_bandit.columns.fifo import Fifo, KeyedFifo, newest_in_chain, older_in_chain
from stream_bandit.columns.hashing import mix
from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.columns.key_index import group_equal
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.clock import AFTER_TIME, BEFORE_TIME
from stream_bandit.engine.delay import STEPS
from stream_bandit.errors import InvalidInput

CLICKED, AWAITS_RENDER, RENDERED = 1, 2, 4  # An impression only ever gains marks.
BY_FLOOR = 128
RETRY_MS = 60_000
# With "features", their values end to end, these are a batch of impressions wherever one is passed or stored.
COLUMNS = {
    "key": np.uint64,
    "time": np.int64,
    "ad": np.int32,
    "propensity": np.float64,
    "shard": np.int16,
    "marks": np.uint8,
    "feature_count": np.uint8,
    "terms": np.uint32,  # numbered by the catalog's Terms; a batch may leave it out if all are 0
}
_BLOCK = 256
_Chains = tuple[Array, Array, Array, int]


def take_impressions(batch: Arrays, rows: Array) -> Arrays:
    features = Ragged.from_lengths(batch["feature_count"], batch["features"]).take(rows)
    return {name: features.values if name == "features" else column[rows] for name, column in batch.items()}


def exposure_at(times: Array, cutoffs: Array) -> Array:
    exposure = np.zeros(len(times))
    for step, cutoff in zip(STEPS, cutoffs[:-1], strict=True):
        exposure += step * (times <= cutoff)
    return exposure


@kernel
def _first_since(latest: Array, skew: int, time: int) -> int:
    block = 0
    while block < len(latest) and latest[block] < time:
        block += 1
    return max(0, block * _BLOCK - skew)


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
    oldest = _first_since(latest, dropped % _BLOCK, earliest - RETRY_MS)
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
                # Of several uses of one id: the latest that precedes the event, else the earliest.
                later = times[best] < times[row] <= time[at]
                if best < 0 or later or times[best] > max(time[at], times[row]):
                    best = row
            row = older_in_chain(links, row)
        found[at] = best
    return found


@kernel
def _index(
    rows: tuple[Array, Array, Array, Array], earliest: Array, latest: Array, skew: int, first: int, feature: int
) -> tuple[int, int]:
    times, marks, feature_count, first_feature = rows
    soonest, all_marks = AFTER_TIME, 0
    for row in range(first, len(times)):
        block = (row + skew) // _BLOCK
        earliest[block] = min(earliest[block], times[row])
        latest[block] = max(latest[block], times[row])
        # Serial numbers wrap at 2**32, which is more than the features that can be open at once.
        first_feature[row] = feature
        feature += feature_count[row]
        soonest, all_marks = min(soonest, times[row]), all_marks | marks[row]
    return soonest, all_marks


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
        # Unsigned, so that Numba need not allow for indexes that count from the end.
        start, to = np.uint64((first_feature[rows[at]] - dropped) & 0xFFFFFFFF), np.uint64(offsets[at])
        for item in range(offsets[at + 1] - offsets[at]):
            values[to + np.uint64(item)] = features[start + np.uint64(item)]
    return key, ad_key, propensity, offsets, values


@kernel
def _exposure_changes(
    earliest: Array, latest: Array, times: Array, skew: int, first: int, old: Array, new: Array
) -> tuple[Array, Array]:
    rows, amounts = np.empty(len(times) - first, np.int64), np.empty(len(times) - first)
    count, change = 0, np.empty(_BLOCK)
    for block in range((first + skew) // _BLOCK, len(earliest)):
        start, end = max(first, block * _BLOCK - skew), min(len(times), (block + 1) * _BLOCK - skew)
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
    """Rows are in arrival order, which is close to time order; each block's span of time lets scans skip it."""

    def __init__(self) -> None:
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
    def _skew(self) -> int:
        return self._rows.dropped % _BLOCK

    def check_room(self, count: int) -> None:
        if len(self) + count > limits.MAX_OPEN_IMPRESSIONS:
            raise InvalidInput(
                f"One engine holds at most {limits.MAX_OPEN_IMPRESSIONS} open impressions. "
                "Shorten the click window, or add workers."
            )

    def append(self, batch: Arrays) -> tuple[int, int]:
        """Returns the batch's earliest time, and every mark that it has."""
        rows, blocks, columns = self._rows, self._blocks, {"terms": 0, **batch}
        first, feature = len(rows), self._features.dropped + len(self._features)
        self._features.append(len(batch["features"]), {"feature": columns.pop("features")})
        rows.append(len(batch["key"]), columns)
        skew = self._skew
        if (new_blocks := -(-(len(rows) + skew) // _BLOCK) - len(blocks)) > 0:
            blocks.append(new_blocks, {"earliest": 2**63 - 1, "latest": -(2**63)})
        indexed = rows["time"], rows["marks"], rows["feature_count"], rows["first_feature"]
        return _index(indexed, blocks["earliest"], blocks["latest"], skew, first, feature)

    def describe(self, rows: Array, ad_keys: Array) -> tuple[Array, Array, Array, Ragged]:
        """Their keys, their ads' keys (`ad_keys` is by slot), their propensities and their features."""
        own, features = self._rows, self._features
        columns = own["key"], own["ad"], own["propensity"], own["feature_count"], own["first_feature"]
        key, ad_key, propensity, offsets, values = _describe(
            rows, columns, ad_keys, features["feature"], features.dropped
        )
        return key, ad_key, propensity, Ragged(offsets, values)

    def contents(self) -> Arrays:
        return {"features": self._features["feature"], **{name: self[name] for name in COLUMNS}}

    def find_retried(self, key: Array, time: Array, shard: Array) -> tuple[Array, Array, int]:
        """The open row that each request repeats, or -1; the request that it repeats, or itself; and how many do."""
        rows = self._rows
        return _find_retried(rows.chains(), rows["time"], rows["shard"], self._blocks["latest"], key, time, shard)

    def find_shown(self, key: Array, time: Array, horizon: int) -> Array:
        """The row that each event is about, or -1. Rows from before the horizon are as good as gone."""
        return _find_shown(self._rows.chains(), self["time"], horizon, key, time)

    def exposure_changes(self, old: Array, new: Array, first: int = 0) -> tuple[Array, Array]:
        """The rows from `first` on whose exposure differs between two sets of cutoffs, and by how much.

        A row has reached a level if its time is at or before that level's cutoff.
        """
        blocks = self._blocks
        return _exposure_changes(blocks["earliest"], blocks["latest"], self["time"], self._skew, first, old, new)

    def expire(self, horizon: int) -> None:
        if count := min(len(self), _first_since(self._blocks["latest"], self._skew, horizon)):
            self._features.drop_first(int(self["feature_count"][:count].sum()))
            self._blocks.drop_first((count + self._skew) // _BLOCK)
            self._rows.drop_first(count)
        # A row dated far ahead holds up all those behind it, until a sample says they are worth a full sweep.
        elif np.count_nonzero(self["time"][:: _BLOCK + 1] < horizon) > 16 + len(self._blocks) // 4:
            self.keep(self["time"] >= horizon)

    def keep(self, wanted: Array) -> None:
        kept = take_impressions(self.contents(), np.flatnonzero(wanted))
        self._clear()
        self.append(kept)

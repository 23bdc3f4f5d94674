"""Frequency caps: which capped ads each user was given lately, exactly, over a sliding window."""

import numpy as np

from stream_bandit import limits
from stream_bandit.columns.fifo import KeyedFifo, newest_in_chain, older_in_chain, take
from stream_bandit.columns.hashing import MISSING, mix
from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.columns.key_index import group_equal
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.batches import Requests
from stream_bandit.engine.catalog import Catalog

_COLUMNS = {"key": np.uint64, "time": np.int64, "window_s": np.int32, "ad": np.int32, "shard": np.int16}
_GRACE_MS = 600_000  # for requests that arrive out of order
_FIRST_SWEEP = 65_536
_WITNESSES = 10  # One sighting in this many must be dated as late as a time before anything is forgotten by it.


@kernel
def _reached(
    chains: tuple[Array, Array, Array, int], seen: tuple[Array, Array, Array], rules: Array, users: Array, times: Array
) -> tuple[Array, Array]:
    heads, links, keys, dropped = chains
    seen_ads, seen_times, count = seen
    offsets, ads, counted = np.zeros(len(users) + 1, np.int64), [np.int32(0)][:0], [np.int32(0)][:0]
    for at, user in enumerate(users):
        row = newest_in_chain(heads, dropped, len(keys), user)
        while row >= 0:
            ad = seen_ads[row]
            # Later impressions count too: a request that comes out of order falls into their windows.
            if keys[row] == user and abs(times[at] - seen_times[row]) < 1000 * rules[ad, 1]:
                count[ad] += 1
                counted.append(ad)
                if count[ad] == rules[ad, 0]:
                    ads.append(ad)
            row = older_in_chain(links, row)
        while len(counted):
            count[counted.pop()] = 0
        offsets[at + 1] = len(ads)
    return offsets, np.array(ads, np.int32)


@kernel
def _may_fill(
    chains: tuple[Array, Array, Array, int], seen_ads: Array, rules: Array, users: Array, ads: Array
) -> Array:
    heads, links, keys, dropped = chains
    user, first = group_equal(users)
    fills, last, pairs = np.zeros(len(users), np.bool_), first.copy(), users.copy()
    for at in range(len(users)):
        last[user[at]], pairs[at] = at, mix(users[at]) + np.uint64(ads[at] + 1)
    pair, first = group_equal(pairs)
    count = np.zeros(len(first), np.int64)
    for at, ad in enumerate(ads):
        if rules[ad, 1] == 0 or users[at] == MISSING or last[user[at]] == at:
            continue
        # At any time, since the user's later requests each have a window of their own.
        row = newest_in_chain(heads, dropped, len(keys), users[at]) if first[pair[at]] == at else -1
        while row >= 0:
            count[pair[at]] += keys[row] == users[at] and seen_ads[row] == ad
            row = older_in_chain(links, row)
        count[pair[at]] += 1
        fills[at] = count[pair[at]] >= rules[ad, 0]
    return fills


def needed_until(sightings: Arrays) -> Array:
    until: Array = sightings["time"] + 1000 * sightings["window_s"].astype(np.int64) + _GRACE_MS
    return until


class Sightings:
    """A row for each time that a capped ad went to a known user."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._rows = KeyedFifo(_COLUMNS)
        self.sweep_at, self.swept = _FIRST_SWEEP, 0
        self._zeros = np.zeros(0, np.int64)  # by slot, for the kernel to count in

    def __len__(self) -> int:
        return len(self._rows)

    def reached(self, requests: Requests) -> Ragged:
        """For each request, the slots of the ads whose cap its user has reached."""
        if len(self._zeros) < len(self._catalog.caps):
            self._zeros = np.zeros(len(self._catalog.caps), np.int64)
        seen = self._rows["ad"], self._rows["time"], self._zeros
        return Ragged(*_reached(self._rows.chains(), seen, self._catalog.caps, requests.user, requests.time))

    def may_fill(self, users: Array, ads: Array) -> Array:
        """Which of these draws, after those before it, could hold its ad back from its user's later requests."""
        return _may_fill(self._rows.chains(), self._rows["ad"], self._catalog.caps, users, ads)

    def note(self, users: Array, times: Array, shards: Array, ads: Array) -> Arrays:
        """Remember those of these decisions that count toward a cap, and return them."""
        window_s = self._catalog.caps[:, 1][ads]
        decided = {"key": users, "time": times, "window_s": window_s.astype(np.int32), "ad": ads, "shard": shards}
        counts = (window_s > 0) & (users != MISSING)
        sightings = decided if counts.all() else take(decided, counts)
        self.append(sightings)
        return sightings

    def append(self, sightings: Arrays) -> None:
        self._rows.append(len(sightings["key"]), sightings)

    def make_room(self, count: int, now: int) -> bool:
        """Forget what no window holds any longer. False if memory is full all the same."""
        full = len(self) + count > limits.MAX_SIGHTINGS
        if len(self) >= self.sweep_at or (full and abs(now - self.swept) > _GRACE_MS):
            self.swept, times = now, self._rows["time"]
            # A long burst of wrong clocks can carry `now` away. A full memory gains no witnesses, though.
            if not full:
                now = min(now, int(np.quantile(times, 1 - 1 / _WITNESSES, method="lower")))
            self.keep(needed_until(self.contents()) > now)
            self.sweep_at = max(_FIRST_SWEEP, len(self) * 3 // 2)
        return len(self) + count <= limits.MAX_SIGHTINGS

    def contents(self) -> Arrays:
        return {name: self._rows[name] for name in _COLUMNS}

    def keep(self, wanted: Array) -> None:
        kept = take(self.contents(), wanted)
        self._rows = KeyedFifo(_COLUMNS)
        self.append(kept)

"""Frequency caps: which capped ads each user was given lately, exactly, over a sliding window."""

from collections.abc import Collection
from typing import Final

import numpy as np

from stream_bandit import limits
from stream_bandit.columns.fifo import KeyedFifo, newest_in_chain, older_in_chain, take
from stream_bandit.columns.hashing import MISSING, mix
from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.columns.key_index import group_equal
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.batches import DecisionRows, Requests
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.state import State, Table, UnsavedRows

_COLUMNS = {"key": np.uint64, "time": np.int64, "window_s": np.int32, "ad": np.int32, "shard": np.int16}
_GRACE_MS = 600_000  # Rows are kept this long past their window, for requests that arrive out of order.
_FIRST_SWEEP = 65_536
_CONFIRMING_SHARE = 0.1  # This share of the rows must be dated as late as a time before it expires any.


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
        # Count impressions from any time, since each of the user's later requests has a window of its own.
        row = newest_in_chain(heads, dropped, len(keys), users[at]) if first[pair[at]] == at else -1
        while row >= 0:
            count[pair[at]] += keys[row] == users[at] and seen_ads[row] == ad
            row = older_in_chain(links, row)
        count[pair[at]] += 1
        fills[at] = count[pair[at]] >= rules[ad, 0]
    return fills


def _needed_until(rows: Arrays) -> Array:
    until: Array = rows["time"] + 1000 * rows["window_s"].astype(np.int64) + _GRACE_MS
    return until


class FrequencyLog:
    """A row for each time that a capped ad went to a known user."""

    scope: Final = "per_shard"

    def __init__(self, catalog: Catalog, takes_checkpoints: bool) -> None:
        self._catalog, self._unsaved = catalog, UnsavedRows(takes_checkpoints, _needed_until)
        self._rows = KeyedFifo(_COLUMNS)
        self._sweep_at_size, self._swept_at = _FIRST_SWEEP, 0
        self._zeros = np.zeros(0, np.int64)  # The kernel counts in this, by ad index, and leaves it zero.

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def ads(self) -> Array:
        return self._rows["ad"]

    def reached(self, requests: Requests) -> Ragged:
        """Return for each request the ad indexes whose cap its user has reached."""
        if len(self._zeros) < len(self._catalog.caps):
            self._zeros = np.zeros(len(self._catalog.caps), np.int64)
        seen = self._rows["ad"], self._rows["time"], self._zeros
        return Ragged(*_reached(self._rows.chains(), seen, self._catalog.caps, requests.user, requests.time))

    def may_fill(self, users: Array, ads: Array) -> Array:
        """Return which draws, counting those before them, could hold their ad back from that user's later requests."""
        return _may_fill(self._rows.chains(), self._rows["ad"], self._catalog.caps, users, ads)

    def record(self, requests: Requests, decisions: DecisionRows) -> None:
        """Remember those of these decisions that count toward a cap."""
        window_s, of = self._catalog.caps[:, 1][decisions.ad].astype(np.int32), decisions.request
        counts = (window_s > 0) & (requests.user[of] != MISSING)
        if len(of := of[counts]):
            rows = {"key": requests.user[of], "time": requests.time[of], "shard": requests.shard[of]}
            rows |= {"window_s": window_s[counts], "ad": decisions.ad[counts]}
            self._rows.append(len(of), rows)
            self._unsaved.add(rows)

    def make_room(self, count: int, now: int) -> bool:
        """Forget what no window holds any longer, and return whether there is room for so many more rows."""
        is_full = len(self) + count > limits.MAX_FREQUENCY_LOG_ROWS
        if len(self) >= self._sweep_at_size or (is_full and abs(now - self._swept_at) > _GRACE_MS):
            self._swept_at = now
            # A long burst of wrong clocks can carry `now` away, so enough rows must be dated that late too. A full
            # log takes no new rows, and so cannot wait for that.
            if not is_full:
                now = min(now, int(np.quantile(self._rows["time"], 1 - _CONFIRMING_SHARE, method="lower")))
            self._keep(_needed_until(self._contents()) > now)
            self._sweep_at_size = max(_FIRST_SWEEP, len(self) * 3 // 2)
        return len(self) + count <= limits.MAX_FREQUENCY_LOG_ROWS

    def expire_unsaved(self, horizon: int) -> None:
        self._unsaved.expire(horizon)

    def sweep(self, now: int) -> None:
        """Forget old rows now, however few there are, so that they do not keep removed ads in memory."""
        if len(self):
            self._sweep_at_size = 0
            self.make_room(0, now)

    def keep_shards(self, shards: Collection[int]) -> None:
        self._keep(np.isin(self._rows["shard"], list(shards)))

    def save(self, changes_only: bool) -> State:
        if changes_only:
            return {"rows": self._unsaved.take()}
        return {"rows": Table([self._contents()]), "sweeps": [self._sweep_at_size, self._swept_at]}

    def load(self, state: State) -> None:
        self._sweep_at_size, self._swept_at = state.get("sweeps", (self._sweep_at_size, self._swept_at))
        if rows := state.get("rows"):
            self._rows.append(len(rows["key"]), rows)

    def _contents(self) -> Arrays:
        return {name: self._rows[name] for name in _COLUMNS}

    def _keep(self, wanted: Array) -> None:
        kept, self._rows = take(self._contents(), wanted), KeyedFifo(_COLUMNS)
        self._rows.append(len(kept["key"]), kept)

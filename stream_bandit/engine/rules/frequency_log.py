"""Counts toward frequency caps: what each user was given lately, exactly, over a sliding window."""

from collections.abc import Collection
from typing import Final

import numpy as np

from stream_bandit import limits
from stream_bandit.columns.fifo import KeyedFifo, newest_in_chain, older_in_chain, take
from stream_bandit.columns.hashing import MISSING, mix
from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.columns.key_index import group_equal
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.batches import NO_AD, DecisionRows, Requests
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.rules.caps import Caps, owner_keys
from stream_bandit.engine.state import State, Table, UnsavedRows

_COLUMNS = {"key": np.uint64, "time": np.int64, "window_s": np.int32, "owner": np.uint64, "shard": np.int16}
_GRACE_MS = 600_000  # Rows are kept this long past their window, for requests that arrive out of order.
_FIRST_SWEEP = 65_536
_CONFIRMING_SHARE = 0.1  # This share of the rows must be dated as late as a time before it expires any.
_MOST_EXCLUDED = 8_000_000  # Requests times the ads that campaigns' and advertisers' caps hold back from each.


@kernel
def _rows_of(chains: tuple[Array, Array, Array, int], users: Array) -> tuple[Array, Array, Array]:
    """Return the rows of these users as linked lists: each user's first place, each place's next, and its row.

    All chains are walked a step at a time together, so that the processor fetches many rows at once.
    """
    heads, links, keys, dropped = chains
    first, walkers, at_row = np.full(len(users), -1), np.arange(len(users)), np.empty(len(users), np.int64)
    for at, user in enumerate(users):
        at_row[at] = newest_in_chain(heads, dropped, len(keys), user)
    following, rows, found, walking = np.empty(0, np.int64), np.empty(0, np.int64), 0, len(users)
    while walking:
        left = 0
        for at in range(walking):
            walkers[left], at_row[left] = walkers[at], at_row[at]
            left += at_row[at] >= 0
        walking = left
        if found + walking > len(rows):
            following = np.concatenate((following, np.empty(found + 2 * walking, np.int64)))
            rows = np.concatenate((rows, np.empty(found + 2 * walking, np.int64)))
        for at in range(walking):
            row, walker = at_row[at], walkers[at]
            is_own = keys[row] == users[walker]
            following[found], rows[found] = first[walker], row
            first[walker] += is_own * (found - first[walker])
            found += is_own
            at_row[at] = older_in_chain(links, row)
    return first, following[:found], rows[:found]


@kernel
def _reached(
    lists: tuple[Array, Array],
    seen: tuple[Array, Array, Array],
    caps: tuple[Array, Array, Array, Array],
    times: Array,
) -> tuple[Array, Array]:
    first, following = lists
    owners, seen_times, count = seen
    cap_offsets, most, window_s, holds_back = caps
    offsets, held, counted = np.zeros(len(first) + 1, np.int64), [np.int32(0)][:0], np.empty(len(most), np.int32)
    for at, place in enumerate(first):
        distinct = 0
        while place >= 0:
            owner = owners[place]
            if holds_back[owner] >= 0:
                for cap in range(cap_offsets[owner], cap_offsets[owner + 1]):
                    # Later impressions count too: a request that comes out of order falls into their windows.
                    if abs(times[at] - seen_times[place]) < 1000 * window_s[cap]:
                        if not count[cap]:
                            counted[distinct] = cap
                            distinct += 1
                        count[cap] += 1
                        if count[cap] == most[cap]:
                            held.append(holds_back[owner])
            place = following[place]
        for each in range(distinct):
            count[counted[each]] = 0
        offsets[at + 1] = len(held)
    return offsets, np.array(held, np.int32)


@kernel
def _may_fill(
    chains: tuple[Array, Array, Array, int], seen_owners: Array, caps: tuple[Array, Array], users: Array, owners: Array
) -> Array:
    """`owners` is [draws, scopes], with -1 where no cap counts the draw."""
    heads, links, keys, dropped = chains
    owner_keys, lowest_cap = caps
    user, first = group_equal(users)
    fills, last, pairs = np.zeros(len(users), np.bool_), first.copy(), users.copy()
    for at in range(len(users)):
        last[user[at]] = at
    for scope in range(owners.shape[1]):
        for at in range(len(users)):
            pairs[at] = mix(users[at]) + np.uint64(owners[at, scope] + 1)
        pair, first = group_equal(pairs)
        count = np.zeros(len(first), np.int64)
        for at in range(len(users)):
            owner = owners[at, scope]
            if owner < 0 or users[at] == MISSING or last[user[at]] == at:
                continue
            # Count impressions from any time, since each of the user's later requests has a window of its own.
            row = newest_in_chain(heads, dropped, len(keys), users[at]) if first[pair[at]] == at else -1
            while row >= 0:
                count[pair[at]] += keys[row] == users[at] and seen_owners[row] == owner_keys[owner]
                row = older_in_chain(links, row)
            count[pair[at]] += 1
            fills[at] |= count[pair[at]] >= lowest_cap[owner]
    return fills


def _needed_until(rows: Arrays) -> Array:
    until: Array = rows["time"] + 1000 * rows["window_s"].astype(np.int64) + _GRACE_MS
    return until


class FrequencyLog:
    """A row for each time that a known user was given an ad, for each owner of a cap that counts it."""

    scope: Final = "per_shard"

    def __init__(self, catalog: Catalog, takes_checkpoints: bool) -> None:
        self._catalog, self._unsaved = catalog, UnsavedRows(takes_checkpoints, _needed_until)
        self._rows = KeyedFifo(_COLUMNS)
        self._sweep_at_size, self._swept_at = _FIRST_SWEEP, 0
        self._zeros = np.zeros(0, np.int64)  # The kernel counts in this, by cap, and leaves it zero.

    def __len__(self) -> int:
        return len(self._rows)

    def reached(self, caps: Caps, requests: Requests) -> Ragged:
        """Return for each request the ads and groups whose cap its user has reached, as `Caps` numbers them."""
        if len(self._zeros) < len(caps.cap):
            self._zeros = np.zeros(len(caps.cap), np.int64)
        first, following, rows = _rows_of(self._rows.chains(), requests.user)
        seen = caps.index.find(self._rows["owner"].take(rows)), self._rows["time"].take(rows), self._zeros
        rules = caps.offsets, caps.cap, caps.window_s, caps.holds_back
        return Ragged(*_reached((first, following), seen, rules, requests.time))

    def most_at_once(self, caps: Caps, requests: Requests) -> int:
        """Return for how many of the first requests the ads that caps hold back can be listed in bounded memory."""
        if len(requests) * caps.members <= _MOST_EXCLUDED:
            return len(requests)
        counts = caps.ad_counts(self.reached(caps, requests))
        return max(1, int(np.searchsorted(counts.cumsum(), _MOST_EXCLUDED, "right")))

    def may_fill(self, caps: Caps, users: Array, drawn: Array) -> Array:
        """Return which draws, counting those before them, could hold ads back from that user's later requests.

        The draws are active indexes, or -1.
        """
        rules = caps.index.keys, caps.lowest_cap
        return _may_fill(self._rows.chains(), self._rows["owner"], rules, users, caps.owners.take(drawn, axis=0))

    def record(self, caps: Caps, requests: Requests, decisions: DecisionRows) -> None:
        """Remember those of these decisions that count toward a cap.

        A decision counts for the campaign and advertiser that it names, which the ad may since have left.
        """
        known = ((decisions.ad != NO_AD) & (requests.user[decisions.request] != MISSING)).nonzero()[0]
        if not caps.scopes or not len(known):
            return
        ads, prices = decisions.ad[known], decisions.price[known]
        owners = np.concatenate([owner_keys(self._catalog, scope, ads, prices) for scope in caps.scopes])
        window_s = caps.longest_window_s[caps.index.find(owners)]
        if len(counted := window_s.nonzero()[0]):
            of = decisions.request[known[counted % len(known)]]
            rows = {"key": requests.user[of], "time": requests.time[of], "shard": requests.shard[of]}
            rows |= {"window_s": window_s[counted].astype(np.int32), "owner": owners[counted]}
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
        """Forget old rows now, however few there are, so that a log that no longer grows is still emptied."""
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

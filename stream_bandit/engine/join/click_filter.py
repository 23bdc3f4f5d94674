"""Finds invalid clicks: those of a user who clicks far more often than people do, on one ad or on all.

Each impression is numbered twice: among all that its user was shown, and among that user's views of the same ad.
So however late a click comes, it says how many impressions lie between the user's first and latest clicked ones.
docs/delivery.md states the rule.
"""

from collections.abc import Collection
from typing import Final

import numpy as np

from stream_bandit.columns.hashing import MISSING, mix
from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.join.delay import DelayCurve
from stream_bandit.engine.join.impressions import CLICKED, INVALID, LEVELS, STEPS, OpenImpressions
from stream_bandit.engine.state import State
from stream_bandit.evidence import CLICKS, EXPOSURE, TRIES, Ledger, cell_keys

DEFAULT_FACTOR = 50.0
_FREE_CLICKS = 5  # A user's first clicks of a day are always valid.
_EVIDENCE = np.log(100)  # The log likelihood ratio at which a rate counts as above the limit.
_MANY_CLICKS, _MANY_FACTOR = 200, 1 / 8  # Past so many clicks in a day, only this part of the factor is allowed.
_LEAST_EXPOSURE = 0.03  # Even the youngest impressions count for this much, which bounds the estimated rate.
_LEAST_USUAL = 0.005  # Where clicks are rarer than this, the keenest people are further above the usual rate.
_PRIOR_RATE, _PRIOR_TRIES = 0.02, 500  # The usual rate starts here, so that the first few clicks cannot set it.
_LEAST_OTHERS, _LEAST_OTHERS_SHARE = 2000, 0.3  # With fewer impressions of other people, one id may stand for all.
_SUSPECT_RATE, _MOST_SUSPECTS = 0.2, 4096  # A checkpoint keeps up to so many entries with a click rate this high.
_DAY_S, _HOUR_S = 86_400, 3600

# The table has a fixed size. A user, or a user with an ad, may take any of the _WAYS entries that its hash names.
_ENTRIES, _WAYS = 1 << 20, 4
_ENTRY = np.dtype(
    [
        ("tag", np.uint32),  # This is 0 in a free entry.
        ("span", np.uint32),  # The impressions from the first clicked one to the latest.
        ("first_at", np.uint32),  # The times of those two, in seconds.
        ("last_at", np.uint32),  # Until there is a click, this is the time of the latest impression.
        ("clicks", np.uint32),
        ("shown", np.uint16),  # The numbers of the latest impression, and of the latest clicked one. They wrap around.
        ("clicked", np.uint16),
    ]
)


def checked_factor(factor: float) -> float:
    if factor and factor < 2:
        raise ValueError("must be at least 2, or 0 to turn the filter off")
    return factor


@kernel
def _entry_of(table: Array, user: np.uint64, ad_key: np.uint64) -> int:
    """Return where the user's entry for this ad is, making one if need be. MISSING stands for all ads."""
    key = np.uint64(mix(user ^ ad_key))
    first, tag = int(np.int64(key & np.uint64(_ENTRIES - _WAYS))), np.uint32(key >> np.uint64(32)) | np.uint32(1)
    oldest, oldest_rank = first, 2**62
    for at in range(first, first + _WAYS):
        if table[at]["tag"] == tag:
            return at
        # The entry that was used longest ago gives way, and each click counts as an hour.
        rank = int(table[at]["last_at"]) + _HOUR_S * min(int(table[at]["clicks"]), 24)
        if rank < oldest_rank:
            oldest, oldest_rank = at, rank
    entry = table[oldest]
    entry["tag"], entry["clicks"], entry["shown"] = tag, 0, 0
    return oldest


@kernel
def _number(table: Array, users: Array, ad_keys: Array, times: Array) -> Array:
    viewers = np.zeros(len(users), np.uint64)
    for row in range(len(users)):
        if users[row] != MISSING:
            user = users[row] >> np.uint64(32) | np.uint64(1)
            viewer = user
            for ad_key in (np.uint64(MISSING), ad_keys[row]):
                entry = table[_entry_of(table, user, ad_key)]
                entry["shown"] += 1
                if not entry["clicks"]:
                    entry["last_at"] = times[row] // 1000
                viewer = viewer << np.uint64(16) | np.uint64(entry["shown"])
            viewers[row] = viewer
    return viewers


@kernel
def _add_click(entry: np.void, number: int, shown_at: int, only_if_new: bool) -> None:
    ahead = np.int64(np.int16(number - np.int64(entry["clicked"])))
    if not entry["clicks"] or abs(shown_at - np.int64(entry["first_at"])) > _DAY_S:
        entry["clicks"], entry["span"], entry["clicked"] = 1, 1, number
        entry["first_at"] = entry["last_at"] = shown_at
    elif ahead > 0:
        entry["clicks"] += 1
        entry["span"] += ahead
        entry["clicked"], entry["last_at"] = number, shown_at
    elif not only_if_new:
        entry["clicks"] += 1
        entry["span"], entry["first_at"] = max(entry["span"], 1 - ahead), min(entry["first_at"], shown_at)
    # An entry that was made after this impression goes on from its number.
    if not entry["shown"] or np.int16(number - np.int64(entry["shown"])) > 0:
        entry["shown"] = number


@kernel
def _count_clicks(table: Array, clicks: tuple[Array, Array, Array], only_if_new: bool) -> tuple[Array, Array]:
    """Count these clicks, and return [clicks, 2, 5]: five figures for all of the user's ads, and five for this one.

    The first is this click's number. Then come the clicks, their span and the times of its two ends, after all these.
    Also returns where the two entries of each click are, or -1.
    """
    viewers, ad_keys, shown_at = clicks
    counts, places = np.zeros((len(viewers), 2, 5)), np.full((len(viewers), 2), -1)
    for row in range(len(viewers)):
        if viewers[row]:
            for scope, ad_key in enumerate((np.uint64(MISSING), ad_keys[row])):
                places[row, scope] = _entry_of(table, viewers[row] >> np.uint64(32), ad_key)
                number = int(np.int64(viewers[row] >> np.uint64(16 - 16 * scope))) & 0xFFFF
                _add_click(table[places[row, scope]], number, (shown_at[row] // 1000) & 0xFFFFFFFF, only_if_new)
                counts[row, scope, 0] = table[places[row, scope]]["clicks"]
    for row in range(len(viewers)):
        for scope in range(2 if viewers[row] else 0):
            entry = table[places[row, scope]]
            counts[row, scope, 1], counts[row, scope, 2] = entry["clicks"], entry["span"]
            counts[row, scope, 3], counts[row, scope, 4] = 1000.0 * entry["first_at"], 1000.0 * entry["last_at"]
    return counts, places


def _rate_of_others(sums: Array, counts: Array, prior: Array | float) -> Array:
    """Return the click rate in the ledger's `sums`, without one user's `counts` if enough is left to go by."""
    # This goes by exposure, or the user's own latest impressions would pass for other people's that got no click.
    others = sums[..., EXPOSURE] - counts[:, 2]
    has_others = others >= np.maximum(_LEAST_OTHERS, sums[..., TRIES] * _LEAST_OTHERS_SHARE)
    clicks = (sums[..., CLICKS] - has_others * counts[:, 1]).clip(0)
    tries = np.where(has_others, others, sums[..., TRIES]).clip(0)
    rate: Array = (clicks + prior * _PRIOR_TRIES) / (tries + _PRIOR_TRIES)
    return rate


class ClickFilter:
    """Counts each user's impressions and clicks, and judges new clicks by them.

    A checkpoint holds only the users who click most. A shard's new owner adds the clicks on its open impressions.
    """

    scope: Final = "per_shard"

    def __init__(
        self,
        factor: float,
        impressions: OpenImpressions,
        delays: DelayCurve,
        catalog: Catalog,
        ledger: Ledger,
        takes_checkpoints: bool,
    ) -> None:
        """A user may have `factor` times the usual odds of clicking. 0 turns the filter off."""
        self._factor, self._table = factor, np.zeros(0, _ENTRY)
        self._takes_checkpoints = takes_checkpoints
        self._repeaters: set[int] = set()  # The entries with several clicks, among which suspects are looked for.
        self._swept_on = 0  # The day of the last sweep.
        self._impressions, self._delays, self._catalog, self._ledger = impressions, delays, catalog, ledger

    def number(self, users: Array, ads: Array, times: Array) -> Array:
        """Count new impressions, and return a "viewer" for each: its user and its two numbers, or 0 with no user."""
        if not (self._factor and np.count_nonzero(users)):
            return np.zeros(len(users), np.uint64)
        return _number(self._entries(), users, self._catalog.index.keys[ads], times)

    def are_invalid(self, rows: Array, now: int) -> Array:
        """Count a new click on each of these open impressions, and return which are invalid.

        No click that has been counted so far happened after `now`.
        """
        is_invalid = np.zeros(len(rows), bool)
        if self._factor and np.count_nonzero(self._impressions["viewer"][rows]):
            order = np.argsort(rows)
            counts = self._count(rows[order], only_if_new=False)
            if len(judged := np.flatnonzero(counts[:, :, 0].max(axis=1) > _FREE_CLICKS)):
                usual_rates = self._usual_rates(rows[order[judged]], counts[judged])
                is_invalid[order[judged]] = self._is_too_often(counts[judged], usual_rates, now)
        return is_invalid

    def recall(self, first: int) -> None:
        """Count the clicks that the impressions from this row on were stored with, unless they were counted here."""
        rows = first + np.flatnonzero(self._impressions["flags"][first:] & (CLICKED | INVALID))
        if self._factor and np.count_nonzero(self._impressions["viewer"][rows]):
            self._count(rows, only_if_new=True)

    def expire(self, now: int) -> None:
        """Once a day, free the entries that have not been used for a day."""
        if (day := now // 1000 // _DAY_S) != self._swept_on:
            self._swept_on, last_at = day, self._table["last_at"]
            self._table[(last_at > 0) & (last_at < now // 1000 - _DAY_S)] = 0

    def save(self, changes_only: bool) -> State:
        used = self._suspects() if changes_only else np.flatnonzero(self._table["tag"])
        return {"swept_on": self._swept_on, "at": used.astype(np.uint32), "entries": self._table[used].view(np.uint32)}

    def load(self, state: State) -> None:
        self._swept_on = state["swept_on"]
        if len(state["at"]):
            entries = state["entries"].view(_ENTRY)
            is_news = entries["clicks"] >= self._entries()["clicks"][state["at"]]
            self._table[state["at"][is_news]] = entries[is_news]
            self._note_repeaters(state["at"])

    def keep_shards(self, shards: Collection[int]) -> None:
        """Entries do not say which shard they are of. Those of a lost one expire like any that are unused."""

    def _note_repeaters(self, places: Array) -> None:
        if self._takes_checkpoints:
            self._repeaters.update(places[self._table["clicks"][places] > 1].tolist())

    def _suspects(self) -> Array:
        """Return the entries that have the most clicks, of those with a high rate. The rest are no longer followed."""
        places = np.array(sorted(self._repeaters), np.int64)
        clicks, span = self._table["clicks"][places].astype(np.int64), self._table["span"][places]
        clicks *= (clicks > 1) & ((clicks >= _SUSPECT_RATE * span) | (clicks > _MANY_CLICKS // 2))
        suspects: Array = places[np.argsort(-clicks, kind="stable")[: min(np.count_nonzero(clicks), _MOST_SUSPECTS)]]
        self._repeaters = set(suspects.tolist())
        return suspects

    def _entries(self) -> Array:
        if not len(self._table):
            self._table = np.zeros(_ENTRIES, _ENTRY)
        return self._table

    def _count(self, rows: Array, only_if_new: bool) -> Array:
        table = self._impressions
        clicks = table["viewer"][rows], self._catalog.index.keys[table["ad"][rows]], table["time"][rows]
        counts, places = _count_clicks(self._entries(), clicks, only_if_new)
        self._note_repeaters(places[places >= 0])
        return counts

    def _usual_rates(self, rows: Array, counts: Array) -> Array:
        """Return other people's click rate on all ads, or on each impression's ad in its placement if higher."""
        _, ad_keys, _, features = self._impressions.describe(rows, self._catalog.index.keys)
        cells = self._ledger.context.get(cell_keys(ad_keys, features.values[features.offsets[:-1]]))
        overall = _rate_of_others(self._ledger.lifetime_totals()[1], counts[:, 0], _PRIOR_RATE)
        rates: Array = np.maximum(_rate_of_others(cells, counts[:, 1], overall), overall)
        return rates

    def _is_too_often(self, counts: Array, usual_rates: Array, now: int) -> Array:
        number, clicks, span, first_at, last_at = np.moveaxis(counts, -1, 0)
        if self._delays.is_known:
            # An impression counts only for the share of its clicks that could have come yet.
            ages = [now - last_at + (last_at - first_at) * part for part in (1 / 6, 1 / 2, 5 / 6)]
            span = span * np.interp(ages, self._delays.ages, LEVELS - STEPS / 2).mean(axis=0).clip(_LEAST_EXPOSURE)
        span, usual = np.maximum(span, clicks).clip(1), usual_rates.clip(1e-6, 0.99)[:, None]
        odds, rate = self._factor * usual.clip(_LEAST_USUAL) / (1 - usual), clicks / span
        limit = np.minimum(odds / (1 + odds), (3 + usual) / 4)
        evidence = clicks * np.log(rate.clip(1e-9) / limit) + (span - clicks) * np.log((1 - rate + 1e-9) / (1 - limit))
        too_often = (number > _FREE_CLICKS) & (rate > limit) & (evidence > _EVIDENCE)
        too_many = (number > _MANY_CLICKS) & (rate > max(2, self._factor * _MANY_FACTOR) * usual)
        is_invalid: Array = (too_often | too_many).any(axis=1)
        return is_invalid

"""The log that every source makes and every backtest reads: impressions with their clicks, in time order."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit.columns.hashing import keys_of
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.engine import BEFORE_TIME, Ad

NEVER = np.iinfo(np.int64).max  # The click time of an impression that had no click.
REQUEST_FIELDS = {
    "placement": pa.string(),
    "user_id": pa.string(),
    "context": pa.map_(pa.string(), pa.string()),
    "numbers": pa.map_(pa.string(), pa.float64()),
    "candidates": pa.list_(pa.string()),
    "exclude": pa.list_(pa.string()),
}
FIELDS = {
    "request_id": pa.string(),
    "time": pa.int64(),
    **REQUEST_FIELDS,
    "ad_id": pa.string(),
    "propensity": pa.float64(),
    "pricing": pa.string(),
    "bid_micros": pa.int64(),
    "click_time": pa.int64(),  # null where there was no click within the window
}

# Hears of a stage, how much of it is done, and of how much if that is known.
Progress: TypeAlias = Callable[[str, int, int | None], None]


def no_progress(stage: str, done: int, total: int | None) -> None:
    """For callers with nobody watching."""


class Period(NamedTuple):
    start: int = BEFORE_TIME
    end: int = -BEFORE_TIME  # not included

    def holds(self, times: Array) -> Array:
        return (times >= self.start) & (times < self.end)


ALL_TIME = Period()


class CatalogHistory:
    def __init__(self, changes: Iterable[tuple[int, str, Ad | None]]) -> None:
        """Each change has its offset, an ad's id, and the ad or, for a removal, None."""
        self._offsets: list[int] = []
        self._changes: list[tuple[str, Ad | None, Ad | None]] = []
        latest: dict[str, Ad | None] = {}
        for offset, ad_id, ad in changes:
            self._offsets.append(offset)
            self._changes.append((ad_id, latest.get(ad_id), ad))
            latest[ad_id] = ad
        self.ad_ids = list(latest)
        self.ad_index = KeyIndex(keys_of(self.ad_ids))  # From an ad's key to its place in `ad_ids`.
        ads = [ad for _, _, ad in self._changes if ad and ad.has_rules]
        self.has_rules = bool(ads)
        self.has_limits = any(ad.daily_budget_micros or ad.total_budget_micros or ad.max_impressions for ad in ads)

    def changes_to(self, applied: int, offset: int) -> tuple[dict[str, Ad | None], int]:
        """Return what takes a catalog that has had `applied` changes to those before `offset`, and their count.

        That may lead back, since workers read a change at slightly different times.
        """
        wanted = bisect_left(self._offsets, offset)
        ads = {ad_id: after for ad_id, _, after in self._changes[applied:wanted]}
        return ads | {ad_id: before for ad_id, before, _ in reversed(self._changes[wanted:applied])}, wanted


@dataclass
class Log:
    """Blocks have FIELDS. Those from topics add `catalog_offset`; a table of outcomes adds `outcomes`."""

    name: str
    blocks: Callable[[], Iterator[pa.RecordBatch]]
    rows: int
    catalog: CatalogHistory
    shown: Counter[str]  # rows by ad
    notes: list[str]  # everything that was left out or assumed
    priced: bool = False  # whether any row has a bid
    timed: bool = True
    delayed: bool = True  # whether it tells when clicks arrived
    all_outcomes: bool = False  # whether each row tells of every ad, in the order of `catalog.ad_ids`
    doubt: str | None = None  # why no verdict should rest on it
    totals: dict[str, int] | None = None  # of topics: impressions and clicks, open windows included


def count_values(column: pa.Array) -> dict[str, int]:
    values, counts = pc.value_counts(column.drop_null()).flatten()
    return dict(zip(values.to_pylist(), counts.to_pylist(), strict=True))


def notes_of(counts: Counter[str]) -> list[str]:
    """Keys are sentences with a place for their count."""
    return [sentence.format(f"{count:,}") for sentence, count in sorted(counts.items()) if count]

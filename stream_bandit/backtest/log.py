"""The log that every source makes and every backtest reads: impressions with their clicks, in time order."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit.backtest.reading import Reading
from stream_bandit.columns.hashing import keys_of
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.engine import BEFORE_TIME, Ad

BLOCK_ROWS = 16_384
NEVER = np.iinfo(np.int64).max  # The click time of an impression that had no click.
REQUEST_FIELDS = {
    "placement": pa.string(),
    "user_id": pa.string(),
    "context": pa.map_(pa.string(), pa.string()),
    "numbers": pa.map_(pa.string(), pa.float64()),
    "tags": pa.map_(pa.string(), pa.list_(pa.string())),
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
    "click_time": pa.int64(),  # This is null where no click came within the window.
}
# A block's column that starts with one of these holds a policy's probabilities, or the keys of segments.
COLUMN, BY = "column:", "by:"
CLOCK_KEYS = {"day": "%Y-%m-%d", "hour": "%H", "weekday": "%u %a"}  # The keys that come from a row's time.

# This is called with a stage's name, the rows done, and the total if that is known.
Progress: TypeAlias = Callable[[str, int, int | None], None]


def no_progress(stage: str, done: int, total: int | None) -> None:
    """Report nothing, for callers that show no progress."""


class Period(NamedTuple):
    """A span of epoch milliseconds. The start is in it, and the end is not."""

    start: int = BEFORE_TIME
    end: int = -BEFORE_TIME

    def holds(self, times: Array) -> Array:
        return (times >= self.start) & (times < self.end)


ALL_TIME = Period()


class CatalogHistory:
    """The catalog as it was at any offset of its topic."""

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
        self.ad_index = KeyIndex(keys_of(self.ad_ids))  # From an ad's key to its index in `ad_ids`.
        ads = [ad for _, _, ad in self._changes if ad and ad.has_rules]
        self.has_rules = bool(ads)
        self.has_limits = any(ad.daily_budget_micros or ad.total_budget_micros or ad.max_impressions for ad in ads)

    def changes_to(self, applied: int, offset: int) -> tuple[dict[str, Ad | None], int]:
        """Return the changes that take a catalog from its first `applied` changes to `offset`, and the new count.

        They may undo changes, since workers read a change at slightly different times.
        """
        wanted = bisect_left(self._offsets, offset)
        ads = {ad_id: after for ad_id, _, after in self._changes[applied:wanted]}
        return ads | {ad_id: before for ad_id, before, _ in reversed(self._changes[wanted:applied])}, wanted


@dataclass
class Log:
    """Impressions that can be read any number of times, and what is known about them.

    Each block has the columns in FIELDS, and `catalog_offset` if the catalog says which ads were eligible. Blocks
    from topics add `held_back`. Those from a file may add `sample_weight`, the columns that start with COLUMN or BY
    and, for a table with one column an ad, `outcomes`.
    """

    name: str
    blocks: Callable[[], Iterator[pa.RecordBatch]]
    rows: int
    catalog: CatalogHistory
    shown: Counter[str]  # The number of rows for each ad.
    notes: list[str]  # Everything that was left out or assumed.
    reading: Reading
    settings: dict[str, Any]  # The engine's options under which the log was joined, such as its window.
    flaws: list[str] = field(default_factory=list)  # Why no verdict should rest on this log, and what would fix that.
    priced: bool = False  # Whether any row has a bid.
    timed: bool = True  # Whether rows have real times. If not, they are a second apart.
    delayed: bool = True  # Whether the log says when clicks arrived.
    all_outcomes: bool = False  # Whether each row has every ad's outcome, in the order of `catalog.ad_ids`.
    uniform: bool = False  # Whether it has no propensities, since every eligible ad had the same chance.
    clustered: bool = False  # Whether rows may share a user or a request, and so are not independent.
    heaviest: float | None = None  # The largest sampling weight, or None if every row stands for one impression.
    totals: dict[str, int] | None = None  # All impressions and clicks in the topics, open windows included.


def click_times(block: pa.RecordBatch) -> Array:
    """Return when each row was clicked, or NEVER. Clicks are few, so this is quicker than filling the nulls."""
    column, times = block["click_time"], np.full(len(block), NEVER)
    times[column.is_valid().to_numpy(zero_copy_only=False)] = column.drop_null().to_numpy()
    return times


def count_values(column: pa.Array) -> dict[str, int]:
    """Return how often each value occurs, leaving out nulls."""
    values, counts = pc.value_counts(column.drop_null()).flatten()
    return dict(zip(values.to_pylist(), counts.to_pylist(), strict=True))


def notes_of(counts: Counter[str]) -> list[str]:
    """Return a note for each count above 0. The keys are sentences with {} where the count goes."""
    return [sentence.format(f"{count:,}") for sentence, count in sorted(counts.items()) if count]

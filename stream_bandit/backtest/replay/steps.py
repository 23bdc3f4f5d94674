"""Cuts a log into steps: runs of rows that are decided at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import pyarrow as pa

from stream_bandit.backtest.log import NEVER, REQUEST_FIELDS, Log, click_times
from stream_bandit.columns.hashing import MISSING, id_keys, keys_and_sizes, keys_of, mix
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine import Requests, requests_from

_SHORTEST, _LONGEST_FIRST = 4, 1024
_STEP_GROWTH, _LESSON_GROWTH = 2, 50  # Each has about the rows before it, divided by this.
_MOST_CELLS = 32_000_000  # This bounds rows times ads, where rules may give each row its own set of ads.


@dataclass(frozen=True)
class Step:
    """Some consecutive rows of a log, all decided under one catalog. Times are epoch milliseconds."""

    records: pa.RecordBatch
    serial: Array  # Each row's number in the log, from 0.
    catalog_offset: int
    requests: Requests
    ad: Array  # The logged ad's index in the catalog history's `ad_ids`, or -1.
    propensity: Array  # This is NaN if the file has no propensities.
    click_time: Array  # This is NEVER where there was no click.
    sample_weight: Array  # How many impressions each row stands for.
    user: Array | None  # A hash of each row's user, or else of its request. This is None if rows are independent.
    outcomes: Array | None  # Whether each ad would have been clicked, [rows, ads], if the log says so.

    def __len__(self) -> int:
        return len(self.serial)

    @property
    def clicked(self) -> Array:
        clicked: Array = self.click_time != NEVER
        return clicked

    def lessons(self, log_rows: int) -> Iterator[slice]:
        """Return the runs of these rows that a policy decides before it learns again.

        They grow along the log, as a policy that knows more changes less.
        """
        count = max(1, round(len(self) / _length(log_rows, int(self.serial[0]), _LESSON_GROWTH)))
        return starmap(slice, pairwise(len(self) * at // count for at in range(count + 1)))

    def part(self, rows: slice) -> "Step":
        """Return a step of only these rows."""
        if rows == slice(0, len(self)):
            return self
        return Step(**{name: _part(column, rows) for name, column in vars(self).items()})


def _part(column: Any, rows: slice) -> Any:
    """Return some consecutive rows of any of a step's fields, without copying them."""
    if isinstance(column, Requests):
        return Requests(**{name: _part(inner, rows) for name, inner in vars(column).items()})
    if isinstance(column, Ragged):
        offsets = column.offsets[rows.start : rows.stop + 1]
        return Ragged(offsets - offsets[0] if offsets[0] else offsets, column.values[offsets[0] : offsets[-1]])
    return column[rows] if isinstance(column, np.ndarray | pa.RecordBatch) else column


def _length(log_rows: int, done: int, growth: int) -> int:
    """Return the length of a run that follows `done` rows. The first runs have about a thousandth of the log."""
    return max(min(max(log_rows // 1000, _SHORTEST), _LONGEST_FIRST), done // growth)


def _users(records: pa.RecordBatch, own_keys: Array) -> Array:
    keys = id_keys(*keys_and_sizes(records["user_id"]))
    if not keys.all():
        keys = np.where(keys == MISSING, id_keys(*keys_and_sizes(records["request_id"])), keys)
    return (np.where(keys == MISSING, own_keys, keys) >> np.uint64(1)).astype(np.int64)


def _step(records: pa.RecordBatch, serial: Array, catalog_offset: int, log: Log) -> Step:
    given = {name: records[name] for name in REQUEST_FIELDS if records[name].null_count < len(records)}
    given.pop("user_id", None)  # Frequency caps are not applied again, so the engine need not remember users.
    requests = requests_from(records["request_id"], records["time"], **given)
    # The join is done, and ids may be missing or used twice, so each row gets a key of its own.
    requests.key = mix(serial.astype(np.uint64) + np.uint64(1))
    outcomes, names = None, records.schema.names
    if "outcomes" in names:
        outcomes = records["outcomes"].flatten().to_numpy(zero_copy_only=False).reshape(len(records), -1)
    return Step(
        records,
        serial,
        catalog_offset,
        requests,
        log.catalog.ad_index.find(keys_of(records["ad_id"])),
        records["propensity"].to_numpy(zero_copy_only=False),
        click_times(records),
        records["sample_weight"].to_numpy() if "sample_weight" in names else np.ones(len(records)),
        _users(records, requests.key) if log.clustered else None,
        outcomes,
    )


def steps_of(log: Log, length: int | None = None) -> Iterator[Step]:
    """Yield the log in steps of `length` rows. By default they start short, so that the reward model soon has data."""
    ads = log.catalog.ad_index
    done = 0
    for block in log.blocks():
        start, has_rules = 0, log.catalog.has_rules and "catalog_offset" in block.schema.names
        longest = max(1, _MOST_CELLS // len(ads)) if has_rules else len(block)
        while start < len(block):
            records = block.slice(start, min(longest, length or _length(log.rows, done, _STEP_GROWTH)))
            serial = np.arange(done, done + len(records))
            start, done = start + len(records), done + len(records)
            if "catalog_offset" not in block.schema.names:
                yield _step(records, serial, 0, log)
                continue
            offsets = records["catalog_offset"].to_numpy()
            for offset in np.unique(offsets).tolist():
                rows = np.flatnonzero(offsets == offset)
                yield _step(records if len(rows) == len(records) else records.take(rows), serial[rows], offset, log)

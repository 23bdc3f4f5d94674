"""Finds the rows that repeat an impression, as a retry or a join with a table of clicks leaves them.

A repeat has the request id, ad and placement of another row, and lies within the click window of it. The earliest
of them is kept, with the earliest of their clicks.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit.backtest.log import NEVER, click_times
from stream_bandit.backtest.sources.external_sort import ExternalSort, looked_up
from stream_bandit.columns.hashing import id_keys, keys_and_sizes, keys_of, mix
from stream_bandit.columns.kernel import Array

_REQUEST, _IMPRESSION, _TIME, _CLICK_TIME, _SERIAL = _COLUMNS = range(5)
_PARTITIONS = 256  # Only one is in memory at a time, at 40 bytes a row.
_BUFFERED_ROWS = 500_000
_DROPPED = -NEVER  # As the click time in a correction, this marks a repeat.


class Repeats:
    """Watches a log's rows go by, and spreads their keys over temporary files by request."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._buffer: list[Array] = []
        self._has_spilled = False
        self.has_ids = False
        self.dropped = 0
        self.sharing = 0  # The rows that share a request id with an earlier row, and do not repeat it.

    def watch(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            if batch["request_id"].null_count < len(batch):
                request = id_keys(*keys_and_sizes(batch["request_id"]))
                impression = mix(mix(request) ^ keys_of(batch["ad_id"])) ^ keys_of(batch["placement"])
                others = (batch["time"], click_times(batch), batch["serial"])
                rows = np.column_stack([request.view(np.int64), impression.view(np.int64), *others])
                self._buffer.append(rows if request.all() else rows[request != 0])
                self.has_ids |= bool(request.any())
                if sum(map(len, self._buffer)) >= _BUFFERED_ROWS:
                    self._spill()
            yield batch

    def corrections(self, window_ms: int | None) -> ExternalSort:
        """Return the new click time of each row that changes, by its time and serial number.

        With no `window_ms`, rows repeat each other however far apart they are.
        """
        batches = (self._corrections_in(rows, window_ms) for rows in self._partitions())
        return ExternalSort(self._folder / "corrections", batches)

    def _spill(self) -> None:
        rows, self._buffer, self._has_spilled = np.concatenate(self._buffer), [], True
        partition = rows[:, _REQUEST].astype(np.uint8)
        rows = rows.take(np.argsort(partition, kind="stable"), axis=0)
        ends = np.append(0, np.bincount(partition, minlength=_PARTITIONS).cumsum())
        for number, (start, end) in enumerate(pairwise(ends.tolist())):
            with (self._folder / f"ids-{number}").open("ab") as file:
                file.write(rows[start:end].tobytes())

    def _partitions(self) -> Iterator[Array]:
        if not self._has_spilled:
            yield from [np.concatenate(self._buffer)] if self._buffer else []
            return
        if self._buffer:
            self._spill()
        for number in range(_PARTITIONS):
            yield np.fromfile(self._folder / f"ids-{number}", np.int64).reshape(-1, len(_COLUMNS))

    def _corrections_in(self, rows: Array, window_ms: int | None) -> pa.RecordBatch:
        requests = np.sort(rows[:, _REQUEST])
        repeated = requests[1:][requests[1:] == requests[:-1]]
        rows = rows[np.isin(rows[:, _REQUEST], repeated)]
        rows = rows[np.lexsort((rows[:, _SERIAL], rows[:, _TIME], rows[:, _IMPRESSION]))]
        _, impression, time, click_time, serial = rows.T
        is_first = np.ones(len(rows), bool)
        is_first[1:] = (impression[1:] != impression[:-1]) | (np.diff(time) > (window_ms or NEVER))
        corrected, firsts = np.full(len(rows), _DROPPED), np.flatnonzero(is_first)
        corrected[firsts] = np.minimum.reduceat(click_time, firsts)
        self.dropped += len(rows) - len(firsts)
        self.sharing += len(repeated) - (len(rows) - len(firsts))
        changed = corrected != click_time
        return pa.record_batch({"time": time[changed], "order": serial[changed], "click_time": corrected[changed]})


def corrected(blocks: Iterable[pa.RecordBatch], corrections: ExternalSort) -> Iterator[pa.RecordBatch]:
    """Yield the blocks, which are in time order, without their repeats."""

    def serials(block: pa.RecordBatch) -> Array:
        return np.asarray(block["serial"].to_numpy().astype(np.uint64))

    for block, found in looked_up(blocks, serials, corrections, "click_time"):
        click_time = pc.coalesce(found, block["click_time"])
        block = block.set_column(block.schema.get_field_index("click_time"), "click_time", click_time)
        yield block.filter(found.fill_null(0).to_numpy() != _DROPPED)

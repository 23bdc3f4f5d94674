"""Sorts more rows than memory holds: it writes sorted runs to a temporary file, and merges them on reading."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from stream_bandit.backtest.log import BLOCK_ROWS
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.key_index import KeyIndex

_SORTED_AT_ONCE = 4 * BLOCK_ROWS
_PIECE_ROWS = 4096  # Reading holds about one piece from each of the sorted runs that overlap in time.


def _keys(rows: pa.RecordBatch) -> tuple[Array, Array]:
    return rows["time"].to_numpy(), rows["order"].to_numpy()


def _sorted(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    rows = pa.concat_batches(batches) if len(batches) > 1 else batches[0]
    time, order = _keys(rows)
    if ((time[1:] > time[:-1]) | ((time[1:] == time[:-1]) & (order[1:] >= order[:-1]))).all():
        return rows
    return rows.take(np.lexsort((order, time)))


def in_blocks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yield blocks of one size, so that no result depends on how the rows happened to arrive."""
    rest: list[pa.RecordBatch] = []
    for batch in batches:
        rows = pa.concat_batches([*rest, batch]) if rest else batch
        whole = len(rows) - len(rows) % BLOCK_ROWS
        yield from (rows.slice(start, BLOCK_ROWS) for start in range(0, whole, BLOCK_ROWS))
        rest = [rows.slice(whole)] if whole < len(rows) else []
    yield from rest


class ExternalSort:
    """Takes batches with the int64 columns `time` and `order`, and gives them back sorted by those two."""

    def __init__(self, path: Path, batches: Iterable[pa.RecordBatch]) -> None:
        self._path = path
        self._starts: list[tuple[int, int]] = []
        self.rows = 0
        self._in_order, last = True, (-(2**63), 0)  # Whether no two runs overlap, and where the latest one ends.
        with pa.OSFile(str(path), "wb") as file:
            writer = None
            for run in self._runs(batches):
                writer = writer or pa.ipc.new_file(file, run.schema)
                time, order = _keys(run)
                self._in_order &= last <= (time[0], order[0])
                last = int(time[-1]), int(order[-1])
                for start in range(0, len(run), _PIECE_ROWS):
                    writer.write_batch(run.slice(start, _PIECE_ROWS))
                    self._starts.append((int(time[start]), int(order[start])))
                self.rows += len(run)
            if writer:
                writer.close()

    @staticmethod
    def _runs(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        waiting, count = [], 0
        for batch in batches:
            waiting.append(batch)
            count += len(batch)
            if count >= _SORTED_AT_ONCE:
                yield _sorted(waiting)
                waiting, count = [], 0
        if count:
            yield _sorted(waiting)

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return in_blocks(self._merged() if self.rows else ())

    def _merged(self) -> Iterator[pa.RecordBatch]:
        with pa.OSFile(str(self._path)) as file:
            reader = pa.ipc.open_file(file)
            if self._in_order:
                pieces, at_once = range(len(self._starts)), BLOCK_ROWS // _PIECE_ROWS
                for start in pieces[::at_once]:
                    yield pa.concat_batches([reader.get_batch(piece) for piece in pieces[start : start + at_once]])
                return
            loaded: list[pa.RecordBatch] = []
            fresh = kept = 0
            for piece in sorted(range(len(self._starts)), key=self._starts.__getitem__):
                if fresh >= max(BLOCK_ROWS, kept):
                    # Pieces are read in order of their first rows, so all rows before this piece's first are loaded.
                    rows, (next_time, next_order) = _sorted(loaded), self._starts[piece]
                    time, order = _keys(rows)
                    ready = int(np.count_nonzero((time < next_time) | ((time == next_time) & (order < next_order))))
                    yield rows.slice(0, ready)
                    loaded, fresh, kept = [rows.slice(ready)], 0, len(rows) - ready
                loaded.append(reader.get_batch(piece))
                fresh += len(loaded[-1])
            yield _sorted(loaded)


class Cursor:
    """Reads sorted rows once, up to a time that only moves forward."""

    def __init__(self, rows: ExternalSort) -> None:
        self._blocks = iter(rows)
        self._block = next(self._blocks, None)

    def before(self, time: int) -> Iterator[pa.RecordBatch]:
        """Yield the unread rows from before this time."""
        while self._block is not None and (count := int(np.searchsorted(self._block["time"].to_numpy(), time))):
            early, rest = self._block.slice(0, count), self._block.slice(count)
            self._block = rest if len(rest) else next(self._blocks, None)
            yield early


def looked_up(
    blocks: Iterable[pa.RecordBatch], keys_of: Callable[[pa.RecordBatch], Array], table: ExternalSort, column: str
) -> Iterator[tuple[pa.RecordBatch, pa.Array]]:
    """Yield each block with its rows' values in an int64 column of `table`, which are null where it has no match.

    The blocks come in time order. A row matches the row of `table` that has its time, and its key as `order`.
    """
    cursor = Cursor(table)
    near = pa.record_batch({name: np.empty(0, np.int64) for name in ("time", "order", column)})
    for block in blocks:
        time = block["time"].to_numpy()
        near = pa.concat_batches([near.filter(near["time"].to_numpy() >= time[0]), *cursor.before(time[-1] + 1)])
        index = KeyIndex()
        row_of = np.zeros(len(near) + 1, np.int64)
        row_of[index.add(near["order"].to_numpy().astype(np.uint64))] = np.arange(len(near))
        found = index.find(keys_of(block))
        yield block, near[column].take(pa.array(row_of[found], mask=found < 0))

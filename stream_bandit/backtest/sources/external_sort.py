"""Sorts more rows than memory holds: it writes sorted runs to a temporary file, and merges them on reading."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from stream_bandit.columns.kernel import Array

BLOCK_ROWS = 16_384
_SORTED_AT_ONCE = 4 * BLOCK_ROWS
_PIECE_ROWS = 4096  # Reading holds about one piece from each of the sorted runs that overlap in time.


def _keys(rows: pa.RecordBatch) -> tuple[Array, Array]:
    return rows["time"].to_numpy(), rows["order"].to_numpy()


def _sorted(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    rows = pa.concat_batches(batches)
    time, order = _keys(rows)
    if ((time[1:] > time[:-1]) | ((time[1:] == time[:-1]) & (order[1:] >= order[:-1]))).all():
        return rows
    return rows.take(np.lexsort((order, time)))


def _in_blocks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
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
        with pa.OSFile(str(path), "wb") as file:
            writer = None
            for run in self._runs(batches):
                writer = writer or pa.ipc.new_file(file, run.schema)
                time, order = _keys(run)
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
        return _in_blocks(self._merged() if self.rows else ())

    def _merged(self) -> Iterator[pa.RecordBatch]:
        with pa.OSFile(str(self._path)) as file:
            reader = pa.ipc.open_file(file)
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

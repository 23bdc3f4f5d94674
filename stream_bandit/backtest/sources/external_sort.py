"""Sorts more rows than memory holds: it writes sorted runs to a temporary file, and merges them on reading."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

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


class _Piece(NamedTuple):
    """Some sorted rows in the temporary file. Columns that are null throughout are not stored."""

    first: tuple[int, int]  # The time and order of its first row.
    position: int
    size: int
    schema: pa.Schema


class ExternalSort:
    """Takes batches with the int64 columns `time` and `order`, and gives them back sorted by those two."""

    def __init__(self, path: Path, batches: Iterable[pa.RecordBatch]) -> None:
        self._path = path
        self._pieces: list[_Piece] = []
        self._nulls: dict[str, pa.Array] = {}
        self.rows = 0
        self._in_order, last = True, (-(2**63), 0)  # Whether no two runs overlap, and where the latest one ends.
        with pa.OSFile(str(path), "wb") as file:
            for run in self._runs(batches):
                self._nulls = self._nulls or {field.name: pa.nulls(BLOCK_ROWS, field.type) for field in run.schema}
                run = run.select([at for at, column in enumerate(run.columns) if column.null_count < len(run)])
                time, order = _keys(run)
                self._in_order &= last <= (time[0], order[0])
                last = int(time[-1]), int(order[-1])
                length, schema = BLOCK_ROWS if self._in_order else _PIECE_ROWS, run.schema
                for start in range(0, len(run), length):
                    data = run.slice(start, length).serialize()
                    self._pieces.append(_Piece((int(time[start]), int(order[start])), file.tell(), len(data), schema))
                    file.write(data)
                self.rows += len(run)

    @staticmethod
    def _runs(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        waiting, count = [], 0
        for batch in batches:
            waiting.append(batch)
            count += len(batch)
            if count >= _SORTED_AT_ONCE:
                # A run of whole blocks can be read back without copying. The rows left over join the next run.
                rows, count = _sorted(waiting), count % BLOCK_ROWS
                yield rows.slice(0, len(rows) - count)
                waiting = [rows.slice(len(rows) - count)]
        if count:
            yield _sorted(waiting)

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return in_blocks(self._merged() if self.rows else ())

    def _read(self, file: pa.OSFile, piece: _Piece) -> pa.RecordBatch:
        file.seek(piece.position)
        stored = pa.ipc.read_record_batch(file.read_buffer(piece.size), piece.schema)
        columns = {name: nulls.slice(0, len(stored)) for name, nulls in self._nulls.items()}
        return pa.record_batch(columns | dict(zip(stored.schema.names, stored.columns, strict=True)))

    def _merged(self) -> Iterator[pa.RecordBatch]:
        with pa.OSFile(str(self._path)) as file:
            if self._in_order:
                yield from (self._read(file, piece) for piece in self._pieces)
                return
            loaded: list[pa.RecordBatch] = []
            fresh = kept = 0
            for piece in sorted(self._pieces, key=lambda piece: piece.first):
                if fresh >= max(BLOCK_ROWS, kept):
                    # Pieces are read in order of their first rows, so all rows before this piece's first are loaded.
                    rows, (next_time, next_order) = _sorted(loaded), piece.first
                    time, order = _keys(rows)
                    ready = int(np.count_nonzero((time < next_time) | ((time == next_time) & (order < next_order))))
                    yield rows.slice(0, ready)
                    loaded, fresh, kept = [rows.slice(ready)], 0, len(rows) - ready
                loaded.append(self._read(file, piece))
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

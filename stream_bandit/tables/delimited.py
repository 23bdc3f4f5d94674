"""CSV and its relatives, as spreadsheets save them. Every cell stays text."""

import csv
import io
from collections.abc import Collection, Iterator
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from stream_bandit.errors import InvalidInput
from stream_bandit.tables.chunk import Chunk, plain_name, refuse_repeats

_DELIMITERS = ",;\t|"
_HEAD_LINES = 50
_BLOCK_BYTES = 1 << 20


class _Header(NamedTuple):
    row: int  # This counts from 0.
    delimiter: str
    titles: list[str]


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(lines: list[str], expect: Collection[str]) -> _Header | None:
    """Return the first row with the most expected names or, if no row has any, the first that is mostly filled."""
    rows = [
        _Header(row, delimiter, cells)
        for delimiter in _DELIMITERS
        for row, cells in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        if _filled(cells)
    ]
    if not rows:
        return None
    fullest = max(_filled(row.titles) for row in rows)

    def score(row: _Header) -> tuple[int, bool, int, int]:
        known = len({plain_name(title) for title in row.titles}.intersection(expect))
        return known, known > 0 or _filled(row.titles) > max(1, fullest // 2), -row.row, len(row.titles)

    return max(rows, key=score)


def _tidy(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_trim_whitespace(cells)
    empty = pc.equal(pc.binary_length(cells), 0)
    return pc.if_else(empty, None, cells) if empty.true_count else cells


def _has_odd_quotes(path: Path) -> bool:
    with pa.input_stream(path) as stream:
        return bool(sum(block.count(b'"') for block in iter(lambda: stream.read(_BLOCK_BYTES), b"")) % 2)


def read_delimited(path: Path, expect: Collection[str]) -> Iterator[Chunk]:
    """Yield the rows below the header, leaving out empty ones. `expect` has plain names that mark the header."""
    with io.TextIOWrapper(pa.input_stream(path), "utf-8-sig", newline="") as text:
        header = _find_header(list(islice(text, _HEAD_LINES)), expect)
    if header is None:
        return
    titles = [title.strip() for title in header.titles]
    refuse_repeats(titles)
    uneven: list[arrow_csv.InvalidRow] = []

    def skip_uneven(row: arrow_csv.InvalidRow) -> str:
        uneven.append(row)
        return "skip"

    # The header is read as a row too, so that a file with nothing below it is still a table.
    names = [str(at) for at in range(len(titles))]
    reader = arrow_csv.open_csv(
        pa.input_stream(path),
        arrow_csv.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES, column_names=names),
        arrow_csv.ParseOptions(
            delimiter=header.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=skip_uneven,
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    read, last_row, last_cell = 0, 0, ""
    for batch in reader:
        for row in uneven:
            if row.number > header.row and row.text.replace(header.delimiter, "").strip():
                raise InvalidInput(
                    f"row {row.number} has {row.actual_columns} cells, and the header has {len(titles)}. "
                    f"Give every row a cell for each column, and quote any cell that holds {header.delimiter!r}."
                )
        # Rows are numbered as a spreadsheet shows them, so the skipped ones count too.
        kept_before = np.array([row.number - 1 - at for at, row in enumerate(uneven)], np.int64)
        positions = np.arange(read, read + len(batch))
        numbers = positions + 1 + np.searchsorted(kept_before, positions, "right")
        read += len(batch)
        columns = [_tidy(column) for column in batch.columns]
        filled = reduce(pc.or_, map(pc.is_valid, columns)).to_numpy(zero_copy_only=False)
        wanted = filled & (numbers > header.row + 1)
        tidy = pa.record_batch(columns, names=titles)
        if wanted.any():
            yield Chunk(tidy if wanted.all() else tidy.filter(wanted), numbers[wanted], "row")
        if len(batch):
            last_row, last_cell = int(numbers[-1]), batch.columns[-1][-1].as_py()
    # Arrow lets a quote that never closes take in the rest of the file.
    if "\n" in last_cell and _has_odd_quotes(path):
        raise InvalidInput(f"row {last_row} opens a quote that never closes.")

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

from stream_bandit import limits
from stream_bandit.columns.kernel import Array
from stream_bandit.errors import InvalidInput
from stream_bandit.tables.chunk import HEAD_ROWS, Chunk, check_titles, find_header
from stream_bandit.tables.text import as_utf8, in_mib, open_text

_DELIMITERS = ",;\t|"
_HEAD_CHARACTERS = 128 * 1024  # The csv module refuses a longer cell.
_LONG_ROW = f"is longer than the limit of {in_mib(limits.MAX_CSV_ROW_BYTES)}, or opens a quote that never closes."


class _Header(NamedTuple):
    row: int  # This counts from 0.
    delimiter: str
    titles: list[str]


def _find_header(head: str, expect: Collection[str]) -> _Header | None:
    lines = list(islice(io.StringIO(head), HEAD_ROWS))
    rows = [
        _Header(row, delimiter, [cell.strip() for cell in cells])
        for delimiter in _DELIMITERS
        for row, cells in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    ]
    at = find_header([(row.row, row.titles) for row in rows], expect)
    return None if at is None else rows[at]


def _tidy(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_trim_whitespace(cells)
    empty = pc.equal(pc.binary_length(cells), 0)
    return pc.if_else(empty, None, cells) if empty.true_count else cells


def _has_odd_quotes(path: Path) -> bool:
    with pa.input_stream(path) as stream:
        return bool(sum(block.count(b'"') for block in iter(lambda: stream.read(1 << 20), b"")) % 2)


def _numbered_batches(path: Path, header: _Header) -> Iterator[tuple[pa.RecordBatch, Array]]:
    """Yield the rows that have as many cells as the header, with their numbers as a spreadsheet shows them."""
    skipped: list[int] = []  # The numbers of blank rows and titles that no batch has passed yet.
    uneven: list[arrow_csv.InvalidRow] = []

    def on_uneven(row: arrow_csv.InvalidRow) -> str:
        if row.number > header.row and row.text.replace(header.delimiter, "").strip():
            uneven.append(row)
            return "error"
        skipped.append(row.number)
        return "skip" if len(skipped) <= limits.MAX_SHEET_ROWS else "error"

    # The header is read as a row too, so that a file with nothing below it is still a table.
    names = [str(at) for at in range(len(header.titles))]
    last = 0
    try:
        for batch in arrow_csv.open_csv(
            pa.input_stream(path),
            arrow_csv.ReadOptions(use_threads=False, block_size=limits.MAX_CSV_ROW_BYTES, column_names=names),
            arrow_csv.ParseOptions(
                delimiter=header.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_uneven,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        ):
            following = np.arange(len(batch) + len(skipped)) + last + 1
            numbers = following[~np.isin(following, skipped)][: len(batch)]
            if len(batch):
                last = int(numbers[-1])
                skipped[:] = [number for number in skipped if number > last]
                yield batch, numbers
    except pa.ArrowInvalid as error:
        if uneven:
            raise InvalidInput(
                f"row {uneven[0].number} has {uneven[0].actual_columns} cells, and the header has {len(names)}. "
                f"Give every row a cell for each column, and quote any cell that holds {header.delimiter!r}."
            ) from None
        if len(skipped) > limits.MAX_SHEET_ROWS:
            raise InvalidInput(
                f"it has more than the limit of {limits.MAX_SHEET_ROWS:,} blank rows together."
            ) from None
        if "straddl" in str(error):
            raise InvalidInput(f"row {last + len(skipped) + 1} {_LONG_ROW}") from None
        if "UTF8" in str(error):
            raise UnicodeError from None
        raise


def read_delimited(path: Path, encoding: str, expect: Collection[str]) -> Iterator[Chunk]:
    """Yield the rows below the header, leaving out empty ones. `expect` has plain names that mark the header."""
    with open_text(path, encoding) as text:
        header = _find_header(text.read(_HEAD_CHARACTERS), expect)
    if header is None:
        return
    check_titles(header.titles)
    # Arrow can decode other encodings itself, but on a thread that hangs Python's exit if the file is left half read.
    with as_utf8(path, encoding) as utf8_path:
        yield from _chunks(utf8_path, header)


def _chunks(path: Path, header: _Header) -> Iterator[Chunk]:
    last_row, last_cell = 0, ""
    for batch, numbers in _numbered_batches(path, header):
        columns = [_tidy(column) for column in batch.columns]
        filled = reduce(pc.or_, map(pc.is_valid, columns)).to_numpy(zero_copy_only=False)
        wanted = filled & (numbers > header.row + 1)
        tidy = pa.record_batch(columns, names=header.titles)
        if wanted.any():
            yield Chunk(tidy if wanted.all() else tidy.filter(wanted), numbers[wanted], "row")
        last_row, last_cell = int(numbers[-1]), batch.columns[-1][-1].as_py()
    # Arrow lets a quote that never closes take in the rest of the file.
    if "\n" in last_cell and _has_odd_quotes(path):
        raise InvalidInput(f"row {last_row} opens a quote that never closes.")

"""An .xlsx workbook. Each cell becomes text, so that it is then read by the same rules as one in a CSV file."""

import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from stream_bandit import limits
from stream_bandit.errors import InvalidInput
from stream_bandit.tables.chunk import CHUNK_ROWS, HEAD_ROWS, Chunk, check_titles, find_header, known_names
from stream_bandit.tables.ids import SPREADSHEET_DIGITS
from stream_bandit.tables.text import in_mib

_Row = tuple[int, list[str]]  # A row's number, and its cells.
_BYTES_PER_CELL = 8
_MERGED_CELL = re.compile(rb'mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')
_FORMULA_WITH_NO_RESULT = re.compile(rb'<c r="(\w+)"(?: s="\d+")?><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')
_TOO_LARGE = (
    f"the workbook expands to more than the limit of {in_mib(limits.MAX_WORKBOOK_BYTES)} or "
    f"{limits.MAX_SHEET_CELLS:,} cells. Delete what is not needed, or save the sheet as CSV."
)


class _Table(NamedTuple):
    sheet: str
    titles: list[str]
    rows: Iterator[_Row]


def read_workbook(path: Path, expect: Collection[str], note: Callable[[str], object]) -> Iterator[Chunk]:
    """Yield the rows below the header, in the visible sheet whose header has the most expected names."""
    import openpyxl  # Importing this here lets commands that read no workbook start sooner.

    with _explaining_errors(), zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > limits.MAX_WORKBOOK_BYTES:
            raise InvalidInput(_TOO_LARGE)
    with path.open("rb") as file:
        with _explaining_errors():
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        with closing(book):
            with _explaining_errors():
                sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
                tables = list(filter(None, (_table_in(sheet, expect) for sheet in sheets)))
            if tables:
                table = _best(tables, expect)
                if len(tables) > 1:
                    note(f"Only the sheet {table.sheet!r} was read.")
                yield from _chunks(table)


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles and extensions that it would drop.
            yield
    except (InvalidInput, MemoryError):
        raise
    except Exception as error:  # openpyxl lets the errors of its zip and XML readers through.
        raise InvalidInput(f"this is not an .xlsx workbook, or is damaged ({error}). Save the sheet as CSV.") from None


def _table_in(sheet: Any, expect: Collection[str]) -> _Table | None:
    rows = _filled_rows(sheet)
    head = list(islice(rows, HEAD_ROWS))
    at = find_header(head, expect)
    return None if at is None else _Table(sheet.title, head[at][1], chain(head[at + 1 :], rows))


def _best(tables: list[_Table], expect: Collection[str]) -> _Table:
    known = [known_names(table.titles, expect) for table in tables]
    best = [table for table, count in zip(tables, known, strict=True) if count == max(known)]
    if len(best) > 1 and max(known):
        raise InvalidInput(
            f"the sheets {best[0].sheet!r} and {best[1].sheet!r} could each be the one to read. "
            "Hide the others, or save that sheet in a file of its own."
        )
    return best[0]


def _filled_rows(sheet: Any) -> Iterator[_Row]:
    sheet.reset_dimensions()  # Some programs state a wrong size, which would cut the table short.
    merges = _inspect(sheet)
    merged: dict[int, tuple[int, str]] = {}  # By column, the last row and the text of its latest merged cell.
    size = 0
    for number, row in enumerate(sheet.rows, 1):
        cells = ["" if cell.value is None else _text(cell) for cell in row]
        for column, last in merges.get(number, ()):
            merged[column] = last, "".join(cells[column : column + 1])
        for column, (last, text) in merged.items() if any(cells) else ():
            if number <= last:
                cells += [""] * (column + 1 - len(cells))
                cells[column] = text
        # The zip's own size counts neither the gaps between cells nor each use of a shared string.
        size += sum(map(len, cells)) + _BYTES_PER_CELL * len(cells)
        if size > limits.MAX_WORKBOOK_BYTES or number > limits.MAX_SHEET_ROWS:
            raise InvalidInput(_TOO_LARGE)
        if any(cells):
            yield number, cells


def _inspect(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """Return the column and last row of each merged cell by its first row, and refuse a formula with no result.

    When it streams a sheet, openpyxl gives both as empty cells, which would clear an ad's fields.
    """
    from openpyxl.utils import column_index_from_string

    with sheet._get_source() as source:
        xml = source.read()
    if xml.count(b"<c") > limits.MAX_SHEET_CELLS:
        raise InvalidInput(_TOO_LARGE)
    if b"<f" in xml and (formula := _FORMULA_WITH_NO_RESULT.search(xml)):
        raise InvalidInput(
            f"the formula in {formula[1].decode()} of the sheet {sheet.title!r} has no stored result. "
            "Open the workbook in a spreadsheet program, and save it."
        )
    merges: dict[int, list[tuple[int, int]]] = {}
    for found in _MERGED_CELL.finditer(xml):
        merges.setdefault(int(found[2]), []).append((column_index_from_string(found[1].decode()) - 1, int(found[3])))
    return merges


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, str):
        # A workbook writes a control character, such as a carriage return, as _x000D_.
        return re.sub(r"_x00([01][\dA-F])_", lambda code: chr(int(code[1], 16)), value).strip()
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime):
        shows_clock = "h" in re.sub(r'\[.*?\]|".*?"', "", cell.number_format).lower()
        return value.isoformat() if shows_clock else value.isoformat().removesuffix("T00:00:00")
    if not isinstance(value, int | float):
        return str(value)
    if abs(value) >= 10**SPREADSHEET_DIGITS:
        return f"{value:.{SPREADSHEET_DIGITS - 1}E}"  # The other digits are lost, and this form says so.
    if value != int(value):
        return f"{value:.{SPREADSHEET_DIGITS}g}"
    # A format such as 00000 shows the leading zeros of an id or a postal code.
    form = cell.number_format
    return str(int(value)).zfill(0 if form.strip("0") else len(form))


def _chunks(table: _Table) -> Iterator[Chunk]:
    check_titles(table.titles)
    # A column with no title is not read, like one in a CSV file.
    titled = {title: at for at, title in enumerate(table.titles) if title}
    while True:
        with _explaining_errors():
            rows = list(islice(table.rows, CHUNK_ROWS // 4))
        if not rows:
            return
        columns = {
            title: pa.array([(cells[at] or None) if at < len(cells) else None for _, cells in rows], pa.string())
            for title, at in titled.items()
        }
        yield Chunk(pa.record_batch(columns), np.array([number for number, _ in rows]), "row")

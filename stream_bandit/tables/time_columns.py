"""Reads whole columns of times. One cell may not show what it means, so the file's other cells decide."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit.errors import InvalidInput
from stream_bandit.tables.chunk import Chunk
from stream_bandit.times import (
    DateOrder,
    UnclearTime,
    is_date_in_digits,
    micros_per_unit,
    needs_order,
    order_shown_by,
    parse_cell,
)

_Time = TypeVar("_Time")
_TIME_HELP = "which is not a time. Write ISO 8601, such as 2025-07-01T09:30:00Z, or time since the epoch."
_DIGITS_HELP = "which is not a date such as 20250701 or 20250701093000, as the rest of its column is."
_SAMPLE_ROWS = 256
_TO_THE_SECOND = r"^(?P<date>\d{8}|\d+[-/.]\d+[-/.]\d+ )(?P<h>[01]\d|2[0-3]):?(?P<m>[0-5]\d):?(?P<s>[0-5]\d)$"


class FileDateOrder:
    """Whether a file's dates have the day or the month first: as the user said, or as the first that shows it."""

    def __init__(self, cells: Callable[[], Iterable[str]], given: DateOrder | None) -> None:
        """`cells` returns all of the file's times from the start. It is called only if a date needs an order."""
        self._cells, self._given = cells, given

    @cached_property
    def _telling_cell(self) -> str:
        return next(filter(order_shown_by, self._cells()), "")

    def parse(self, cell: str, parse: Callable[[str, DateOrder | None], _Time]) -> _Time:
        """Call `parse` with a cell and the order. If the order is at fault, an InvalidInput ends "the cell is X, "."""
        if not needs_order(cell):
            return parse(cell, None)
        order = self._given or order_shown_by(self._telling_cell)
        if order and order_shown_by(cell) not in (None, order):
            source = f"--date-order {order}" if self._given else f"{self._telling_cell!r} in the same file"
            first = "day" if order == "dmy" else "month"
            raise InvalidInput(f"but {source} puts the {first} first. Write all dates one way, such as 2025-07-01.")
        try:
            return parse(cell, order)
        except UnclearTime as error:
            raise InvalidInput(f"{error}. Pass --date-order dmy or mdy, or write dates as 2025-07-01.") from None


class TimeColumns:
    """The columns of times in one log. `reread` returns the log's chunks again, from the start."""

    def __init__(
        self, names: Collection[str], reread: Callable[[], Iterable[Chunk]], date_order: DateOrder | None = None
    ) -> None:
        self._names, self._reread = names, reread
        self._order = FileDateOrder(self._distinct_dates, date_order)
        self._has_dates_in_digits: dict[str, bool] = {}

    def microseconds(self, chunk: Chunk, name: str) -> pa.Array:
        """Return a column in epoch microseconds, with null for an empty cell. A time with no offset is UTC."""
        column = chunk.columns.get(name, pa.nulls(len(chunk)))
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            return column.cast(pa.timestamp("us"), safe=False).view(pa.int64())
        if column.null_count == len(column):
            return pa.nulls(len(chunk), pa.int64())
        in_digits = self._holds_dates_in_digits(chunk, name)

        def parse(cell: str) -> int:
            return self._order.parse(cell, lambda text, order: parse_cell(text, order, in_digits))

        # A cast that fails is slow, so the first value says which one to try.
        first = str(column.drop_null()[0])
        with suppress(pa.ArrowException, ValueError):
            # pandas holds whole numbers as floats once a column has gaps.
            if (first.removesuffix(".0") if pa.types.is_floating(column.type) else first).isdigit() and not in_digits:
                return _since_epoch(column.cast(pa.int64()))
            if re.match(r"\d{4}-", first):
                zone = "UTC" if re.search(r":.*[Z+-]", first) else None
                return column.cast(pa.timestamp("us", zone)).view(pa.int64())
            if re.match(_TO_THE_SECOND, first):
                return _date_plus_clock(chunk.text(name), parse)
        return chunk.parse_each(name, parse, pa.int64(), _DIGITS_HELP if in_digits else _TIME_HELP)

    def _holds_dates_in_digits(self, chunk: Chunk, name: str) -> bool:
        """Whether most of the column's first numbers are dates. Few are, in a count from zero or from the epoch."""
        if name not in self._has_dates_in_digits:
            cells = chunk.text(name).drop_null()
            sample = cells.take(np.arange(0, len(cells), len(cells) // _SAMPLE_ROWS + 1)).to_pylist()
            if not (numbers := [cell for cell in sample if cell.replace(".", "", 1).isdigit()]):
                return False
            self._has_dates_in_digits[name] = 2 * sum(map(is_date_in_digits, numbers)) >= len(numbers)
        return self._has_dates_in_digits[name]

    def _distinct_dates(self) -> Iterator[str]:
        for chunk in self._reread():
            for name in self._names:
                dates = pc.replace_substring_regex(chunk.text(name).drop_null(), r"^\s*(\S*).*", r"\1")
                yield from pc.unique(dates).to_pylist()


def _since_epoch(numbers: pa.Array) -> pa.Array:
    least, most = micros_per_unit(np.array(list(pc.min_max(numbers).as_py().values())))
    if least == most >= 1:  # Nearly every column is in one unit throughout.
        return pc.multiply(numbers, pa.scalar(int(least)))
    whole = numbers.fill_null(0).to_numpy()
    micros = (whole * micros_per_unit(whole)).round().astype(np.int64)
    return pa.array(micros, mask=numbers.is_null().to_numpy(zero_copy_only=False))


def _date_plus_clock(cells: pa.Array, parse: Callable[[str], int]) -> pa.Array:
    """Read times such as 01/07/2025 09:30:00. Nearly all differ, but their dates are few and are parsed once."""
    parts = pc.extract_regex(cells, _TO_THE_SECOND)
    if parts.null_count > cells.null_count:
        raise ValueError("some cells have another form")
    dates, *clock = parts.flatten()
    dates = dates.dictionary_encode()
    midnights = pa.array([parse(date.strip()) for date in dates.dictionary.to_pylist()], pa.int64())
    hours, minutes, seconds = (part.cast(pa.int64()).fill_null(0).to_numpy() for part in clock)
    return pc.add(midnights.take(dates.indices), ((hours * 60 + minutes) * 60 + seconds) * 1_000_000)

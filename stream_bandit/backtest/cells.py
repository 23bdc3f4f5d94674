"""Reads a column as flags, numbers, times or text, however the file spelled them."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit.columns.kernel import Array
from stream_bandit.errors import InvalidInput
from stream_bandit.tables import Chunk

FLAGS = dict.fromkeys(["1", "1.0", "1,0", "true", "t", "yes", "y"], True)
FLAGS |= dict.fromkeys(["0", "0.0", "0,0", "false", "f", "no", "n"], False)
_NOTHING = {"na", "n/a", "nan", "nat", "null", "none", "\\n", "-"}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TIME_HELP = "which is not a time. Write ISO 8601, such as 2025-07-01T09:30:00Z, or time since the epoch."


def is_null(column: pa.Array) -> Array:
    mask: Array = column.is_null().to_numpy(zero_copy_only=False)
    return mask


def text(chunk: Chunk, name: str) -> pa.Array:
    column = chunk.columns.get(name, pa.nulls(len(chunk)))
    if pa.types.is_nested(column.type):
        chunk.refuse(name, ~is_null(column), "where one plain value belongs.")
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    return column.cast(pa.string())


def _parse_each(chunk: Chunk, name: str, parse: Callable[[str], Any], kind: pa.DataType, cause: str) -> pa.Array:
    """The slow way, once for each distinct value, for what Arrow cannot read by itself."""
    encoded = text(chunk, name).dictionary_encode()
    values = []
    for at, cell in enumerate(encoded.dictionary.to_pylist()):
        try:
            values.append(None if cell.strip().lower() in _NOTHING or not cell else parse(cell.strip()))
        except (ValueError, KeyError, OverflowError):
            chunk.refuse(name, encoded.indices.fill_null(-1).to_numpy() == at, cause)
    return pa.array(values, kind).take(encoded.indices)


def flags(chunk: Chunk, name: str) -> Array:
    cause = "and must be 0, 1, true or false."
    values = _parse_each(chunk, name, lambda cell: FLAGS[cell.lower()], pa.bool_(), cause)
    chunk.refuse(name, is_null(values), cause)
    result: Array = values.to_numpy(zero_copy_only=False)
    return result


def _number(cell: str) -> float:
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell):
        raise ValueError("the comma may mark decimals or thousands")
    return float(cell.removesuffix("%").replace(",", ".")) / (100 if cell.endswith("%") else 1)


def numbers(chunk: Chunk, name: str) -> Array:
    """NaN where a cell is empty."""
    try:
        values = chunk.columns.get(name, pa.nulls(len(chunk))).cast(pa.float64())
    except pa.ArrowException:
        values = _parse_each(chunk, name, _number, pa.float64(), "which is not a plain number such as 1234.5.")
    result: Array = values.to_numpy(zero_copy_only=False)
    return result


def _epoch_scale(size: Array) -> Array:
    """Microseconds to the unit. Seconds, milliseconds and finer units since 2001 do not overlap in size."""
    scale: Array = np.array([1e3, 1e6, 1e3, 1, 1e-3])[np.searchsorted([1e9, 1e11, 1e14, 1e17], size, "right")]
    return scale


def microseconds_of(cell: str) -> int:
    """A time with no zone is UTC."""
    if re.fullmatch(r"[\d.]+([eE]\+?\d+)?", cell):
        number = float(cell)
        # Such as a spreadsheet's day number, or digits that its short form has lost.
        if (number < 1e9 and not number.is_integer()) or re.fullmatch(r"[\d.]{,8}[eE].*", cell) or number > 9e18:
            raise ValueError("the unit is unknown")
        return round(number * float(_epoch_scale(np.array(number))))
    moment = datetime.fromisoformat(re.sub(r"\s*(UTC|GMT|z)$", "Z", cell.replace("/", "-")))
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def microseconds(chunk: Chunk, name: str) -> pa.Array:
    column = chunk.columns.get(name, pa.nulls(len(chunk)))
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return column.cast(pa.timestamp("us"), safe=False).view(pa.int64())
    # A cast that fails is slow, so the first value says which one to try.
    first = str(next(iter(column.drop_null()), "0"))
    with suppress(pa.ArrowException):
        if first.isdigit():
            whole = column.cast(pa.int64()).fill_null(0).to_numpy()
            micros = (whole * _epoch_scale(whole)).round().astype(np.int64)
            return pa.array(micros, mask=is_null(column))
        if re.match(r"\d{4}-", first):
            zone = "UTC" if re.search(r":.*[Z+-]", first) else None
            return column.cast(pa.timestamp("us", zone)).view(pa.int64())
    return _parse_each(chunk, name, microseconds_of, pa.int64(), _TIME_HELP)


def parse_moment(flag: str, value: str) -> int:
    try:
        return microseconds_of(value.strip()) // 1000
    except (ValueError, OverflowError):
        raise InvalidInput(f"{flag} is {value!r}, {_TIME_HELP}") from None


def _ids(cell: str) -> list[str]:
    items = json.loads(cell) if cell.startswith("[") else re.split("[|,;]", cell)
    return [str(item).strip() for item in items]


def id_lists(chunk: Chunk, name: str) -> pa.Array:
    kind, column = pa.list_(pa.string()), chunk.columns.get(name, pa.nulls(len(chunk)))
    if pa.types.is_list(column.type) or pa.types.is_large_list(column.type) or column.null_count == len(column):
        return column.cast(kind)
    return _parse_each(chunk, name, _ids, kind, 'which is not a list of ads such as a|b or ["a", "b"].')

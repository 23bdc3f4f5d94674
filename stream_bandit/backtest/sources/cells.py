"""Reads a file's columns as flags, numbers, times, prices or features, however the file spelled them."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit import limits
from stream_bandit.backtest.log import REQUEST_FIELDS
from stream_bandit.columns.kernel import Array
from stream_bandit.engine import AMBIGUOUS_AMOUNT
from stream_bandit.errors import InvalidInput
from stream_bandit.tables import Chunk, plain_name
from stream_bandit.times import micros_per_unit, parse_cell

FLAGS = dict.fromkeys(["1", "1.0", "1,0", "true", "t", "yes", "y"], True)
FLAGS |= dict.fromkeys(["0", "0.0", "0,0", "false", "f", "no", "n"], False)
_MOST_MICROS = 9e15
_NULL_WORDS = {"na", "n/a", "nan", "nat", "null", "none", "\\n", "-"}
_TIME_HELP = "which is not a time. Write ISO 8601, such as 2025-07-01T09:30:00Z, or time since the epoch."


def is_null(column: pa.Array) -> Array:
    mask: Array = column.is_null().to_numpy(zero_copy_only=False)
    return mask


def text(chunk: Chunk, name: str) -> pa.Array:
    """Return a column as strings. A column that the file does not have is all null."""
    column = chunk.columns.get(name, pa.nulls(len(chunk)))
    if pa.types.is_nested(column.type):
        chunk.refuse(name, ~is_null(column), "where one plain value belongs.")
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    return column.cast(pa.string())


def _parse_each(chunk: Chunk, name: str, parse: Callable[[str], Any], kind: pa.DataType, cause: str) -> pa.Array:
    """Parse each distinct value in Python. This is slow, so it is only for what Arrow cannot read by itself."""
    encoded = text(chunk, name).dictionary_encode()
    values = []
    for at, cell in enumerate(encoded.dictionary.to_pylist()):
        try:
            values.append(None if cell.strip().lower() in _NULL_WORDS or not cell else parse(cell.strip()))
        except (ValueError, KeyError, OverflowError):
            chunk.refuse(name, encoded.indices.fill_null(-1).to_numpy() == at, cause)
    return pa.array(values, kind).take(encoded.indices)


def flags(chunk: Chunk, name: str) -> Array:
    """Return a column as booleans, and refuse an empty cell."""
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
    """Return a column as floats, with NaN for an empty cell."""
    try:
        values = chunk.columns.get(name, pa.nulls(len(chunk))).cast(pa.float64())
    except pa.ArrowException:
        values = _parse_each(chunk, name, _number, pa.float64(), "which is not a plain number such as 1234.5.")
    result: Array = values.to_numpy(zero_copy_only=False)
    return result


def microseconds(chunk: Chunk, name: str) -> pa.Array:
    """Return a column of times in epoch microseconds, by the rules of `parse_cell`."""
    column = chunk.columns.get(name, pa.nulls(len(chunk)))
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return column.cast(pa.timestamp("us"), safe=False).view(pa.int64())
    # A cast that fails is slow, so the first value says which one to try.
    first = str(next(iter(column.drop_null()), "0"))
    with suppress(pa.ArrowException):
        if first.isdigit():
            whole = column.cast(pa.int64()).fill_null(0).to_numpy()
            micros = (whole * micros_per_unit(whole)).round().astype(np.int64)
            return pa.array(micros, mask=is_null(column))
        if re.match(r"\d{4}-", first):
            zone = "UTC" if re.search(r":.*[Z+-]", first) else None
            return column.cast(pa.timestamp("us", zone)).view(pa.int64())
    return _parse_each(chunk, name, parse_cell, pa.int64(), _TIME_HELP)


def _ids(cell: str) -> list[str]:
    items = json.loads(cell) if cell.startswith("[") else re.split("[|,;]", cell)
    return [str(item).strip() for item in items]


def id_lists(chunk: Chunk, name: str) -> pa.Array:
    """Return a column as lists of ids."""
    kind, column = pa.list_(pa.string()), chunk.columns.get(name, pa.nulls(len(chunk)))
    if pa.types.is_list(column.type) or pa.types.is_large_list(column.type) or column.null_count == len(column):
        return column.cast(kind)
    return _parse_each(chunk, name, _ids, kind, 'which is not a list of ads such as a|b or ["a", "b"].')


def read_prices(chunk: Chunk, pricing_name: str, bid_name: str) -> dict[str, pa.Array]:
    """Return the `pricing` and `bid_micros` columns. Both are null in a row with no bid."""
    if bid_name not in chunk.columns:
        return {"pricing": pa.nulls(len(chunk), pa.string()), "bid_micros": pa.nulls(len(chunk), pa.int64())}
    bids = np.nan_to_num(numbers(chunk, bid_name))
    unusable = (bids < 0) | (bids > _MOST_MICROS) | (bids != bids.round())
    ambiguous = pc.match_substring_regex(text(chunk, bid_name), AMBIGUOUS_AMOUNT).fill_null(False)
    unusable |= ambiguous.to_numpy(zero_copy_only=False)
    chunk.refuse(bid_name, unusable, "and must be whole micros in plain digits: 400000 for a price of 0.40.")
    pricing = pc.utf8_lower(pc.utf8_trim_whitespace(text(chunk, pricing_name)))
    known = pc.is_in(pricing, pa.array(["cpc", "cpm"])).to_numpy(zero_copy_only=False)
    chunk.refuse(pricing_name, (bids > 0) & ~known, "and must be cpc or cpm in a row that has a bid.")
    return {
        "pricing": pc.if_else(bids > 0, pricing, None),
        "bid_micros": pa.array(bids.astype(np.int64), mask=bids == 0),
    }


def _nested(chunk: Chunk, field: str) -> dict[str, pa.Array]:
    """Return the features in a map or a struct named `field`, and in columns such as context.geo."""
    found = {name.partition(".")[2]: column for name, column in chunk.columns.items() if name.startswith(f"{field}.")}
    column = chunk.columns.get(field, pa.nulls(0))
    if pa.types.is_struct(column.type):
        return found | dict(zip(column.type.names, column.flatten(), strict=True))
    if pa.types.is_map(column.type):
        names = sorted(pc.unique(column.keys).to_pylist())
        return found | {name: pc.map_lookup(column, name, "first") for name in names}
    return found


def _values(chunk: Chunk, name: str, column: pa.Array, numeric: bool) -> pa.Array:
    alone = Chunk(pa.record_batch({name: column}), chunk.numbers, chunk.unit)
    if not numeric:
        return text(alone, plain_name(name))
    values = numbers(alone, plain_name(name))
    alone.refuse(plain_name(name), np.isinf(values), "and must be finite.")
    return pa.array(values, from_pandas=True)


def _as_map(columns: dict[str, pa.Array], kind: pa.DataType, rows: int) -> pa.Array:
    if not columns:
        return pa.nulls(rows, kind)
    present = np.column_stack([~is_null(column) for column in columns.values()])
    row, feature = np.nonzero(present)
    offsets = np.append(0, present.sum(axis=1).cumsum()).astype(np.int32)
    values = pa.concat_arrays(list(columns.values())).take(feature * rows + row)
    return pa.MapArray.from_arrays(offsets, pa.array(list(columns)).take(feature), values, kind)


def read_features(chunk: Chunk, context: Sequence[str], numbers: Sequence[str], found: set[str]) -> dict[str, pa.Array]:
    """Return the `context` and `numbers` maps, of the named features or, if none is named, of all nested ones.

    The name of every column and feature in the chunk is added to `found`.
    """
    nested = {field: _nested(chunk, field) for field in ("context", "numbers")}
    known = {plain_name(name): column for inner in nested.values() for name, column in inner.items()} | chunk.columns
    found.update(known)
    maps = {}
    for field, picked in (("context", context), ("numbers", numbers)):
        columns = nested[field]
        if context or numbers:
            columns = {name: known[plain_name(name)] for name in picked if plain_name(name) in known}
        values = {name: _values(chunk, name, column, field == "numbers") for name, column in columns.items() if name}
        maps[field] = _as_map(values, REQUEST_FIELDS[field], len(chunk))
        if np.diff(maps[field].offsets).max() > limits.MAX_FEATURES:
            raise InvalidInput(f"a row has more than {limits.MAX_FEATURES} features. Pick some with --{field}.")
    return maps

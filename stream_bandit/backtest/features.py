"""Gathers a file's columns into a request's `context` and `numbers`."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit import limits
from stream_bandit.backtest import cells
from stream_bandit.backtest.log import REQUEST_FIELDS
from stream_bandit.errors import InvalidInput
from stream_bandit.tables import Chunk, plain_name


def _nested(chunk: Chunk, field: str) -> dict[str, pa.Array]:
    """The features in a map or a struct of that name, and in columns such as context.geo."""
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
        return cells.text(alone, plain_name(name))
    values = cells.numbers(alone, plain_name(name))
    alone.refuse(plain_name(name), np.isinf(values), "and must be finite.")
    return pa.array(values, from_pandas=True)


def _as_map(columns: dict[str, pa.Array], kind: pa.DataType, rows: int) -> pa.Array:
    if not columns:
        return pa.nulls(rows, kind)
    present = np.column_stack([~cells.is_null(column) for column in columns.values()])
    row, feature = np.nonzero(present)
    offsets = np.append(0, present.sum(axis=1).cumsum()).astype(np.int32)
    values = pa.concat_arrays(list(columns.values())).take(feature * rows + row)
    return pa.MapArray.from_arrays(offsets, pa.array(list(columns)).take(feature), values, kind)


def read_features(chunk: Chunk, context: Sequence[str], numbers: Sequence[str], found: set[str]) -> dict[str, pa.Array]:
    """The picked features or, if none is picked, all nested ones. Adds the names that it met to `found`."""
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

"""Turns what callers pass (lists, arrays, frames, or one value for all rows) into batches."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from stream_bandit.columns.convert import (
    TEXT,
    columns_of,
    is_column,
    is_frame,
    is_frame_column,
    is_missing,
    reading,
    to_arrow,
    to_text,
)
from stream_bandit.columns.hashing import MISSING, id_keys, key_of, keys_and_sizes, keys_and_sizes_of_list, keys_of
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.batches import Events, Requests
from stream_bandit.errors import InvalidInput

_LONG, _DOUBLE, _MILLIS = pa.int64(), pa.float64(), pa.timestamp("ms")
_NEVER = np.iinfo(np.int64).max
# The years 2001 to 2096 in epoch milliseconds, and what those bounds become in each other unit.
_PRESENT_ERA = 10**12, 4 * 10**12
_OTHER_UNITS = {"seconds": 1e-3, "microseconds": 1e3, "nanoseconds": 1e6}


def _is_plain_text(value: Any) -> bool:
    """Whether this is one short string for all rows. Its key is usually cached, so Arrow is not needed."""
    return type(value) is str and value.isascii() and len(value) <= 256


def _is_all_null(value: Any, rows: int) -> bool:
    return isinstance(value, pa.Array) and value.null_count == rows == len(value)


def _is_arrow(value: Any) -> bool:
    """Whether a column is held in Arrow's form, as a polars Series is too, and not as Python objects."""
    return isinstance(value, pa.Array | pa.ChunkedArray) or hasattr(value, "to_arrow")


def _check_length(name: str, value: Any, rows: int | None) -> None:
    if rows is not None and is_column(value) and len(value) != rows:
        raise InvalidInput(f"{name} has {len(value)} values for {rows} rows.")


def texts(name: str, value: Any, rows: int | None = None) -> pa.StringArray:
    """Return a column of `rows` ids as text, or of one id if that is what was given."""
    if isinstance(value, pa.StringArray) and rows in (None, len(value)):
        return value
    with reading(name, "text"):
        column = to_text(list(value) if isinstance(value, Iterator) else value)
    _check_length(name, value, rows)
    return column


def _filled(rows: int, value: Any, dtype: type) -> Array:
    """Do what np.full does, at a third of its cost on a few rows."""
    filled: Array = np.empty(rows, dtype)
    filled.fill(value)
    return filled


def _spread(values: Array, rows: int) -> Array:
    return values if len(values) == rows else np.repeat(values, rows)


def _keys_and_sizes(name: str, value: Any, rows: int | None) -> tuple[Array, Array]:
    listed = [value] if type(value) is str else value
    found = keys_and_sizes_of_list(listed) if type(listed) is list and rows in (None, len(listed)) else None
    return found or keys_and_sizes(texts(name, value, rows))


def _keys(name: str, value: Any, rows: int) -> Array:
    """Return the keys of a column of ids, with MISSING for one that is null or blank."""
    if value is None or _is_all_null(value, rows):
        return np.zeros(rows, np.uint64)
    if _is_plain_text(value):
        return _filled(rows, key_of(value) if value.strip() else MISSING, np.uint64)
    return _spread(id_keys(*_keys_and_sizes(name, value, rows)), rows)


def milliseconds(name: str, value: Any, rows: int, missing: int | None = None) -> Array:
    if type(value) is int and abs(value) < 2**62:
        return _filled(rows, value, np.int64)
    if isinstance(value, np.ndarray | np.datetime64) and value.dtype.kind == "M":
        value = value.astype("M8[ms]")  # Arrow knows no unit above seconds.
    with reading(name, "epoch milliseconds or a datetime"):
        column = to_arrow(value)
        if pa.types.is_timestamp(kind := column.type) or pa.types.is_date(kind):
            column = (column if kind == _MILLIS else column.cast(_MILLIS, safe=False)).view(_LONG)
        elif pa.types.is_duration(kind):
            column = column.cast(pa.duration("ms"), safe=False).view(_LONG)
        elif pa.types.is_floating(kind):
            if kind != _DOUBLE:
                raise ValueError(f"a {kind.bit_width}-bit float is too coarse to hold a time")
            column = pa.array(np.floor(column.to_numpy(zero_copy_only=False)), from_pandas=True)
        column = column if column.type == _LONG else column.cast(_LONG)
    _check_length(name, value, rows)
    if column.null_count:
        if missing is None:
            raise InvalidInput(f"{name} is missing in some rows. Give epoch milliseconds.")
        column = column.fill_null(missing)
    return _spread(column.to_numpy().copy(), rows)


def refuse_other_units(name: str, times: Array, now: int) -> None:
    """Refuse times that are evidently not milliseconds. `now` is the engine's event time."""
    if not len(times):
        return
    earliest, latest = (times.min(), times.max()) if len(times) > 1 else (times[0], times[0])
    if _PRESENT_ERA[0] <= earliest and latest <= _PRESENT_ERA[1]:
        return
    # A simulation that counts from zero reaches the size of epoch seconds on its twelfth day.
    counts_from_zero = 0 <= now < _PRESENT_ERA[0] / 10 or earliest <= _PRESENT_ERA[0] / 1000
    for unit, scale in _OTHER_UNITS.items():
        is_in_unit = (times > _PRESENT_ERA[0] * scale) & (times < _PRESENT_ERA[1] * scale)
        if is_in_unit.any() and not (unit == "seconds" and counts_from_zero):
            row = is_in_unit.argmax()
            raise InvalidInput(
                f"Row {row}: {name} is not in epoch milliseconds: {times[row]} looks like {unit}. "
                "Nothing in this call was applied."
            )


def _offsets_and_span(lists: pa.ListArray) -> tuple[Array, slice]:
    if not len(lists) or not len(lists.values):
        return np.zeros(len(lists) + 1, np.int64), slice(0, 0)
    offsets = np.frombuffer(lists.buffers()[1], np.int32, len(lists) + 1, 4 * lists.offset).astype(np.int64)
    return offsets - offsets[0], slice(int(offsets[0]), int(offsets[-1]))


def _offsets_of(rows: list[Any]) -> Array:
    return np.cumsum([0, *map(len, rows)])


def _present_and_values(name: str, value: Any, kind: pa.DataType, rows: int | None) -> tuple[Array, Array]:
    if kind is TEXT:
        keys, _ = _keys_and_sizes(name, value, rows)
        return keys != MISSING, keys
    with reading(name, "numbers"):
        column = to_arrow(value)
        numbers = (column if column.type == kind else column.cast(kind, safe=False)).to_numpy(zero_copy_only=False)
    _check_length(name, value, rows)
    present = ~np.isnan(numbers)
    return present, np.where(present, numbers, 0.0)


def _no_pairs(rows: int, dtype: type) -> tuple[Ragged, Ragged]:
    names = Ragged.empty(rows, np.uint64)
    return names, Ragged(names.offsets, np.empty(0, dtype))


def _named_columns(name: str, value: Any) -> Mapping[Any, Any] | None:
    """Return the columns of a mapping, a frame or a column of structs. Anything else holds a mapping for each row."""
    if isinstance(value, Mapping):
        return value
    if is_frame(value):
        return columns_of(name, value)
    if _is_arrow(value) and pa.types.is_struct((structs := to_arrow(value)).type):
        return {field.name: column for field, column in zip(structs.type, structs.flatten(), strict=True)}
    return None


def _entries(name: str, value: Any, rows: int) -> tuple[Ragged, Any]:
    """Return the keys of the names in a column of mappings, and all of their values as one column."""
    with reading(name, "a frame, a dict of columns or a column of dicts"):
        if not is_column(value):
            raise TypeError(f"it is a {type(value).__name__}")
        _check_length(name, value, rows)
        if not _is_arrow(value):
            mappings = [row if type(row) is dict else {} if is_missing(row) else dict(row) for row in value]
            names = keys_of([str(key) for row in mappings for key in row])
            return Ragged(_offsets_of(mappings), names), [item for row in mappings for item in row.values()]
        if not isinstance(maps := to_arrow(value), pa.MapArray):
            # Polars may hold a map as a list of structs.
            if getattr(pair := getattr(maps.type, "value_type", None), "names", None) != ["key", "value"]:
                raise TypeError(f"it is a column of {maps.type}")
            maps = maps.cast(pa.list_(pair))
        offsets, span = _offsets_and_span(maps)
        if span.start == span.stop:
            return Ragged.empty(rows, np.uint64), []
        keys, items = maps.values[span].flatten()
        return Ragged(offsets, keys_of(texts(name, keys))), items


def _pairs(name: str, value: Any, kind: pa.DataType, rows: int) -> tuple[Ragged, Ragged]:
    """Return names and values, from named columns or from a column of mappings."""
    dtype = np.uint64 if kind is TEXT else np.float64
    columns = {} if value is None or _is_all_null(value, rows) else _named_columns(name, value)
    if columns is None:
        keys, items = _entries(name, value, rows)
        if not len(items):
            return _no_pairs(rows, dtype)
        present, values = _present_and_values(name, items, kind, None)
        if kind is _DOUBLE and isinstance(value, pa.MapArray) and not items.null_count:
            values[~present] = np.nan  # A record leaves out a missing number, so a NaN in its map is a fault.
        return Ragged(keys.offsets, present * keys.values), Ragged(keys.offsets, values)
    if not (width := len(columns)):
        return _no_pairs(rows, dtype)
    names, values = np.empty(rows * width, np.uint64), np.empty(rows * width, dtype)
    for at, (feature, column) in enumerate(columns.items()):
        if kind is TEXT and _is_plain_text(column):
            names[at::width], values[at::width] = key_of(str(feature)), key_of(column)
        else:
            present, values[at::width] = _present_and_values(f"{name}[{feature!r}]", column, kind, rows)
            names[at::width] = present * key_of(str(feature))
    offsets = np.arange(0, rows * width + 1, width)
    return Ragged(offsets, names), Ragged(offsets, values)


def _id_lists(name: str, value: Any, rows: int, is_per_row: bool = False) -> tuple[Array, Ragged]:
    """Return which rows have a list, and the lists as keys.

    One flat list of ids stands for all rows. A frame's column of ids has one for each row.
    """
    if value is None or not rows or _is_all_null(value, rows):
        return np.zeros(rows, bool), Ragged.empty(rows, np.uint64)
    is_per_row = is_per_row or is_frame_column(value)
    with reading(name, "ids, or a list of ids for each row"):
        if _is_arrow(value) or is_frame(value):
            value = to_arrow(value)
            is_flat = not pa.types.is_nested(value.type)
        else:
            value = value if is_column(value) else [value]
            value = value.tolist() if hasattr(value, "tolist") else list(value)
            is_flat = not value or not is_column(next((item for item in value if not is_missing(item)), []))
        if not is_flat:
            _check_length(name, value, rows)
            given, offsets, ids = _lists(value)
            return given, Ragged(offsets, id_keys(*_keys_and_sizes(name, ids, None)))
    keys = id_keys(*_keys_and_sizes(name, value, None))
    if not is_per_row:
        return np.ones(rows, bool), Ragged(np.arange(rows + 1) * len(keys), np.tile(keys, rows))
    if len(keys) != rows:
        raise InvalidInput(
            f"{name} is a frame's column, so it gives an id for each row, but it has {len(keys)} values for {rows} "
            "rows. To use all of them in every row, pass them as a list."
        )
    return keys != MISSING, Ragged.from_lengths((keys != MISSING).astype(np.int64), keys[keys != MISSING])


def _lists(column: pa.Array | list[Any]) -> tuple[Array, Array, Any]:
    """Return which rows of a column of lists are not missing, their offsets, and all of their items as one column."""
    if isinstance(column, list):
        given = np.array([is_column(row) for row in column])
        if lone := [column[row] for row in np.flatnonzero(~given) if not is_missing(column[row])]:
            raise TypeError(f"{lone[0]!r} is not a list, unlike the other rows")
        lists = [row if is_given else () for row, is_given in zip(column, given.tolist(), strict=True)]
        return given, _offsets_of(lists), list(chain.from_iterable(lists))
    if type(column) is not pa.ListArray:
        column = column.cast(pa.list_(getattr(column.type, "value_type", TEXT)))
    offsets, span = _offsets_and_span(column)
    given = column.is_valid().to_numpy(zero_copy_only=False) if column.null_count else np.ones(len(column), bool)
    return given, offsets, column.values[span]


def _tags(value: Any, rows: int) -> tuple[Ragged, Ragged]:
    """Return a name and a value for each tag, from named columns of lists or from a column of mappings."""
    named = {} if value is None or not rows or _is_all_null(value, rows) else _named_columns("tags", value)
    if named is None:
        keys, items = _entries("tags", value, rows)
        if not len(items):
            return _no_pairs(rows, np.uint64)
        items = [item if is_column(item) else [item] for item in items] if isinstance(items, list) else items
        _, lists = _id_lists("tags", items, len(items), is_per_row=True)
        offsets = lists.offsets[keys.offsets]
        return Ragged(offsets, keys.values.repeat(lists.lengths)), Ragged(offsets, lists.values)
    if not named:
        return _no_pairs(rows, np.uint64)
    is_per_row = not isinstance(value, Mapping)
    columns = [_id_lists(f"tags[{name!r}]", column, rows, is_per_row)[1] for name, column in named.items()]
    order = np.concatenate([column.row_of_value for column in columns]).argsort(kind="stable")
    names = keys_of(list(map(str, named))).repeat([len(column.values) for column in columns])
    values = np.concatenate([column.values for column in columns])
    offsets = np.sum([column.offsets for column in columns], axis=0)
    return Ragged(offsets, names[order]), Ragged(offsets, values[order])


def rows_in(placement: Any, context: Any, tags: Any, numbers: Any) -> int:
    """Return how many requests these arguments describe, going by the first column among them. With none, it is 1."""
    columns = [placement]
    for name, value in {"context": context, "numbers": numbers, "tags": tags}.items():
        if not isinstance(value, Mapping):
            columns += [*columns_of(name, value).values(), value] if is_frame(value) else [value]
        elif name == "tags":  # A flat list of tags is for all rows.
            lists = filter(is_column, value.values())
            columns += [own for own in lists if is_frame_column(own) or any(map(is_column, own))]
        else:
            columns += value.values()
    return next(map(len, filter(is_column, columns)), 1)


def requests_from(
    request_id: Any,
    time: Any,
    placement: Any = None,
    user_id: Any = None,
    context: Any = None,
    numbers: Any = None,
    candidates: Any = None,
    exclude: Any = None,
    expires_at: Any = None,
    tags: Any = None,
) -> Requests:
    """The arguments are the fields of request.avsc. A request that expires before its own time is stale."""
    key, id_bytes = _keys_and_sizes("request_id", request_id, None)
    rows = len(key)
    times = milliseconds("time", time, rows)
    placements = _keys("placement", "default" if placement is None else placement, rows)
    if np.count_nonzero(placements) < rows:
        placements[placements == MISSING] = key_of("default")
    stale = np.zeros(rows, bool)
    if expires_at is not None and not _is_all_null(expires_at, rows):
        stale = milliseconds("expires_at", expires_at, rows, _NEVER) < times
    return Requests(
        key,
        id_bytes,
        times,
        np.zeros(rows, np.int16),
        stale,
        placements,
        _keys("user_id", user_id, rows),
        *_pairs("context", context, TEXT, rows),
        *_pairs("numbers", numbers, _DOUBLE, rows),
        *_id_lists("candidates", candidates, rows),
        _id_lists("exclude", exclude, rows)[1],
        *_tags(tags, rows),
    )


def events_from(request_id: Any, time: Any, ad_id: Any = None) -> Events:
    """The arguments are the fields of click.avsc, which render.avsc shares."""
    key, id_bytes = _keys_and_sizes("request_id", request_id, None)
    rows = len(key)
    times = milliseconds("time", time, rows)
    return Events(key, id_bytes, times, _keys("ad_id", ad_id, rows), np.zeros(rows, np.int64))


def refuse_faults(batch: Requests | Events) -> None:
    for rows, cause in batch.faults():
        if np.count_nonzero(rows):
            raise InvalidInput(f"Row {rows.argmax()}: {cause}. Nothing in this call was applied.")

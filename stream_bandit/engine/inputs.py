"""Turns what callers pass (lists, NumPy or Arrow arrays, or one value for all rows) into batches."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from stream_bandit.columns.hashing import MISSING, id_keys, key_of, keys_and_sizes, keys_and_sizes_of_list, keys_of
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.batches import Events, Requests
from stream_bandit.errors import InvalidInput

_TEXT, _LONG, _DOUBLE, _MILLIS = pa.string(), pa.int64(), pa.float64(), pa.timestamp("ms")
_ID_LISTS = pa.list_(_TEXT)
_TAGS = pa.map_(_TEXT, _ID_LISTS)
_NEVER = np.iinfo(np.int64).max


def _is_column(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, (str, bytes, Mapping))


def _is_plain_text(value: Any) -> bool:
    """Whether this is one short string for all rows. Its key is usually cached, so Arrow is not needed."""
    return type(value) is str and value.isascii() and len(value) <= 256


def _is_all_null(value: Any, rows: int) -> bool:
    return isinstance(value, pa.Array) and value.null_count == rows == len(value)


def _arrow(name: str, value: Any, kind: pa.DataType | None, rows: int | None) -> pa.Array:
    """Return a column of `rows` values, or of one value if that is what was given."""
    try:
        if isinstance(value, (pa.Array, pa.ChunkedArray)):
            column = value
        else:
            # Only maps need their type told. Told to expect a list, Arrow would split a string into letters.
            column = pa.array(value if _is_column(value) else [value], kind if isinstance(kind, pa.MapType) else None)
        if isinstance(column, pa.ChunkedArray):  # Arrow also cuts long NumPy text into chunks.
            column = column.combine_chunks()
        if kind is not None and column.type != kind:
            column = column.cast(kind)
    except (pa.ArrowException, TypeError, KeyError, OverflowError, UnicodeError) as error:
        raise InvalidInput(f"{name} cannot be read as {kind or 'a time'}: {error}") from None
    if rows is not None and len(column) != rows and _is_column(value):
        raise InvalidInput(f"{name} has {len(column)} values for {rows} request ids.")
    return column


def texts(name: str, value: Any) -> list[str]:
    found: list[str] = _arrow(name, list(value) if isinstance(value, Iterator) else value, _TEXT, None).to_pylist()
    return found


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
    return found or keys_and_sizes(_arrow(name, value, _TEXT, rows))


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
    column = _arrow(name, value, None, rows)
    if pa.types.is_timestamp(column.type):
        column = (column if column.type == _MILLIS else column.cast(_MILLIS, safe=False)).view(_LONG)
    elif pa.types.is_floating(column.type):
        column = pa.array(np.floor(column.to_numpy(zero_copy_only=False)), from_pandas=True)
    column = _arrow(name, column, _LONG, None)
    if column.null_count:
        if missing is None:
            raise InvalidInput(f"{name} is missing in some rows. Give epoch milliseconds.")
        column = column.fill_null(missing)
    return _spread(column.to_numpy().copy(), rows)


def _offsets_and_span(lists: pa.ListArray) -> tuple[Array, slice]:
    if not len(lists) or not len(lists.values):
        return np.zeros(len(lists) + 1, np.int64), slice(0, 0)
    offsets = np.frombuffer(lists.buffers()[1], np.int32, len(lists) + 1, 4 * lists.offset).astype(np.int64)
    return offsets - offsets[0], slice(int(offsets[0]), int(offsets[-1]))


def _present_and_values(name: str, value: Any, kind: pa.DataType, rows: int | None) -> tuple[Array, Array]:
    if kind is _TEXT:
        keys, _ = _keys_and_sizes(name, value, rows)
        return keys != MISSING, keys
    column = _arrow(name, value, kind, rows)
    present = column.is_valid().to_numpy(zero_copy_only=False)
    return present, np.where(present, column.to_numpy(zero_copy_only=False), 0.0)


def _no_pairs(rows: int, dtype: type) -> tuple[Ragged, Ragged]:
    names = Ragged.empty(rows, np.uint64)
    return names, Ragged(names.offsets, np.empty(0, dtype))


def _pairs(name: str, value: Any, kind: pa.DataType, rows: int) -> tuple[Ragged, Ragged]:
    """Return names and values, from a mapping of columns or from a column of mappings."""
    dtype = np.uint64 if kind is _TEXT else np.float64
    is_mapping = value is not None and isinstance(value, Mapping)
    if value is None or (is_mapping and not value):
        return _no_pairs(rows, dtype)
    if is_mapping:
        width = len(value)
        names, values = np.empty(rows * width, np.uint64), np.empty(rows * width, dtype)
        for at, (feature, column) in enumerate(value.items()):
            if kind is _TEXT and _is_plain_text(column):
                names[at::width], values[at::width] = key_of(str(feature)), key_of(column)
            else:
                present, values[at::width] = _present_and_values(f"{name}[{feature!r}]", column, kind, rows)
                names[at::width] = present * key_of(str(feature))
        offsets = np.arange(0, rows * width + 1, width)
        return Ragged(offsets, names), Ragged(offsets, values)
    is_map = isinstance(value, pa.MapArray) and value.type.item_type == kind and value.type.key_type == _TEXT
    maps = _arrow(name, value, None if is_map else pa.map_(_TEXT, kind), rows)
    offsets, span = _offsets_and_span(maps)
    if span.start == span.stop:
        return _no_pairs(rows, dtype)
    present, items = _present_and_values(name, maps.items[span], kind, None)
    return Ragged(offsets, present * keys_of(maps.keys[span])), Ragged(offsets, items)


def _id_lists(name: str, value: Any, rows: int) -> tuple[Array, Ragged]:
    """Return which rows have a list, and the lists as keys. One flat list of ids stands for all rows."""
    if value is None or not rows or _is_all_null(value, rows):
        return np.zeros(rows, bool), Ragged.empty(rows, np.uint64)
    if not _is_column(value):
        value = [value]
    first = next(iter(value), "")
    if isinstance(first.as_py() if isinstance(first, pa.Scalar) else first, str | int | np.integer):
        keys = id_keys(*keys_and_sizes(_arrow(name, value, _TEXT, None)))
        return np.ones(rows, bool), Ragged(np.arange(rows + 1) * len(keys), np.tile(keys, rows))
    if isinstance(value, np.ndarray):
        value = value.tolist()
    is_list = isinstance(value, pa.ListArray) and value.type.value_type == _TEXT
    lists = _arrow(name, value, None if is_list else _ID_LISTS, rows)
    offsets, span = _offsets_and_span(lists)
    given = lists.is_valid().to_numpy(zero_copy_only=False) if lists.null_count else np.ones(rows, bool)
    return given, Ragged(offsets, id_keys(*keys_and_sizes(lists.values[span])))


def _tags(value: Any, rows: int) -> tuple[Ragged, Ragged]:
    """Return a name and a value for each tag, from a mapping of columns of lists or from a column of mappings."""
    if value is None or not rows or (isinstance(value, Mapping) and not value):
        return _no_pairs(rows, np.uint64)
    if isinstance(value, Mapping):
        columns = [_id_lists(f"tags[{name!r}]", column, rows)[1] for name, column in value.items()]
        order = np.concatenate([column.row_of_value for column in columns]).argsort(kind="stable")
        names = keys_of(list(map(str, value))).repeat([len(column.values) for column in columns])
        values = np.concatenate([column.values for column in columns])
        offsets = np.sum([column.offsets for column in columns], axis=0)
        return Ragged(offsets, names[order]), Ragged(offsets, values[order])
    if not isinstance(value, pa.Array | pa.ChunkedArray):
        value = _with_lists_of_text(value)
    elif pa.types.is_struct(value.type):
        value = _with_lists_of_text(value.to_pylist())
    is_ready = isinstance(value, pa.MapArray) and value.type.item_type == _ID_LISTS and value.type.key_type == _TEXT
    maps = _arrow("tags", value, None if is_ready else _TAGS, rows)
    entries, span = _offsets_and_span(maps)
    if span.start == span.stop:
        return _no_pairs(rows, np.uint64)
    _, lists = _id_lists("tags", maps.items[span], span.stop - span.start)
    offsets = lists.offsets[entries]
    return Ragged(offsets, keys_of(maps.keys[span]).repeat(lists.lengths)), Ragged(offsets, lists.values)


def _with_lists_of_text(mappings: Any) -> list[Any]:
    """Put each lone value in a list, since Arrow would split it into letters, and spell out whole numbers."""

    def listed(values: Any) -> list[Any]:
        items = values if _is_column(values) else [values]
        return [str(item) if isinstance(item, int | np.integer) else item for item in items]

    try:
        return [None if row is None else [(name, listed(own)) for name, own in dict(row).items()] for row in mappings]
    except (TypeError, ValueError):
        raise InvalidInput('tags must be a dict such as {"topic": ["golf", "cars"]}, or a column of those.') from None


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
        *_pairs("context", context, _TEXT, rows),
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

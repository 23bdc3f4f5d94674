"""Turns what callers hold into Arrow columns: lists, arrays, and the frames of pandas, polars and Arrow.

Neither pandas nor polars is imported. Their objects are known by what they offer.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit.errors import InvalidInput

TEXT = pa.string()
_EXACT_BITS = {16: 11, 32: 24, 64: 53}  # A float of each width holds every whole number of so many bits.
_MISSING_TYPES = ("NoneType", "NAType", "NaTType")


def is_column(value: Any) -> bool:
    """Whether this holds a value for each row, as opposed to one value."""
    return hasattr(value, "__len__") and not isinstance(value, (str, bytes, Mapping))


def is_frame(value: Any) -> bool:
    return hasattr(type(value), "columns")


def is_frame_column(value: Any) -> bool:
    """Whether this is a pandas or polars Series, or a column of an Arrow table."""
    return hasattr(type(value), "to_frame") or isinstance(value, pa.ChunkedArray)


def columns_of(name: str, frame: Any) -> dict[str, Any]:
    """Return a frame's columns by name. A pandas index is not among them."""
    if not hasattr(frame, "__len__"):
        raise InvalidInput(f"{name} is a lazy frame. Call its collect() first.")
    labels = list(frame.schema.names if isinstance(frame, pa.Table | pa.RecordBatch) else frame.columns)
    names = list(map(str, labels))
    if repeated := [column for column in names if names.count(column) > 1]:
        raise InvalidInput(f"{name} has two columns named {repeated[0]!r}.")
    return {str(label): frame[label] for label in labels}


@contextmanager
def reading(name: str, kind: str) -> Iterator[None]:
    """Report a failed conversion as bad input, under the argument's name."""
    try:
        yield
    except InvalidInput:
        raise
    except (pa.ArrowException, TypeError, ValueError, KeyError, OverflowError) as error:
        raise InvalidInput(f"{name} cannot be read as {kind}: {error}") from None


def to_arrow(value: Any) -> pa.Array:
    """Return a column as one Arrow array, of whatever type suits it. One value gives an array of length 1.

    A NaN becomes a null, as it does in pandas, unless the column is already in Arrow's form.
    """
    if isinstance(value, pa.Array):
        return value
    if is_frame(value):
        raise TypeError("it is a frame, and one of its columns is needed")
    if hasattr(value, "to_arrow"):
        value = value.to_arrow()
    if not isinstance(value, pa.Array | pa.ChunkedArray):
        value = pa.array(value if is_column(value) else [value], from_pandas=True)
    # Arrow also cuts long NumPy text into chunks.
    return value.combine_chunks() if isinstance(value, pa.ChunkedArray) else value


def is_missing(value: Any) -> bool:
    """Whether this is None, a NaN, or one of pandas' marks for a missing value."""
    return type(value).__name__ in _MISSING_TYPES or (isinstance(value, float | np.floating) and np.isnan(value))


def text_of(value: Any) -> str | None:
    """Return one id or feature value as text, exactly as `to_text` would within a column."""
    if isinstance(value, str):
        return value
    if isinstance(value, UUID) or type(value) is int:
        return str(value)
    text: str | None = None if is_missing(value) else _as_text(pa.array([value]))[0].as_py()
    return text


def to_text(value: Any) -> pa.StringArray:
    """Return ids or feature values as text. A whole number has the same text whatever its type, and NaN is null."""
    try:
        column = to_arrow(value)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        # Arrow takes no mix of numbers and text, as a spreadsheet's column gives, and no id of over 64 bits.
        return pa.array([text_of(item) for item in (value if is_column(value) else [value])], TEXT)
    return _as_text(column)


def _as_text(column: pa.Array) -> pa.StringArray:
    kind = column.type
    if kind == TEXT:
        return column
    if pa.types.is_dictionary(kind):
        return _as_text(column.dictionary).take(column.indices)
    if kind == pa.uuid():
        return pa.array(map(text_of, column.to_pylist()), TEXT)
    if not pa.types.is_floating(kind):
        return column.cast(TEXT)
    # In pandas, one missing value turns a column of integers into floats.
    numbers = column.to_numpy(zero_copy_only=False).astype(float)
    if (is_inexact := np.abs(numbers) >= 2.0 ** _EXACT_BITS[kind.bit_width]).any():
        raise ValueError(
            f"{numbers[is_inexact][0]:.17g} is a float too large to have kept its last digits. "
            "Take the ids from their source again, as text or integers"
        )
    is_whole = numbers == np.floor(numbers)
    whole = pa.array(np.where(is_whole, numbers, 0).astype(np.int64), mask=~is_whole).cast(TEXT)
    has_fraction = ~is_whole & ~np.isnan(numbers)
    return pc.if_else(has_fraction, column.cast(TEXT), whole) if has_fraction.any() else whole


def records_of(name: str, frame: Any) -> list[dict[str, Any]]:
    """Return a frame's rows as dicts of Python values, without the cells that are missing.

    A column with a name such as targeting.geo is one entry of a nested dict, and holds text or lists.
    """
    columns = {
        column: cells.to_pylist() if isinstance(cells, pa.Array | pa.ChunkedArray) else cells.to_list()
        for column, cells in columns_of(name, frame).items()
    }
    with reading(name, "records"):
        return [_nested(_plain(dict(zip(columns, row, strict=True)))) for row in zip(*columns.values(), strict=True)]


def _nested(record: dict[str, Any]) -> dict[str, Any]:
    for dotted in [name for name in record if "." in name]:
        (outer, _, inner), cell = dotted.partition("."), record.pop(dotted)
        record[outer] = {**record.get(outer, {}), inner: cell if is_column(cell) else text_of(cell)}
    return record


def _plain(value: Any) -> Any:
    """Undo what a frame does to a record: absent fields become missing cells, and integers may become floats."""
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items() if not is_missing(item)}
    if isinstance(value, list | np.ndarray):
        is_map = len(value) and all(isinstance(item, tuple) for item in value)  # This is how Arrow gives a map.
        return _plain(dict(value)) if is_map else [_plain(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(str(text_of(value)))  # This refuses a float that may have lost digits.
    return value

"""Finds a file's features, whether they are columns of their own, or lie in a struct, a map or a JSON cell."""

import ast
import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit import limits
from stream_bandit.backtest.log import REQUEST_FIELDS
from stream_bandit.backtest.sources import cells
from stream_bandit.backtest.sources.layout import Layout
from stream_bandit.errors import InvalidInput
from stream_bandit.tables import Chunk, cell_text, plain_name

_FIELDS = ("context", "numbers", "tags")
_MOST_NAMES = 2048  # In one chunk. Each becomes a column for a moment.
# Features by name. Each is fetched only if it is wanted, since a map may have thousands of keys.
_Found: TypeAlias = dict[str, Callable[[], pa.Array]]


def _itself(column: pa.Array) -> pa.Array:
    return column


def _object(cell: str) -> dict[str, str | None]:
    """Parse an object as JSON or Python writes it."""
    try:
        parsed = json.loads(cell)
    except ValueError:
        try:
            parsed = ast.literal_eval(cell)
        except (SyntaxError, MemoryError) as error:
            raise ValueError(error) from None
    try:
        return {str(name): cell_text(value) for name, value in dict(parsed).items()}
    except TypeError as error:
        raise ValueError(error) from None


def _starts_with(column: pa.Array, *starts: str) -> bool:
    """Whether a column holds text, and its first value starts with one of these."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary
    first = next((value.as_py() for value in column.drop_null()[:1]), None)
    return isinstance(first, str) and first.lstrip().startswith(starts)


def _inside(chunk: Chunk, name: str, column: pa.Array) -> _Found | None:
    """Return what a column of structs, maps or JSON objects holds, or None for any other column."""
    if pa.types.is_struct(column.type):
        return {own: partial(_itself, inner) for own, inner in zip(column.type.names, column.flatten(), strict=True)}
    if not cells.is_map(column):
        if not _starts_with(column, "{", "[("):
            return None
        cause = 'which is not a JSON object such as {"geo": "de"}.'
        column = cells.alone(chunk, column, name).parse_each(
            plain_name(name), _object, REQUEST_FIELDS["context"], cause
        )
    return {
        str(key): partial(pc.map_lookup, column, key, "first") for key in sorted(pc.unique(column.keys).to_pylist())
    }


def _as_map(columns: dict[str, pa.Array], kind: pa.DataType, rows: int) -> pa.Array:
    if not columns:
        return pa.nulls(rows, kind)
    present = np.column_stack([~cells.is_null(column) for column in columns.values()])
    row, feature = np.nonzero(present)
    offsets = np.append(0, present.sum(axis=1).cumsum()).astype(np.int32)
    values = pa.concat_arrays(list(columns.values())).take(feature * rows + row)
    return pa.MapArray.from_arrays(offsets, pa.array(list(columns)).take(feature), values, kind)


class FeatureReader:
    """Reads the features that the user named or, if they named none, all under `context`, `numbers` and `tags`."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        # These describe the rows read so far. They are dicts so that they keep their order.
        self.offered: dict[str, None] = {}  # The plain name of every column, and of every feature inside one.
        self.used: dict[str, None] = {}  # The features that were read.
        self.consumed: set[str] = set()  # The plain names of those features, and of the columns that held them.

    def read(self, chunk: Chunk) -> tuple[dict[str, pa.Array], dict[str, pa.Array]]:
        """Return the three maps of features, and the columns that `by` names, as text."""
        layout = self._layout
        nested = {field: self._under(chunk, layout.name_of(field), field) for field in _FIELDS}
        known = {plain_name(name): fetch for found in nested.values() for name, fetch in found.items()}
        known |= {name: partial(_itself, column) for name, column in chunk.columns.items()}
        if len(self.offered) < _MOST_NAMES:
            self.offered |= dict.fromkeys(known)
        picks = {"context": layout.context, "numbers": layout.numbers, "tags": ()}
        columns: dict[str, dict[str, pa.Array]] = {field: {} for field in _FIELDS}
        for field, picked in picks.items():
            takes_all = field in layout.columns or field == "tags" or not (layout.context or layout.numbers)
            wanted = (nested[field] if takes_all else {}) | self._picked(chunk, picked, known)
            if len(wanted) > _MOST_NAMES:
                raise InvalidInput(f"it has more than {_MOST_NAMES:,} features. Pick some with --context or --numbers.")
            for name, fetch in wanted.items():
                self._add(chunk, field, name, fetch(), columns)
        maps = {field: _as_map(columns[field], REQUEST_FIELDS[field], len(chunk)) for field in _FIELDS}
        for field, found in columns.items():
            if len(found) > limits.MAX_FEATURES and np.diff(maps[field].offsets).max() > limits.MAX_FEATURES:
                raise InvalidInput(f"a row has more than {limits.MAX_FEATURES} features. Pick some with --context.")
        by = {name: key() for name in layout.by if (key := self._named(chunk, name, known))}
        return maps, {name: cells.alone(chunk, own, name).text(plain_name(name)) for name, own in by.items()}

    def _under(self, chunk: Chunk, name: str, field: str) -> _Found:
        """Return the features in the column that has a field's role, and in columns such as context.geo."""
        dotted = {own: column for own, column in chunk.columns.items() if own.startswith(f"{name}.")}
        self.consumed.update([name, *dotted])
        if dotted:
            self.offered[name] = None
        found: _Found = {own.removeprefix(f"{name}."): partial(_itself, column) for own, column in dotted.items()}
        if (column := chunk.columns.get(name)) is None or column.null_count == len(column):
            return found
        inner = _inside(chunk, name, column)
        title = self._layout.columns.get(field, field).strip()
        return found | ({title: partial(_itself, column)} if inner is None else inner)

    def _named(self, chunk: Chunk, name: str, known: _Found) -> Callable[[], pa.Array] | None:
        """Return how to fetch a column or a feature, which may be written as user.geo if it lies inside `user`."""
        plain = plain_name(name)
        outer, _, key = plain.partition(".")
        fetch = known.get(plain)
        if not fetch and key and outer in known and (fetch := (_inside(chunk, outer, known[outer]()) or {}).get(key)):
            self.consumed.add(outer)
        if fetch:
            self.offered[plain] = None
            self.consumed.add(plain)
        return fetch

    def _picked(self, chunk: Chunk, names: Iterable[str], known: _Found) -> _Found:
        found: _Found = {}
        for name in names:
            if fetch := self._named(chunk, name, known):
                inner = _inside(chunk, name, fetch())
                found |= {name: fetch} if inner is None else inner
        return found

    def _add(
        self, chunk: Chunk, field: str, name: str, column: pa.Array, columns: dict[str, dict[str, pa.Array]]
    ) -> None:
        """Put a feature among the columns of its field. Objects are taken apart, and lists of text are tags."""
        if not name.strip() or column.null_count == len(column):
            return
        if (inner := _inside(chunk, name, column)) is not None:
            for key, fetch in inner.items():
                self._add(chunk, field, f"{name}.{key}", fetch(), columns)
            return
        own, plain = cells.alone(chunk, column, name), plain_name(name)
        if field == "numbers":
            values = cells.numbers(own, plain)
            own.refuse(plain, np.isinf(values), "and must be finite.")
            columns[field][name] = pa.array(values, from_pandas=True)
        elif field == "tags" or cells.is_list(column) or _starts_with(column, '["', "['", "[]"):
            columns["tags"][name] = lists = cells.id_lists(own, plain)
            too_many = lists.value_lengths().fill_null(0).to_numpy() > limits.MAX_TAG_VALUES
            own.refuse(plain, too_many, f"which has more than {limits.MAX_TAG_VALUES:,} values.")
        else:
            columns[field][name] = own.text(plain)
        if len(self.used) < _MOST_NAMES:
            self.used[name] = None
            self.consumed.add(plain)

"""Rows of a table that remember where in the file they came from, and the rules for the names in them."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit import limits
from stream_bandit.columns.kernel import Array
from stream_bandit.errors import InvalidInput

CHUNK_ROWS = 16_384
HEAD_ROWS = 50  # The header is looked for in this many rows.
NULL_WORDS = {"na", "n/a", "nan", "nat", "null", "none", "\\n", "-"}


@lru_cache(maxsize=4096)
def plain_name(title: str) -> str:
    """Return a column's title as a field name: "Ad ID" becomes ad_id.

    What follows a dot is the user's own key, as in features.Colour. It keeps its case, unless the whole title is in
    capitals.
    """
    field, dot, key = (title.lower() if title.isupper() else title).strip().partition(".")
    return re.sub(r"[\s-]+", "_", field.strip().lower()) + dot + key.strip()


def check_titles(titles: Collection[str]) -> None:
    """Refuse a table with too many columns, or with two of one name."""
    if len(titles) > limits.MAX_FILE_COLUMNS:
        raise InvalidInput(f"it has more than {limits.MAX_FILE_COLUMNS:,} columns. Keep only those that are needed.")
    for name, count in Counter(map(plain_name, titles)).items():
        if name and count > 1:
            raise InvalidInput(f"{count} columns are named {name!r}. Rename or remove all but one.")


def known_names(cells: Iterable[str], expect: Collection[str]) -> int:
    """Return how many of the expected plain names a row holds."""
    return len({plain_name(cell) for cell in cells}.intersection(expect))


def find_header(rows: Sequence[tuple[int, list[str]]], expect: Collection[str]) -> int | None:
    """Return which of these numbered rows is the header, or None if they are all empty.

    It is the first row with the most expected names or, if no row has any, the first that is mostly filled.
    """
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    half_full = max(1, max(filled, default=0) // 2)

    def score(at: int) -> tuple[int, bool, int, int]:
        number, cells = rows[at]
        known = known_names(cells, expect)
        return known, known > 0 or filled[at] > half_full, -number, len(cells)

    return max((at for at, count in enumerate(filled) if count), key=score, default=None)


@dataclass(frozen=True)
class Chunk:
    batch: pa.RecordBatch  # Its titles are as they were written, and its empty cells are null.
    numbers: Array  # Each row's number in the file, from 1.
    unit: str  # What `numbers` counts: "row", "line" or "record".

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def columns(self) -> dict[str, pa.Array]:
        """The columns by plain name. One with no title, such as an exported index, is left out."""
        named = zip(map(plain_name, self.batch.schema.names), self.batch.columns, strict=True)
        return {name: column for name, column in named if name}

    def where(self, row: int) -> str:
        return f"{self.unit} {self.numbers[row]}"

    def refuse(self, name: str, bad: Array, cause: str) -> None:
        """Raise for the first row that `bad` marks, if any, quoting its cell in the named column."""
        if bad.any():
            row = int(bad.argmax())
            value = self.columns[name][row].as_py() if name in self.columns else None
            shown = "empty" if value is None else repr(str(value)[:60])
            raise InvalidInput(f"{self.where(row)}: {name} is {shown}, {cause}")

    def text(self, name: str) -> pa.Array:
        """Return a column as strings. A column that the file does not have is all null."""
        column = self.columns.get(name, pa.nulls(len(self)))
        if pa.types.is_nested(column.type):
            self.refuse(name, column.is_valid().to_numpy(zero_copy_only=False), "where one plain value belongs.")
            return pa.nulls(len(self), pa.string())
        if pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
            # Arrow would write a long whole number with an exponent, which is right only once it has lost digits.
            is_exact = pc.and_(pc.equal(column, pc.floor(column)), pc.less_equal(pc.abs(column), 2.0**53))
            digits = column.cast(pa.int64(), safe=False).cast(pa.string())
            return pc.if_else(is_exact, digits, column.cast(pa.string()))
        return column.cast(pa.string())

    def parse_each(self, name: str, parse: Callable[[str], Any], kind: pa.DataType, cause: str) -> pa.Array:
        """Parse each distinct value in Python. This is slow, so it is only for what Arrow cannot read by itself.

        A cell that `parse` fails on is refused with `cause`, or with the message of an InvalidInput that it raised.
        """
        encoded = self.text(name).dictionary_encode()
        values = []
        for at, cell in enumerate(map(str.strip, encoded.dictionary.to_pylist())):
            try:
                values.append(None if not cell or cell.lower() in NULL_WORDS else parse(cell))
            except (ValueError, KeyError, OverflowError) as error:
                rows = encoded.indices.fill_null(-1).to_numpy() == at
                self.refuse(name, rows, str(error) if isinstance(error, InvalidInput) else cause)
        return pa.array(values, kind).take(encoded.indices)

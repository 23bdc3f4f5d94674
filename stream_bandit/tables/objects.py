"""Formats that hold one object a record: JSON, JSON Lines and Avro containers."""

import io
import json
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import fastavro
import numpy as np
import pyarrow as pa

from stream_bandit import limits
from stream_bandit.errors import InvalidInput
from stream_bandit.tables.chunk import CHUNK_ROWS, Chunk, check_titles, plain_name
from stream_bandit.tables.text import in_mib, lines_of, open_text

_TWO_LINES = re.compile(r"\s*+\{[^\n]*\}[ \t]*+\n\s*+\S")  # A whole object on the first line, and more below it.


class Record(NamedTuple):
    unit: str
    number: int
    fields: dict[str, Any]


def read_avro(path: Path) -> Iterator[Record]:
    with pa.input_stream(path) as stream:
        try:
            for number, value in enumerate(fastavro.reader(io.BufferedReader(stream)), 1):
                yield _record("record", number, value)
        except (InvalidInput, MemoryError):
            raise
        except Exception as error:  # fastavro lets each codec's and decoder's own error through.
            raise InvalidInput(f"the Avro container is damaged or cut off ({error}).") from None


def read_json(path: Path, encoding: str) -> Iterator[Record]:
    """Yield the records of a list of objects, an object that holds only such a list, one object, or JSON Lines."""
    with open_text(path, encoding) as text:
        is_lines = _TWO_LINES.match(text.read(limits.MAX_LINE_CHARACTERS))
    with open_text(path, encoding) as text:
        if is_lines:
            for number, line in lines_of(text):
                yield _record("line", number, _parse(line.rstrip(), number))
            return
        whole = text.read(limits.MAX_JSON_CHARACTERS + 1)
    if len(whole) > limits.MAX_JSON_CHARACTERS or whole.count(",") > limits.MAX_JSON_VALUES:
        raise InvalidInput(
            f"a JSON document is limited to {in_mib(limits.MAX_JSON_CHARACTERS)} and {limits.MAX_JSON_VALUES:,} "
            "values. Save it as JSON Lines, with one record on each line."
        )
    document = _parse(whole, 1)
    if isinstance(document, dict) and len(document) == 1 and isinstance(inner := next(iter(document.values())), list):
        document = inner
    for number, value in enumerate(document if isinstance(document, list) else [document], 1):
        yield _record("record", number, value)


def _parse(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InvalidInput(f"line {line} is not JSON: {error.msg} at column {error.colno}.") from None
    except RecursionError:
        raise InvalidInput(f"the JSON that starts on line {first_line} is nested too deeply.") from None
    except ValueError:
        raise InvalidInput(
            f"the JSON that starts on line {first_line} has a number of more than the limit of "
            f"{sys.get_int_max_str_digits():,} digits."
        ) from None


def _record(unit: str, number: int, value: Any) -> Record:
    if not isinstance(value, dict):
        raise InvalidInput(f"{unit} {number} is not an object with named fields.")
    return Record(unit, number, value)


def cell_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value or None
    return json.dumps(value) if isinstance(value, bool | dict | list) else str(value)


def _column(values: list[Any]) -> pa.Array:
    """Return objects as maps of text, lists as lists of text, and anything else, mixed types too, as text."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {dict}:
        maps = [value and {key: cell_text(item) for key, item in value.items()} for value in values]
        return pa.array(maps, pa.map_(pa.string(), pa.string()))
    if kinds == {list}:
        return pa.array([value and list(map(cell_text, value)) for value in values], pa.list_(pa.string()))
    return pa.array(list(map(cell_text, values)), pa.string())


def chunks_of(records: Iterable[Record]) -> Iterator[Chunk]:
    """Turn records into columns, a bounded number at a time."""
    records = iter(records)
    while some := list(islice(records, CHUNK_ROWS // 4)):
        # Records may spell one name in several ways. The first spelling is the column's title.
        titles: dict[str, str] = {}
        first: dict[str, str] = {}
        for spelled in dict.fromkeys(tuple(record.fields) for record in some):
            check_titles(spelled)
            titles.update((title, first.setdefault(plain_name(title), title)) for title in spelled)
        check_titles(first)
        rows = [record.fields for record in some]
        if len(set(titles.values())) < len(titles):
            rows = [{titles[title]: value for title, value in row.items()} for row in rows]
        columns = {title: _column([row.get(title) for row in rows]) for title in dict.fromkeys(titles.values())}
        yield Chunk(pa.record_batch(columns), np.array([record.number for record in some]), some[0].unit)

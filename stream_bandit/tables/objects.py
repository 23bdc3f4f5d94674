"""Formats that hold one object a record: JSON, JSON Lines and Avro containers."""

import io
import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import fastavro
import numpy as np
import pyarrow as pa

from stream_bandit.errors import InvalidInput
from stream_bandit.tables.chunk import CHUNK_ROWS, Chunk, plain_name, refuse_repeats


class Record(NamedTuple):
    unit: str
    number: int
    fields: dict[str, Any]


def read_avro(path: Path) -> Iterator[Record]:
    with pa.input_stream(path) as stream:
        try:
            for number, value in enumerate(fastavro.reader(io.BufferedReader(stream)), 1):
                yield _record("record", number, value)
        except InvalidInput:
            raise
        except Exception as error:  # fastavro lets each codec's and decoder's own error through.
            raise InvalidInput(f"the Avro container is damaged or cut off ({error}).") from None


def read_json(path: Path) -> Iterator[Record]:
    """Yield the records of a list of objects, an object that holds only such a list, one object, or JSON Lines."""
    with io.TextIOWrapper(pa.input_stream(path), "utf-8-sig") as text:
        lines = ((number, line) for number, line in enumerate(text, 1) if line.strip())
        head = list(islice(lines, 2))
        if len(head) == 2 and head[0][1].rstrip().endswith("}") and head[0][1].lstrip().startswith("{"):
            for number, line in chain(head, lines):
                yield _record("line", number, _parse(line.rstrip(), number))
            return
    with io.TextIOWrapper(pa.input_stream(path), "utf-8-sig") as text:
        document = _parse(text.read(), 1)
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


def _record(unit: str, number: int, value: Any) -> Record:
    if not isinstance(value, dict):
        raise InvalidInput(f"{unit} {number} is not an object with named fields.")
    return Record(unit, number, value)


def _text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value or None
    return json.dumps(value) if isinstance(value, bool | dict | list) else str(value)


def _column(values: list[Any]) -> pa.Array:
    """Return objects as maps of text, lists as lists of text, and anything else, mixed types too, as text."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {dict}:
        maps = [value and {key: _text(item) for key, item in value.items()} for value in values]
        return pa.array(maps, pa.map_(pa.string(), pa.string()))
    if kinds == {list}:
        return pa.array([value and list(map(_text, value)) for value in values], pa.list_(pa.string()))
    return pa.array(list(map(_text, values)), pa.string())


def chunks_of(records: Iterable[Record]) -> Iterator[Chunk]:
    """Turn records into columns, a bounded number at a time."""
    records = iter(records)
    while some := list(islice(records, CHUNK_ROWS // 4)):
        # Records may spell one name in several ways. The first spelling is the column's title.
        titles: dict[str, str] = {}
        first: dict[str, str] = {}
        for spelled in dict.fromkeys(tuple(record.fields) for record in some):
            refuse_repeats(spelled)
            titles.update((title, first.setdefault(plain_name(title), title)) for title in spelled)
        rows = [record.fields for record in some]
        if len(set(titles.values())) < len(titles):
            rows = [{titles[title]: value for title, value in row.items()} for row in rows]
        columns = {title: _column([row.get(title) for row in rows]) for title in dict.fromkeys(titles.values())}
        yield Chunk(pa.record_batch(columns), np.array([record.number for record in some]), some[0].unit)

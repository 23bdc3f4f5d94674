"""Finds the schema that wrote a message, and reads what it wrote as our current record.

Fields are matched by name, as in Avro's schema resolution. Beyond it, the record's own name does not matter, a
null takes our default, an enum reads as a string, and times in finer units become milliseconds.
"""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import Any

import fastavro
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache, TTLCache

from stream_bandit.errors import InvalidInput
from stream_bandit.wire.avro import bodies, framing
from stream_bandit.wire.avro.registry import Registry
from stream_bandit.wire.avro.schemas import (
    PARSE_ERRORS,
    OwnSchema,
    Schema,
    own_kind_of,
    own_schema,
    plain_schema,
    released_schemas,
    types_within,
    without_null,
)

_MOST_SCHEMAS, _MOST_REFUSALS = 1_000, 10_000
_REFUSAL_S = 10  # A flood with one unknown id asks the registry once, and an id imported later is still found.
_TICKS_PER_MS = {"timestamp-micros": 1_000, "timestamp-nanos": 1_000_000}
_PROMOTIONS = {("int", "long"), ("int", "double"), ("long", "double"), ("float", "double")}


class WriterSchemas:
    """Finds the schema that wrote a message from its header, and caches a resolver for it."""

    def __init__(
        self,
        registry: Registry | None,
        subjects: Mapping[str, str],
        extra: Iterable[Schema],
        bare: Mapping[str, Schema],
    ) -> None:
        self._registry, self._subjects = registry, subjects
        schemas = (*extra, *released_schemas())
        self._by_header = {header: schema for schema in schemas for header in framing.single_object_headers(schema)}
        self._bare = {kind: Resolver(own_schema(kind), schema) for kind, schema in bare.items()}
        self._resolvers: LRUCache[tuple[str, bytes], Resolver] = LRUCache(_MOST_SCHEMAS)
        self._refusals: TTLCache[tuple[str, bytes], str] = TTLCache(_MOST_REFUSALS, _REFUSAL_S)

    def takes_bare(self, kind: str) -> bool:
        return kind in self._bare

    def find(self, kind: str, header: bytes) -> tuple["Resolver", int]:
        """Return the resolver for messages that start with these bytes, and where their body starts."""
        # A bare record can look like Confluent framing, but not like a fingerprint that we know.
        if kind in self._bare and header not in self._by_header:
            return self._bare[kind], 0
        if fault := framing.fault_of(header):
            raise InvalidInput(fault)
        key = kind, header
        if key not in self._resolvers:
            if refusal := self._refusals.get(key):
                raise InvalidInput(refusal)
            try:
                self._resolvers[key] = Resolver(own_schema(kind), self._schema(kind, header))
            except InvalidInput as error:
                self._refusals[key] = str(error)
                raise
        return self._resolvers[key], len(header)

    def _schema(self, kind: str, header: bytes) -> Schema:
        if header in self._by_header:
            return self._by_header[header]
        if header.startswith(framing.SINGLE_OBJECT):
            raise InvalidInput(f"no known schema has the fingerprint {header[2:].hex()}: add it to writer_schemas")
        if self._registry is None:
            raise InvalidInput("the message has Confluent framing, and no registry is set")
        schema_id = int.from_bytes(header[1:], signed=True)
        if schema_id <= 0:
            raise InvalidInput(f"{schema_id} is not a possible schema id")
        return self._registry.schema(schema_id, self._subjects[kind])


class Resolver:
    """Reads one writer schema's records as ours. Building it raises InvalidInput if none could be read."""

    def __init__(self, own: OwnSchema, writer: Schema) -> None:
        try:
            plain = plain_schema(writer)
        except PARSE_ERRORS as error:
            raise InvalidInput(f"the writer schema cannot be used: {error}") from None
        if (kind := own_kind_of(writer)) not in (None, own.kind):
            raise InvalidInput(f"the message is a record of kind {kind}, where {own.kind} is expected")
        readable = bodies.with_stand_ins(plain)
        theirs = {field["name"]: field["type"] for field in readable["fields"]}
        ours = {field["name"]: field["type"] for field in own.plain["fields"]}
        for name, field in own.fields.items():
            if name not in theirs and "default" not in field:
                raise InvalidInput(f"the writer schema has no {name} field")

        self._own, self._parsed = own, fastavro.parse_schema(plain)
        self._ticks = {f["name"]: ticks for f in writer["fields"] if (ticks := _ticks_per_ms(f["type"])) > 1}
        self._is_current = plain == own.plain and not self._ticks
        fits = all(_fits(theirs[name], ours[name]) for name in ours.keys() & theirs)
        self._in_bulk = fits and bodies.can_read(readable)
        # An earlier release's record is the start of ours, so it needs no conversion: the defaults are appended to it.
        is_start = plain["fields"] == own.plain["fields"][: len(theirs)] and not self._ticks
        self._converts = self._in_bulk and not is_start
        opaque = [f["name"] for f in plain["fields"] if f["name"] not in ours and "bytes" in types_within(f["type"])]
        if self._converts:
            self._bulk = bodies.BulkReader(readable, opaque)
        else:
            self._bulk = bodies.BulkReader(own.schema, unwritten=len(ours) - len(theirs) if is_start else 0)
        self._default_columns: dict[str, pa.Array] = {}
        self._defaults = {
            name: pa.scalar(field["default"], own.arrow.field(name).type)
            for name, field in own.fields.items()
            if "default" in field
        }

    def read(self, values: Sequence[bytes], skip: int) -> tuple[pa.RecordBatch, dict[int, str]]:
        """Return the records after `skip` bytes of header, and the cause for each position that gave none."""
        if self._in_bulk:
            records, causes = self._bulk.read(values, skip)
            return self._conform(self._drop_incomplete(records, causes)) if self._converts else records, causes
        rewritten, causes = [], {}
        for at, value in enumerate(values):
            try:
                rewritten.append(bodies.write_record(self._own, self._project(value[skip:])))
            except InvalidInput as error:
                causes[at] = str(error)
        return self._bulk.read(rewritten, 0)[0], causes

    def read_one(self, body: bytes) -> dict[str, Any]:
        if self._is_current:
            return dict(bodies.read_record(body, self._parsed))
        record = self._project(body)
        bodies.write_record(self._own, record)  # This is called only for its type checks.
        return {name: record.get(name, copy(field.get("default"))) for name, field in self._own.fields.items()}

    def _project(self, body: bytes) -> dict[str, Any]:
        record = bodies.read_record(body, self._parsed)
        known = {name: _tidied(record[name]) for name in self._own.fields if record.get(name) is not None}
        for name, ticks in self._ticks.items():
            if isinstance(known.get(name), int):
                known[name] //= ticks
        return known

    def _drop_incomplete(self, records: pa.RecordBatch, causes: dict[int, str]) -> pa.RecordBatch:
        for name in self._own.fields:
            if name not in self._defaults and (column := records.column(name)).null_count:
                positions = np.delete(np.arange(len(records) + len(causes)), list(causes))
                absent = column.is_null().to_numpy(zero_copy_only=False)
                causes.update(dict.fromkeys(positions[absent].tolist(), f"{name} is missing"))
                records = records.filter(~absent)
        return records

    def _conform(self, records: pa.RecordBatch) -> pa.RecordBatch:
        if not len(records):  # Arrow cannot repeat a list or a map no times.
            return pa.RecordBatch.from_pylist([], schema=self._own.arrow)
        written = dict(zip(records.schema.names, records.columns, strict=True))
        columns = []
        for field in self._own.arrow:
            column = written.get(field.name)
            if column is None:
                column = self._default_column(field.name, len(records))
            else:
                column = _converted(column, field.type, self._ticks.get(field.name, 1))
                if column.null_count and not field.nullable:
                    column = column.fill_null(self._defaults[field.name])
            columns.append(column if column.type == field.type else column.view(field.type))
        return pa.RecordBatch.from_arrays(columns, schema=self._own.arrow)

    def _default_column(self, name: str, rows: int) -> pa.Array:
        """The longest column so far is kept, since Arrow is slow to repeat a list or a map."""
        if len(self._default_columns.get(name, ())) < rows:
            self._default_columns[name] = pa.repeat(self._defaults[name], rows)
        return self._default_columns[name].slice(0, rows)


def _ticks_per_ms(node: Any) -> int:
    if isinstance(node, list):
        return max(map(_ticks_per_ms, node), default=1)
    return _TICKS_PER_MS.get(node.get("logicalType", ""), 1) if isinstance(node, dict) else 1


def _fits(theirs: Any, ours: Any) -> bool:
    """Return whether every value of the writer's type converts to ours. If not, each value is tried on its own."""
    match without_null(theirs), without_null(ours):
        case ({"items": their_inner}, {"items": our_inner}) | ({"values": their_inner}, {"values": our_inner}):
            return _fits(their_inner, our_inner)
        case {"symbols": their_symbols}, {"symbols": our_symbols}:
            return set(their_symbols) <= set(our_symbols)
        case {"type": "enum"}, "string":
            return True
        case str(their_name), str(our_name):
            return their_name == our_name or (their_name, our_name) in _PROMOTIONS
    return False


def _tidied(value: Any) -> Any:
    """Return a value without null entries, and with bytes read as text."""
    match value:
        case dict():
            return {key: _tidied(item) for key, item in value.items() if item is not None}
        case list():
            return [_tidied(item) for item in value if item is not None]
        case bytes():
            return value.decode(errors="surrogateescape")  # Writing it back then reports bad UTF-8.
    return value


def _converted(column: pa.Array, kind: pa.DataType, ticks: int = 1) -> pa.Array:
    """Return a column as the given type, without null entries in its lists and maps."""
    absent = column.is_null() if column.null_count else None
    if pa.types.is_timestamp(kind):
        milliseconds = column.fill_null(0).to_numpy().astype(np.int64) // ticks
        return pa.array(milliseconds, kind, mask=None if absent is None else absent.to_numpy(zero_copy_only=False))
    if not kind.num_fields:
        return column.cast(kind, safe=False)
    is_map = pa.types.is_map(kind)
    offsets, items = column.offsets.to_numpy(), column.items if is_map else column.values
    keys = column.keys if is_map else None
    if items.null_count:
        present = items.is_valid()
        offsets = np.append(0, np.cumsum(present.to_numpy(zero_copy_only=False)))[offsets].astype(np.int32)
        items, keys = items.filter(present), None if keys is None else pc.filter(keys, present)
    if is_map:
        return pa.MapArray.from_arrays(offsets, keys, _converted(items, kind.item_type), kind, mask=absent)
    return pa.ListArray.from_arrays(offsets, _converted(items, kind.value_type), kind, mask=absent)

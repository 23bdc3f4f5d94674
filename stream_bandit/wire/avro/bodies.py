"""Reads and writes Avro bodies: whole batches as Arrow columns with pyruhvro, and single dicts with fastavro."""

import json
from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import Any

import fastavro
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyruhvro
from fastavro.validation import validate

from stream_bandit.columns.kernel import Array
from stream_bandit.errors import InvalidInput
from stream_bandit.wire.avro.schemas import OwnSchema, types_within

CUT_OFF = "the Avro body is cut off, holds an impossible length, or was not written with the schema it names"
TRAILING_BYTES = "the Avro body is followed by trailing bytes"
NOT_UTF8 = "a string is not valid UTF-8"

# pyruhvro ignores whatever follows a record. So each body gets this marker after it, and the schema one more
# field that reads it: the marker comes back whole only if the record ended exactly where the message did.
_MARKER = b"\x00\x00\x02\x00\x02\x02\x00\x02"
_MARKER_FIELD = {"name": "stream_bandit_end", "type": "double"}
_MARKER_BITS = int.from_bytes(_MARKER, "little")
# The bytes 0 and 2 are valid as nearly any Avro value. A cut-off body thus tends to run on into the marker and
# this padding, and shows as one wrong marker where it would have failed the whole call.
_TAIL = _MARKER + bytes(56)
_LONGEST_FIXED = 64
_BINARY = pa.binary()
_NOTHING = pa.scalar(b"", _BINARY)


def with_stand_ins(node: Any) -> Any:
    """Return a plain type with bytes and fixed replaced by types that span the same bytes and that pyruhvro knows."""
    match node:
        case "bytes":
            return "string"
        case {"type": "fixed", "size": size} if size % 4 == 0 and size <= _LONGEST_FIXED:
            words = [{"name": f"w{at}", "type": "float"} for at in range(size // 4)]
            return {"type": "record", "name": node["name"], "fields": words}
        case list():
            return list(map(with_stand_ins, node))
        case {"fields": fields}:
            return {**node, "fields": [{**field, "type": with_stand_ins(field["type"])} for field in fields]}
        case {"items": inner} | {"values": inner}:
            return {**node, "items" if "items" in node else "values": with_stand_ins(inner)}
    return node


def can_read(plain: dict[str, Any]) -> bool:
    """Return whether pyruhvro can read this schema.

    It panics on bytes, fixed and empty records, and a union needs two branches or more, all different.
    """
    for node in types_within(plain):
        match node:
            case "bytes" | {"type": "fixed"} | {"fields": []} | [] | [_]:
                return False
            case list() if node.count("string") > 1:
                return False
    return True


def write_batch(records: pa.RecordBatch, schema_text: str, header: bytes) -> list[bytes]:
    if not len(records):
        return []
    [bodies] = pyruhvro.serialize_record_batch(records, schema_text, 1)
    messages: list[bytes] = pc.binary_join_element_wise(pa.scalar(header, _BINARY), bodies, _NOTHING).to_pylist()
    return messages


def _text_with(schema: dict[str, Any], fields: list[dict[str, Any]]) -> str:
    return json.dumps({**schema, "fields": fields})


class BulkReader:
    def __init__(self, schema: dict[str, Any], opaque: Sequence[str] = (), unwritten: int = 0) -> None:
        """The `opaque` fields are left out of the records, and their strings may hold any bytes.

        The bodies lack the schema's last `unwritten` fields, which take their defaults.
        """
        written = len(schema["fields"]) - unwritten
        defaults = BytesIO()
        fastavro.schemaless_writer(defaults, {**schema, "fields": schema["fields"][written:]}, {})
        self._tail = defaults.getvalue() + _TAIL
        self._opaque = list(opaque)
        self._schema = _text_with(schema, schema["fields"][:written])
        self._marked_schema = _text_with(schema, [*schema["fields"], _MARKER_FIELD])

    def read(self, values: Sequence[bytes], skip: int) -> tuple[pa.RecordBatch, dict[int, str]]:
        """Return the records after `skip` bytes of header, and the cause for each position that gave none."""
        bad: list[int] = []
        tail = self._tail
        parts = self._read_span([value[skip:] + tail for value in values], 0, bad)
        records = parts[0] if len(parts) == 1 else pa.concat_batches(parts or [self._decode([], self._marked_schema)])
        whole: Array = records.column(-1).to_numpy().view(np.uint64) == _MARKER_BITS
        if np.count_nonzero(whole) < len(whole):
            bad += np.delete(np.arange(len(values)), bad)[~whole].tolist()
            records = records.filter(whole)
        return records.remove_column(records.num_columns - 1), {at: self._diagnose(values[at][skip:]) for at in bad}

    def _decode(self, bodies: list[bytes], schema: str) -> pa.RecordBatch:
        records = pyruhvro.deserialize_array(bodies, schema)
        if self._opaque:
            records = records.drop_columns(self._opaque)
        records.validate(full=True)  # Nothing else checks UTF-8.
        return records

    def _read_span(self, bodies: list[bytes], first: int, bad: list[int]) -> list[pa.RecordBatch]:
        """Decode bodies, and add the bad ones to `bad`. One fails a whole call, so bisection finds it."""
        try:
            return [self._decode(bodies, self._marked_schema)]
        except ValueError:
            if len(bodies) == 1:
                bad.append(first)
                return []
        half = len(bodies) // 2
        return self._read_span(bodies[:half], first, bad) + self._read_span(bodies[half:], first + half, bad)

    def _diagnose(self, body: bytes) -> str:
        try:
            self._decode([body], self._schema)
        except pa.ArrowInvalid:
            return NOT_UTF8
        except ValueError:
            return CUT_OFF
        return TRAILING_BYTES


def read_record(body: bytes, parsed_schema: Any) -> Any:
    stream = BytesIO(body)
    try:
        record = fastavro.schemaless_reader(stream, parsed_schema)
    except UnicodeError:
        raise InvalidInput(NOT_UTF8) from None
    except (EOFError, ValueError, IndexError, OverflowError):
        raise InvalidInput(CUT_OFF) from None
    if stream.tell() < len(body):
        raise InvalidInput(TRAILING_BYTES)
    return record


def write_record(own: OwnSchema, record: Mapping[str, Any]) -> bytes:
    """Encode one body. A field that is absent or None takes its default. Errors never show a value."""
    if unknown := record.keys() - own.fields.keys():
        names = ", ".join(sorted(map(repr, unknown)))
        raise InvalidInput(f"{own.kind} records have no field {names} (the fields are {', '.join(own.fields)})")
    given = {name: value for name, value in record.items() if value is not None}
    if not validate(given, own.parsed, raise_errors=False):
        for name, field in own.fields.items():
            if name not in given and "default" not in field:
                raise InvalidInput(f"{name} is missing")
            if name in given and not validate(given[name], field["type"], raise_errors=False):
                raise InvalidInput(f"{name} cannot be read as {_describe(field['type'])}")
    stream = BytesIO()
    try:
        fastavro.schemaless_writer(stream, own.parsed, given)
    except UnicodeError:
        raise InvalidInput(NOT_UTF8) from None
    return stream.getvalue()


def _describe(node: Any) -> str:
    match node:
        case list():
            return " or ".join(map(_describe, node))
        case {"logicalType": "timestamp-millis"}:
            return "epoch milliseconds"
        case {"items": inner} | {"values": inner}:
            return f"{node['type']} of {_describe(inner)}"
        case {"symbols": symbols}:
            return f"one of {', '.join(symbols)}"
    return str(node)

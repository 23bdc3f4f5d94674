"""One record at a time, as a dict, through fastavro."""

from collections.abc import Mapping
from io import BytesIO
from typing import Any

import fastavro
from fastavro.validation import validate

from stream_bandit.errors import InvalidInput
from stream_bandit.wire.avro.bulk import CUT_OFF, NOT_UTF8, TRAILING_BYTES
from stream_bandit.wire.avro.schemas import OwnSchema


def read(body: bytes, parsed_schema: Any) -> Any:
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


def write(own: OwnSchema, record: Mapping[str, Any]) -> bytes:
    """A field that is absent or None takes its default. Errors name the field but never its value."""
    if unknown := record.keys() - own.fields.keys():
        names = ", ".join(sorted(map(repr, unknown)))
        raise InvalidInput(f"{own.kind} records have no field {names} (the fields are {', '.join(own.fields)})")
    given = {name: value for name, value in record.items() if value is not None}
    if not validate(given, own.parsed, raise_errors=False):
        for name, field in own.fields.items():
            if name not in given and "default" not in field:
                raise InvalidInput(f"{name} is missing")
            if name in given and not validate(given[name], field["type"], raise_errors=False):
                raise InvalidInput(f"{name} cannot be read as {describe(field['type'])}")
    stream = BytesIO()
    try:
        fastavro.schemaless_writer(stream, own.parsed, given)
    except UnicodeError:
        raise InvalidInput(NOT_UTF8) from None
    return stream.getvalue()


def describe(node: Any) -> str:
    match node:
        case list():
            return " or ".join(map(describe, node))
        case {"logicalType": "timestamp-millis"}:
            return "epoch milliseconds"
        case {"items": inner} | {"values": inner}:
            return f"{node['type']} of {describe(inner)}"
        case {"symbols": symbols}:
            return f"one of {', '.join(symbols)}"
    return str(node)

"""Writes messages as other people's programs would, with none of the product's code."""

import io
import json
from pathlib import Path

import fastavro
from fastavro.schema import fingerprint, to_parsing_canonical_form

SCHEMAS = Path(__file__).parents[2] / "schemas"
NOW = 1_751_328_000_000
MILLIS = {"type": "long", "logicalType": "timestamp-millis"}


def published(kind):
    return json.loads((SCHEMAS / f"{kind}.avsc").read_text())


def their_schema(**types):
    """A producer's own request schema: request_id and time, unless overridden, and the given fields."""
    types = {"request_id": "string", "time": MILLIS, **types}
    fields = [{"name": name, "type": kind} for name, kind in types.items()]
    return {"type": "record", "name": "AdCall", "namespace": "com.example", "fields": fields}


def bare(schema, record):
    body = io.BytesIO()
    fastavro.schemaless_writer(body, schema, record)
    return body.getvalue()


def header(schema):
    return b"\xc3\x01" + bytes.fromhex(fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO"))


def framed(schema, **record):
    return header(schema) + bare(schema, {"request_id": "r", "time": NOW, **record})


def saved(folder, schema):
    path = folder / f"{header(schema).hex()}.avsc"
    path.write_text(json.dumps(schema))
    return path

"""The header before each record's body, which says what schema wrote it."""

import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import avro.errors
import avro.schema
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from fastavro.schema import fingerprint, to_parsing_canonical_form

from stream_bandit.columns.kernel import Array

CONFLUENT = b"\x00"  # Then the registry's schema id: 4 bytes, big-endian.
SINGLE_OBJECT = b"\xc3\x01"  # Then the schema's CRC-64-AVRO fingerprint: 8 bytes, little-endian.
CONFLUENT_BYTES, SINGLE_OBJECT_BYTES = 5, 10


def confluent_header(schema_id: int) -> bytes:
    return CONFLUENT + schema_id.to_bytes(4)


def single_object_header(schema: dict[str, Any]) -> bytes:
    return SINGLE_OBJECT + bytes.fromhex(fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO"))


def single_object_headers(schema: dict[str, Any]) -> Iterator[bytes]:
    """Yield each header that producers give this schema."""
    yield single_object_header(schema)
    # Apache's Python library departs from the specification: it fingerprints a timestamp as {"type":"long"}.
    with warnings.catch_warnings(action="ignore"), suppress(avro.errors.AvroException):
        theirs = avro.schema.parse(json.dumps(schema)).canonical_form
        yield SINGLE_OBJECT + bytes.fromhex(fingerprint(theirs, "CRC-64-AVRO"))


def header_of(value: bytes) -> bytes:
    """Return as many leading bytes as a header would take. They may turn out not to be one."""
    return value[: CONFLUENT_BYTES if value[:1] == CONFLUENT else SINGLE_OBJECT_BYTES]


def rows_by_header(values: pa.BinaryArray) -> dict[bytes, Array]:
    """Return the rows, in order, that share each `header_of`. Nulls are left out."""
    rows = values.is_valid().to_numpy(zero_copy_only=False).nonzero()[0]
    short, long = (pc.binary_slice(values, 0, size) for size in (CONFLUENT_BYTES, SINGLE_OBJECT_BYTES))
    headers = pc.if_else(pc.starts_with(values, CONFLUENT), short, long).drop_null().dictionary_encode()
    numbers = headers.indices.to_numpy()
    groups = np.split(rows[numbers.argsort(kind="stable")], np.bincount(numbers).cumsum())
    return dict(zip(headers.dictionary.to_pylist(), groups, strict=False))


def fault_of(header: bytes) -> str | None:
    """Return why these leading bytes are no header, or None if they are one."""
    if header.startswith((CONFLUENT, SINGLE_OBJECT)):
        whole = len(header) == (CONFLUENT_BYTES if header[:1] == CONFLUENT else SINGLE_OBJECT_BYTES)
        return None if whole else "the message is too short to hold its header"
    if not header:
        return "the message is empty"
    if header.lstrip().startswith((b'{"', b"{ ", b"{\n", b"{\r", b"{}", b"[{")):
        return "the message is JSON, and this topic takes Avro"
    if header.startswith(b"Obj\x01"):
        return "the message is an Avro container file, not one framed record"
    return (
        f"the first byte is 0x{header[0]:02x}, which starts neither Confluent framing nor Avro single-object "
        "encoding (for records with no header, name their schema in bare_schemas)"
    )

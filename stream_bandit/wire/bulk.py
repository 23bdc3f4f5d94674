"""Whole batches of Avro bodies to and from Arrow columns, through pyruhvro, with its gaps closed."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyruhvro

from stream_bandit.columns.kernel import Array
from stream_bandit.wire.plain import types_within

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
_BINARY = pa.binary()
_NOTHING = pa.scalar(b"", _BINARY)


def can_read(plain: dict[str, Any]) -> bool:
    """pyruhvro panics on bytes, fixed and empty records, and does not take unions of one branch."""
    for node in types_within(plain):
        match node:
            case "bytes" | {"type": "fixed"} | {"fields": []} | [] | [_]:
                return False
    return True


def arrow_schema(schema: dict[str, Any]) -> pa.Schema:
    return pyruhvro.deserialize_array([], json.dumps(schema)).schema


def write(records: pa.RecordBatch, schema_text: str, header: bytes) -> list[bytes]:
    if not len(records):
        return []
    [bodies] = pyruhvro.serialize_record_batch(records, schema_text, 1)
    messages: list[bytes] = pc.binary_join_element_wise(pa.scalar(header, _BINARY), bodies, _NOTHING).to_pylist()
    return messages


class BulkReader:
    def __init__(self, schema: dict[str, Any]) -> None:
        self._schema = json.dumps(schema)
        self._marked_schema = json.dumps({**schema, "fields": [*schema["fields"], _MARKER_FIELD]})

    def read(self, values: Sequence[bytes], skip: int) -> tuple[pa.RecordBatch, dict[int, str]]:
        """The records after `skip` bytes of header, and the cause for each position that gave none."""
        bad: list[int] = []
        parts = self._read_span([value[skip:] + _TAIL for value in values], 0, bad)
        records = parts[0] if len(parts) == 1 else pa.concat_batches(parts or [self._decode([])])
        whole: Array = records.column(-1).to_numpy().view(np.uint64) == _MARKER_BITS
        if np.count_nonzero(whole) < len(whole):
            bad += np.delete(np.arange(len(values)), bad)[~whole].tolist()
            records = records.filter(whole)
        return records.remove_column(records.num_columns - 1), {at: self._diagnose(values[at][skip:]) for at in bad}

    def _decode(self, bodies: list[bytes]) -> pa.RecordBatch:
        records = pyruhvro.deserialize_array(bodies, self._marked_schema)
        records.validate(full=True)  # Nothing else checks UTF-8.
        return records

    def _read_span(self, bodies: list[bytes], first: int, bad: list[int]) -> list[pa.RecordBatch]:
        """One bad body fails a whole call, so split the span until that body stands alone."""
        try:
            return [self._decode(bodies)]
        except ValueError:
            if len(bodies) == 1:
                bad.append(first)
                return []
        half = len(bodies) // 2
        return self._read_span(bodies[:half], first, bad) + self._read_span(bodies[half:], first + half, bad)

    def _diagnose(self, body: bytes) -> str:
        try:
            pyruhvro.deserialize_array([body], self._schema).validate(full=True)
        except pa.ArrowInvalid:
            return NOT_UTF8
        except ValueError:
            return CUT_OFF
        return TRAILING_BYTES

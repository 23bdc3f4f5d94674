"""What every peer is told, and the Avro work that all but the bare loop share."""

import json
import sys
import time
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import fastavro
from fastavro.schema import fingerprint, to_parsing_canonical_form

_SCHEMAS = Path(__file__).parents[3] / "schemas"
_PARSED = {
    kind: fastavro.parse_schema(json.loads((_SCHEMAS / f"{kind}.avsc").read_text().replace("logicalType", "unit")))
    for kind in ("request", "decision", "click")
}  # Times stay integers, which spares the peers a conversion to datetime and back.
_HEADER = b"\xc3\x01" + bytes.fromhex(fingerprint(to_parsing_canonical_form(_PARSED["decision"]), "CRC-64-AVRO"))
_CONSTANT = {"reason": "policy", "policy": "peer", "model_version": 0, "epoch": 0}


def job():
    """peer, topics (by role), ads, and the consumer and producer properties."""
    return SimpleNamespace(**json.loads(sys.argv[1]))


def read(kind, value):
    return fastavro.schemaless_reader(BytesIO(value[len(_HEADER) :]), _PARSED[kind])


def decision(request, ad_id, propensity):
    request.update(_CONSTANT, ad_id=ad_id, propensity=propensity, request_offset=0, catalog_offset=0)
    request["decided_at"] = int(time.time() * 1000)
    stream = BytesIO()
    stream.write(_HEADER)
    fastavro.schemaless_writer(stream, _PARSED["decision"], request)
    return stream.getvalue()

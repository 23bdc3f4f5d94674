import io
import json

import fastavro
import pytest
from fastavro.schema import fingerprint, to_parsing_canonical_form

from stream_bandit import decode, resources

DECISION = {"request_id": "r", "time": 1, "ad_id": "a", "propensity": 0.5, "reason": "policy", "policy": "random"}
DECISION |= dict.fromkeys(("model_version", "decided_at", "epoch", "request_offset", "catalog_offset"), 1)


@pytest.mark.parametrize(
    ("kind", "record", "defaults"),
    [
        ("ad", {"ad_id": "a"}, {"placements": [], "targeting": {}, "ends_at": None, "bid_micros": None}),
        ("decision", DECISION, {"campaign_id": None, "bid_micros": None, "held_back": ""}),
    ],
)
def test_record_written_without_rule_fields_has_no_rules(kind, record, defaults):
    schema = json.loads((resources.directory("schemas") / "history" / f"{kind}.v1.avsc").read_text())
    body = io.BytesIO()
    fastavro.schemaless_writer(body, schema, record)
    header = b"\xc3\x01" + bytes.fromhex(fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO"))

    assert decode(kind, header + body.getvalue()).items() >= (record | defaults).items()

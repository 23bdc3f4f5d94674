import json

import avro.schema
import pytest
from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType

from stream_bandit.engine import Ad
from stream_bandit.wire import Codec, decode, encode, to_dicts
from tests.wire.producers import NOW, SCHEMAS, bare, header, published

CURRENT, EARLIER = sorted(SCHEMAS.glob("*.avsc")), sorted(SCHEMAS.glob("history/*.avsc"))
SAMPLE = {"request_id": "r1", "time": NOW, "context": {"geo": "de"}, "ad_id": "shoes", "targeting": {"geo": ["de"]}}
SAMPLE |= {"propensity": 0.5, "reason": "policy", "policy": "auto", "decided_at": NOW, "held_back": "3"}
SAMPLE |= {"model_version": 1, "epoch": 2, "request_offset": 3, "catalog_offset": 4, "campaign_id": "summer"}


@pytest.mark.parametrize("path", CURRENT, ids=lambda path: path.name)
def test_every_field_is_described_in_its_schema_and_in_the_manual(path):
    manual = (SCHEMAS.parent / "docs" / "records.md").read_text()
    for field in json.loads(path.read_text())["fields"]:
        assert field["doc"]
        assert f"`{field['name']}`" in manual


@pytest.mark.parametrize("path", sorted(SCHEMAS.rglob("*.avsc")), ids=lambda path: path.name)
def test_apache_avro_finds_every_version_readable_with_the_current_one(path):
    current = avro.schema.parse(json.dumps(published(path.name.split(".")[0])))

    result = ReaderWriterCompatibilityChecker().get_compatibility(current, avro.schema.parse(path.read_text()))

    assert result.compatibility == SchemaCompatibilityType.compatible, result.messages


@pytest.mark.parametrize("path", EARLIER, ids=lambda path: path.name)
def test_record_of_an_earlier_release_is_read_with_defaults_for_the_new_fields(path):
    kind, schema = path.name.split(".")[0], json.loads(path.read_text())
    given = {field["name"]: SAMPLE[field["name"]] for field in schema["fields"] if field["name"] in SAMPLE}
    value = header(schema) + bare(schema, given)

    expected = {field["name"]: field.get("default") for field in published(kind)["fields"]} | given
    assert decode(kind, value) == expected
    assert to_dicts(Codec().decode(kind, [value, encode(kind, given)]).records) == [expected] * 2


def test_damaged_record_of_an_earlier_release_is_not_completed_by_the_defaults():
    schema = json.loads((SCHEMAS / "history" / "request.v1.avsc").read_text())
    value = header(schema) + bare(schema, {"request_id": "r1", "time": NOW})

    decoded = Codec().decode("request", [value[:-1], value, value + b"\0", value + b"junk"])

    assert decoded.rows.tolist() == [1]
    assert [("cut off" in cause, "trailing" in cause) for _, cause in decoded.rejected] == [(1, 0), (0, 1), (0, 1)]


@pytest.mark.parametrize("path", EARLIER, ids=lambda path: path.name)
def test_new_fields_come_last_so_that_a_reader_of_bare_bodies_keeps_working(path):
    earlier = [(field["name"], field["type"]) for field in json.loads(path.read_text())["fields"]]

    current = [(field["name"], field["type"]) for field in published(path.name.split(".")[0])["fields"]]

    assert current[: len(earlier)] == earlier


def test_a_decision_repeats_every_field_of_a_request():
    assert all(field in published("decision")["fields"] for field in published("request")["fields"])


def test_the_ad_schema_has_the_fields_that_the_engine_takes():
    assert {field["name"] for field in published("ad")["fields"]} == set(Ad.model_fields)

import json

import avro.schema
import pytest
from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType

from stream_bandit.engine import Ad
from tests.wire.producers import SCHEMAS, published

CURRENT = sorted(SCHEMAS.glob("*.avsc"))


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


def test_a_decision_starts_with_the_fields_of_a_request():
    request = published("request")["fields"]

    assert published("decision")["fields"][: len(request)] == request


def test_the_ad_schema_has_the_fields_that_the_engine_takes():
    assert {field["name"] for field in published("ad")["fields"]} == set(Ad.model_fields)

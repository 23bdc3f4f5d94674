"""Confluent framing, and exchanges with confluent-kafka's serializers and Apache Avro's own library."""

import datetime
import io
import json

import avro.io
import avro.schema
import numpy as np
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from stream_bandit import InvalidInput, encode
from stream_bandit.settings import Settings
from stream_bandit.wire import Codec, RegistryUnavailable, decision_records, to_dicts
from tests.wire.producers import NOW, bare, published, their_schema
from tests.wire.registry_server import RegistryServer

MOMENT = datetime.datetime.fromtimestamp(NOW / 1000, datetime.UTC)
REQUEST = {"request_id": "r1", "time": NOW}


@pytest.fixture
def registry():
    with RegistryServer() as server:
        yield server


@pytest.fixture
def codec(registry):
    return Codec.from_settings(Settings(registry=registry.url))


@pytest.fixture
def message(registry):
    return registry.add("ads.requests-value", their_schema()) + bare(their_schema(), REQUEST)


def decisions_for(codec, values):
    decoded = codec.decode("request", values)
    answer = {field["name"]: field.get("default", 0) for field in published("decision")["fields"]}
    answer |= {"ad_id": "shoes", "propensity": np.full(len(values), 0.25), "reason": "policy", "policy": "random"}
    return codec.encode("decision", decision_records(decoded.records, **answer))


def test_confluents_serializers_write_our_requests_and_read_our_decisions(registry, codec):
    client = SchemaRegistryClient({"url": registry.url})
    old, new, ours = (
        AvroSerializer(client, json.dumps(schema))
        for schema in (their_schema(), their_schema(theirs="int", placement="string"), published("request"))
    )
    requests = SerializationContext("ads.requests", MessageField.VALUE)
    values = [
        old(REQUEST, requests),
        new({**REQUEST, "theirs": 1, "placement": "sidebar"}, requests),
        old(REQUEST, requests),
        ours({**REQUEST, "placement": "top"}, requests),
        encode("request", {**REQUEST, "placement": "single-object"}),
    ]

    decisions = decisions_for(codec, values)

    read = AvroDeserializer(SchemaRegistryClient({"url": registry.url}))
    answers = [read(value, SerializationContext("ads.decisions", MessageField.VALUE)) for value in decisions]
    assert [answer["placement"] for answer in answers] == ["default", "sidebar", "default", "top", "single-object"]
    assert {(answer["ad_id"], answer["propensity"], answer["time"]) for answer in answers} == {("shoes", 0.25, MOMENT)}
    assert "ads.decisions-value" in registry.subjects


def test_apache_avro_writes_our_requests_and_reads_our_decisions():
    request_schema, decision_schema = (avro.schema.parse(json.dumps(published(k))) for k in ("request", "decision"))
    request = {field["name"]: field.get("default") for field in published("request")["fields"]}
    request |= {"request_id": "r1", "time": MOMENT, "context": {"geo": "日本"}, "candidates": ["shoes"]}
    stream = io.BytesIO()
    avro.io.DatumWriter(request_schema).write(request, avro.io.BinaryEncoder(stream))

    [decision] = decisions_for(Codec(), [b"\xc3\x01" + request_schema.fingerprint() + stream.getvalue()])

    answer = avro.io.DatumReader(decision_schema).read(avro.io.BinaryDecoder(io.BytesIO(decision[10:])))
    assert answer == answer | request | {"ad_id": "shoes", "propensity": 0.25}


def test_a_schema_is_fetched_once_and_then_outlives_the_registry(registry, codec, message):
    codec.decode("request", [message] * 3)
    registry.failure = "hang up"

    assert len(codec.decode("request", [message]).rows) == 1
    assert registry.calls == [("GET", "schemas/ids/1")]


@pytest.mark.parametrize(
    "failure",
    [
        "hang up",
        (500, {"error_code": 50001, "message": "store"}),
        (429, {"error_code": 42901, "message": "slow down"}),
        (403, {"error_code": 40301, "message": "denied"}),
        (404, b"<html>a proxy's page</html>"),
        (200, b"<html>a login page</html>"),
        (200, {}),
    ],
    ids=str,
)
def test_a_failing_registry_rejects_nothing_and_the_batch_can_be_repeated(registry, codec, message, failure):
    registry.failure = failure
    with pytest.raises(RegistryUnavailable):
        codec.decode("request", [message])

    registry.failure = None
    assert codec.decode("request", [message]).rows.tolist() == [0]


def test_an_id_that_the_registry_does_not_have_is_rejected_and_not_asked_for_again_at_once(registry, codec, message):
    unknown = b"\0\0\0\0\x63" + message[5:]

    for _ in range(3):
        decoded = codec.decode("request", [unknown, message, unknown])

    assert decoded.rejected == [(index, "the registry has no schema with id 99") for index in (0, 2)]
    assert registry.calls.count(("GET", "schemas/ids/99")) == 1


def test_a_schema_that_is_not_avro_is_named(registry, codec):
    header = registry.add("ads.requests-value", {"type": "object"}, schemaType="JSON")

    assert codec.decode("request", [header + b"{}"]).rejected == [(0, "schema 1 is JSON, not Avro")]


def test_a_schema_may_refer_to_types_under_other_subjects(registry, codec):
    slot = {"type": "enum", "name": "com.example.Slot", "symbols": ["top", "side"]}
    page = {"type": "record", "name": "com.example.Page", "fields": [{"name": "main", "type": "Slot"}]}

    def references(*names):
        return [{"name": f"com.example.{name}", "subject": name, "version": 1} for name in names]

    registry.add("Slot", slot)
    registry.add("Page", page, references=references("Slot"))
    schema = their_schema(page=["null", "Page"], placement="Slot")
    header = registry.add("ads.requests-value", schema, references=references("Page", "Slot"))
    page_is_present_with_top_then_side = b"\x02\x00\x02"

    decoded = codec.decode("request", [header + bare(their_schema(), REQUEST) + page_is_present_with_top_then_side])

    assert [record["placement"] for record in to_dicts(decoded.records)] == ["side"]


@pytest.mark.parametrize("in_url", [False, True])
def test_credentials_are_sent_and_never_shown(registry, message, in_url):
    registry.user_info = "bandit:right-secret"

    def codec_with(user_info):
        if in_url:
            return Codec.from_settings(Settings(registry=registry.url.replace("//", f"//{user_info}@")))
        config = {"basic.auth.user.info": user_info, "timeout": 30}
        return Codec.from_settings(Settings(registry=registry.url, registry_config=config))

    assert len(codec_with("bandit:right-secret").decode("request", [message]).rows) == 1
    with pytest.raises(RegistryUnavailable, match=r"401.*credentials") as raised:
        codec_with("bandit:wrong-secret").decode("request", [message])
    assert "secret" not in str(raised.value)


def test_read_access_is_enough_once_our_schema_is_registered(registry, codec):
    header = registry.add("ads.decisions-value", published("decision"))
    registry.refuse_writes = 40301

    assert codec.prepare("decision") == header


def test_an_incompatible_subject_is_a_clear_error(registry, codec):
    registry.refuse_writes = 409

    with pytest.raises(InvalidInput, match=r"ads\.decisions-value.*incompatible"):
        codec.prepare("decision")


@pytest.mark.parametrize("config", [{"timeout": "soon"}, {"no.such.property": "1"}, {"ssl.ca.location": "absent.pem"}])
def test_a_wrong_registry_property_is_a_clear_error(registry, config):
    with pytest.raises(InvalidInput, match="registry_config"):
        Codec.from_settings(Settings(registry=registry.url, registry_config=config))

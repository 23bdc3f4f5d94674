"""Confluent framing, and exchanges with confluent-kafka's serializers and Apache Avro's own library."""

import datetime
import io
import json
import time
from email.utils import formatdate
from types import SimpleNamespace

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
from tests.simulated.process import Background
from tests.wire.producers import NOW, bare, published, their_schema
from tests.wire.registry_server import RegistryServer

MOMENT = datetime.datetime.fromtimestamp(NOW / 1000, datetime.UTC)
REQUEST = {"request_id": "r1", "time": NOW}


@pytest.fixture
def registry():
    with RegistryServer() as server:
        yield server


@pytest.fixture
def clock():
    return SimpleNamespace(ms=0)


@pytest.fixture
def codec(registry, clock):
    return Codec.from_settings(Settings(registry=registry.url), lambda: clock.ms)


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
def test_a_failing_registry_rejects_nothing_and_the_batch_can_be_repeated(registry, codec, message, failure, clock):
    registry.failure = failure
    with pytest.raises(RegistryUnavailable):
        codec.decode("request", [message])

    registry.failure = None
    clock.ms += 1000
    assert codec.decode("request", [message]).rows.tolist() == [0]


def test_an_id_that_the_registry_does_not_have_is_rejected_and_not_asked_for_again_at_once(registry, codec, message):
    unknown = b"\0\0\0\0\x63" + message[5:]

    for _ in range(3):
        decoded = codec.decode("request", [unknown, message, unknown])

    assert decoded.rejected == [(index, "the registry has no schema with id 99") for index in (0, 2)]
    assert registry.calls.count(("GET", "schemas/ids/99")) == 2  # with the subject, then without


def fails(codec, message, kind="request"):
    with pytest.raises(RegistryUnavailable) as raised:
        codec.decode(kind, [message])
    return str(raised.value)


def test_a_forbidden_id_is_rejected_and_its_batch_mates_are_read(registry, codec, message):
    codec.prepare("decision")
    secret = registry.add("payroll-value", their_schema(salary="int")) + b"anything"
    registry.forbidden_ids = {3}

    decoded = codec.decode("request", [secret, message])
    calls = len(registry.calls)
    codec.decode("request", [secret])

    assert decoded.rejected == [(0, "the registry forbids reading schema 3 (HTTP 403)")]
    assert decoded.rows.tolist() == [1]
    assert len(registry.calls) == calls


def test_credentials_that_stop_working_for_everything_reject_nothing(registry, codec, message, clock):
    codec.prepare("decision")
    registry.failure = 403, {"error_code": 40301, "message": "denied"}
    for clock.ms in range(0, 30_000, 5000):
        assert "credentials" in fails(codec, message)

    registry.failure = None
    clock.ms += 5000
    assert codec.decode("request", [message]).rows.tolist() == [0]


def test_retries_back_off_and_one_failing_id_does_not_hold_up_another(registry, codec, message, clock):
    registry.schemas.append({"schema": ""})
    for clock.ms in range(0, 60_000, 50):
        fails(codec, b"\0\0\0\0\2")

    assert len(registry.calls) == 16  # after 0.25, 0.5, 1, 2 and 4 s, then every 5 s
    assert codec.decode("request", [message]).rows.tolist() == [0]


@pytest.mark.parametrize("form", ["seconds", "date"])
def test_retry_after_holds_back_every_call(registry, codec, message, clock, form):
    registry.failure = 429, {"error_code": 42901, "message": "slow down"}
    registry.retry_after = "120" if form == "seconds" else formatdate(time.time() + 120, usegmt=True)
    assert "429" in fails(codec, message)
    registry.failure = None

    clock.ms = 60_000
    fails(codec, message)
    fails(codec, message, "click")
    assert len(registry.calls) == 1

    clock.ms = 121_000
    assert codec.decode("request", [message]).rows.tolist() == [0]


def test_a_worker_s_retries_run_off_its_own_thread(registry, message, clock):
    background = Background()
    codec = Codec.from_settings(Settings(registry=registry.url), lambda: clock.ms, background)
    registry.failure = "hang up"
    fails(codec, message)
    registry.failure = None

    for clock.ms in (1000, 60_000):
        fails(codec, message)
    assert (len(registry.calls), len(background.jobs)) == (1, 1)

    background.run()
    assert codec.decode("request", [message]).rows.tolist() == [0]


def test_an_id_and_its_references_are_found_in_the_context_of_the_topic_s_subject(registry, codec):
    def slots(*symbols):
        return {"type": "enum", "name": "com.example.Slot", "symbols": symbols}

    header = registry.add("Slot", slots("of_the_default_context"))
    registry.contexts = {
        (":.east:ads.requests-value", 1): {
            "schema": json.dumps(their_schema(placement="Slot")),
            "references": [{"name": "com.example.Slot", "subject": "Slot", "version": 1}],
        },
        (":.east:Slot", 2): {"schema": json.dumps(slots("top"))},
    }

    decoded = codec.decode("request", [header + bare(their_schema(), REQUEST) + b"\x00"])

    assert [record["placement"] for record in to_dicts(decoded.records)] == ["top"]


def test_a_subject_may_be_named_after_the_record(registry, codec):
    registry.filters_by_subject = True
    message = registry.add("com.example.PageView", their_schema()) + bare(their_schema(), REQUEST)

    assert codec.decode("request", [message]).rows.tolist() == [0]


def test_a_schema_whose_reference_is_gone_is_rejected(registry, codec):
    references = [{"name": "com.example.Slot", "subject": "gone", "version": 1}]
    header = registry.add("ads.requests-value", their_schema(placement="Slot"), references=references)

    assert codec.decode("request", [header]).rejected == [(0, "schema 1 refers to one that the registry lacks")]


def test_max_retries_reaches_the_client(registry):
    registry.failure = 503, {"error_code": 50301, "message": "starting"}
    config = {"max.retries": 2, "retries.wait.ms": 1}

    assert "503" in fails(Codec.from_settings(Settings(registry=registry.url, registry_config=config)), b"\0\0\0\0\1")
    assert len(registry.calls) == 3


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

import datetime
import uuid

import pytest

from stream_bandit import InvalidInput, encode
from stream_bandit.settings import Settings
from stream_bandit.wire import Codec, to_dicts
from tests.wire.producers import NOW, bare, framed, saved, their_schema


def codec_for(folder, *schemas):
    return Codec.from_settings(Settings(writer_schemas=[saved(folder, schema) for schema in schemas]))


def test_each_version_on_a_topic_is_read_with_the_schema_that_wrote_it(tmp_path):
    first, second = their_schema(), their_schema(theirs="int", placement="string")
    values = [
        framed(first, request_id="a"),
        framed(second, request_id="b", theirs=7, placement="sidebar"),
        framed(first, request_id="c"),
    ]

    decoded, requests = codec_for(tmp_path, first, second).requests(values, NOW)

    assert decoded.records["request_id"].to_pylist() == ["a", "b", "c"]
    assert decoded.records["placement"].to_pylist() == ["default", "sidebar", "default"]
    assert "theirs" not in decoded.records.schema.names
    assert len(requests) == 3


def map_of(values):
    return {"type": "map", "values": values}


def array_of(items):
    return {"type": "array", "items": items}


def timestamp(unit):
    return {"type": "long", "logicalType": f"timestamp-{unit}"}


ID = uuid.UUID(int=5)
# The field, the producer's type for it, what is written, and what we read.
CONVERSIONS = [
    ("time", "long", NOW, NOW),
    ("time", timestamp("micros"), NOW * 1000 + 999, NOW),
    ("time", timestamp("nanos"), NOW * 10**6, NOW),
    ("expires_at", ["null", timestamp("micros")], NOW * 1000, NOW),
    ("expires_at", ["null", timestamp("micros")], None, None),
    ("request_id", {"type": "string", "logicalType": "uuid"}, ID, str(ID)),
    ("request_id", {"type": "string", "avro.java.string": "String"}, "x", "x"),
    ("request_id", ["string", "null"], "x", "x"),
    ("request_id", "bytes", "é".encode(), "é"),
    ("placement", ["null", "string"], None, "default"),
    ("placement", {"type": "enum", "name": "Slot", "symbols": ["top", "side"]}, "side", "side"),
    ("user_id", "string", "u", "u"),
    ("user_id", ["null", "long", "string"], "u", "u"),
    ("user_id", "null", None, None),
    ("context", ["null", map_of("string")], None, {}),
    ("context", ["null", map_of(["null", "string"])], {"a": None, "b": "x"}, {"b": "x"}),
    ("numbers", map_of("int"), {"a": 3}, {"a": 3.0}),
    ("numbers", map_of("long"), {"a": 2**60}, {"a": 2.0**60}),
    ("numbers", map_of(["float", "null"]), {"a": 0.5, "b": None}, {"a": 0.5}),
    ("candidates", array_of("string"), [], []),
    ("candidates", ["null", array_of(["null", "string"])], ["a", None, "b"], ["a", "b"]),
    ("candidates", ["null", array_of("string")], None, None),
    ("exclude", ["null", array_of("string")], None, []),
]


# A union of string and bytes sends the whole schema down the record-by-record path.
@pytest.mark.parametrize(
    "extra", [{}, {"blob": "bytes"}, {"blob": ["string", "bytes"]}], ids=["in bulk", "with bytes", "one by one"]
)
@pytest.mark.parametrize(("name", "their_type", "written", "read"), CONVERSIONS)
def test_a_producers_type_converts_to_ours(tmp_path, extra, name, their_type, written, read):
    schema = their_schema(**{name: their_type}, **extra)
    codec, message = codec_for(tmp_path, schema), framed(schema, **{name: written}, blob=b"\xff")

    decoded, requests = codec.requests([message, message[:-1], message], NOW)

    assert [record[name] for record in to_dicts(decoded.records)] == [read, read]
    assert (decoded.rows.tolist(), len(requests)) == ([0, 2], 2)
    assert codec.decode_record("request", message) == to_dicts(decoded.records)[0]

    decoded, requests = codec.requests([message[:-1]], NOW)

    assert (len(decoded.rejected), len(requests)) == (1, 0)


@pytest.mark.parametrize(
    ("name", "their_type", "good", "bad", "cause"),
    [
        ("request_id", ["null", "string"], "r", None, "request_id is missing"),
        ("time", ["null", "long"], NOW, None, "time is missing"),
        ("user_id", ["long", "string"], "u", 5, "user_id cannot be read"),
        ("context", map_of(["long", "string"]), {"a": "b"}, {"a": 5}, "context cannot be read"),
        ("request_id", "bytes", b"r", b"\xff", "UTF-8"),
    ],
)
def test_a_value_that_does_not_convert_rejects_only_its_own_message(tmp_path, name, their_type, good, bad, cause):
    schema = their_schema(**{name: their_type})
    values = [framed(schema, **{name: value}) for value in (good, good, bad, good)]
    values[0] += b"\0"

    decoded = codec_for(tmp_path, schema).decode("request", values)

    assert decoded.rows.tolist() == [1, 3]
    assert decoded.rejected[1][0] == 2
    assert cause in decoded.rejected[1][1]


def test_a_schema_without_a_required_field_names_it(tmp_path):
    schema = {**their_schema(), "fields": [{"name": "request_id", "type": "string"}]}

    [(_, cause)] = codec_for(tmp_path, schema).decode("request", [framed(schema)]).rejected

    assert cause == "the writer schema has no time field"


def test_a_topic_of_bare_records_is_read_with_the_named_schema_and_still_takes_ours(tmp_path):
    schema = {**their_schema(), "fields": [{"name": "count", "type": "int"}, *their_schema()["fields"]]}
    codec = Codec.from_settings(Settings(bare_schemas={"clicks": saved(tmp_path, schema)}))
    # A count of 0 makes the first byte the one that starts Confluent framing.
    values = [bare(schema, {"count": count, "request_id": f"r{count}", "time": NOW}) for count in (0, 1, 0)]
    values[2:2] = [codec.encode_record("click", {"request_id": "ours", "time": NOW}), b"\x02"]

    decoded, _ = codec.events("click", values, NOW)

    assert decoded.records["request_id"].to_pylist() == ["r0", "r1", "ours", "r0"]
    assert [index for index, _ in decoded.rejected] == [3]
    assert len(codec.decode("request", values[:2]).rejected) == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not a usable Avro schema"),
        ("7", "not a usable Avro schema"),
        ('"string"', "not a record"),
        ('{"type": "record", "name": "A", "fields": [{"name": "a", "type": "strng"}]}', "strng"),
        ('{"type": "record", "name": "A", "fields": [{"name": "a", "type": ["null", "A"]}]}', "recursive"),
        ('{"type":"record","name":"A","fields":[{"name":"a","type":{"type":"array","items":"null"}}]}', "empty items"),
    ],
)
def test_an_unusable_schema_file_is_refused_at_the_start(tmp_path, text, cause):
    (path := tmp_path / "theirs.avsc").write_text(text)

    with pytest.raises(InvalidInput, match=rf"theirs\.avsc.*{cause}"):
        Codec(writer_schemas=[path])


def test_a_missing_schema_file_is_named(tmp_path):
    with pytest.raises(InvalidInput, match=r"gone\.avsc: No such file"):
        Codec(writer_schemas=[tmp_path / "gone.avsc"])


def test_a_time_may_be_given_as_a_datetime():
    moment = datetime.datetime.fromtimestamp(NOW / 1000, datetime.UTC)

    assert encode("click", {"request_id": "r", "time": moment}) == encode("click", {"request_id": "r", "time": NOW})

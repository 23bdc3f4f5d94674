"""The batch codec against fastavro, on generated records, damage and schemas."""

import io
import json
import random

import fastavro
import pytest
from fastavro.utils import generate_many
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stream_bandit import decode, encode
from stream_bandit.wire import Codec, to_dicts
from tests.wire.producers import NOW, SCHEMAS, bare, header, published, saved, their_schema

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
KINDS = sorted(path.stem for path in SCHEMAS.glob("*.avsc"))
CODEC = Codec()
TEXT = st.text(st.characters(codec="utf-8"), max_size=70)
PRIMITIVES = {
    "null": st.none(),
    "boolean": st.booleans(),
    "int": st.integers(-(2**31), 2**31 - 1),
    "long": st.integers(-(2**63), 2**63 - 1),
    "double": st.floats(allow_nan=False),
    "string": TEXT,
}


def values_of(node):
    match node:
        case str():
            return PRIMITIVES[node]
        case list():
            return st.one_of(*map(values_of, node))
        case {"fields": fields}:
            return st.fixed_dictionaries({field["name"]: values_of(field["type"]) for field in fields})
        case {"items": items}:
            return st.lists(values_of(items), max_size=3)
        case {"values": values}:
            return st.dictionaries(TEXT, values_of(values), max_size=3)
        case {"symbols": symbols}:
            return st.sampled_from(symbols)
    return values_of(node["type"])


def with_raw_times(schema):
    return fastavro.parse_schema(json.loads(json.dumps(schema).replace("logicalType", "unit")))


@pytest.mark.parametrize("kind", KINDS)
@settings(seeded, max_examples=25)
@given(data=st.data())
def test_records_are_read_and_written_exactly_as_fastavro_does(kind, data):
    schema = published(kind)
    records = data.draw(st.lists(values_of(schema), max_size=4))
    messages = [header(schema) + bare(schema, record) for record in records]

    decoded = CODEC.decode(kind, messages)

    assert to_dicts(decoded.records) == records
    assert CODEC.encode(kind, decoded.records) == messages
    assert CODEC.encode(kind, decoded.records[1:]) == messages[1:]
    assert [encode(kind, record) for record in records] == messages
    assert [decode(kind, message) for message in messages] == records


def damaged(body, rng):
    at, noise = rng.randrange(len(body)), rng.randbytes(rng.randint(1, 4))
    return rng.choice(
        [body, body[:at], body + noise, body[:at] + noise + body[at:], body[:at] + noise[:1] + body[at + 1 :]]
    )


def fastavro_reading(schema, body):
    stream = io.BytesIO(body)
    try:
        record = fastavro.schemaless_reader(stream, schema)
    except (EOFError, ValueError, IndexError):
        return None
    return None if stream.read() else record


@pytest.mark.parametrize("seed", range(4))
def test_of_damaged_messages_only_what_fastavro_reads_is_kept_and_every_valid_one_is(seed):
    rng, schema = random.Random(seed), with_raw_times(published("request"))
    request = {"request_id": "é-1", "time": NOW, "user_id": "u", "context": {"a": "b"}, "candidates": ["x", "y"]}
    bodies = [damaged(bare(schema, request), rng) for _ in range(1000)]
    prefix = header(published("request"))

    decoded = CODEC.decode("request", [prefix + body for body in bodies])

    kept = dict(zip(decoded.rows.tolist(), to_dicts(decoded.records), strict=True))
    assert sorted([*kept, *dict(decoded.rejected)]) == list(range(len(bodies)))
    assert 200 < len(kept) < 600
    for row, body in enumerate(bodies):
        expected = fastavro_reading(schema, body)
        # fastavro also lets a few invalid forms through, such as a negative union index. It never writes them.
        if row in kept or (expected and bare(schema, expected) == body):
            assert kept.get(row) == expected


def random_type(rng, depth, in_union=False):
    name = f"T{rng.getrandbits(40)}"
    shape = rng.choice(["leaf"] * 3 + ["array", "map", "record"] * (depth > 0) + ["union"] * 2 * (not in_union))
    if shape == "union":
        branches = [random_type(rng, depth - 1, in_union=True) for _ in range(rng.randint(1, 3))] + ["null"]
        by_kind = {kind if isinstance(kind, str) else kind.get("name", kind["type"]): kind for kind in branches}
        return rng.sample(list(by_kind.values()), rng.randint(1, len(by_kind)))
    if shape == "record":
        fields = [{"name": f"f{at}", "type": random_type(rng, depth - 1)} for at in range(rng.randint(1, 2))]
        return {"type": "record", "name": name, "fields": fields}
    if shape != "leaf":
        return {"type": shape, "items" if shape == "array" else "values": random_type(rng, depth - 1)}
    rare = ["bytes", {"type": "fixed", "name": name, "size": rng.choice([3, 4, 16])}]
    common = ["boolean", "int", "long", "float", "double", "string", {"type": "enum", "name": name, "symbols": ["A"]}]
    return rng.choice(rare if rng.random() < 0.25 else common)


@pytest.mark.parametrize("seed", range(3))
def test_a_producers_own_fields_are_skipped_whatever_their_types(tmp_path, seed):
    rng = random.Random(seed)
    random.seed(seed)  # generate_many draws from the global generator
    for _ in range(40):
        schema = their_schema(time="long", placement="string", one=random_type(rng, 3), two=random_type(rng, 1))
        rng.shuffle(schema["fields"])
        records = list(generate_many(schema, 3))
        messages = [header(schema) + bare(schema, record) for record in records]

        decoded = Codec(writer_schemas=[saved(tmp_path, schema)]).decode("request", [messages[0][:-1], *messages])

        assert decoded.rows.tolist() == [1, 2, 3], schema
        for ours, theirs in zip(to_dicts(decoded.records), records, strict=True):
            assert all(ours[name] == theirs[name] for name in ("request_id", "time", "placement")), schema

import pytest

from stream_bandit import InvalidInput, decode, encode, limits
from stream_bandit.columns.hashing import keys_of
from stream_bandit.wire import Codec
from tests.wire.producers import NOW, bare, framed, header, published, their_schema

REQUEST = published("request")
GOOD = framed(REQUEST, request_id="good", context={"geo": "de"})
HUGE = b"\xfe\xff\xff\xff\xff\xff\xff\xff\x7f"  # 2**62 - 1, as Avro writes a length


def many(count):
    return [str(number) for number in range(count)]


UNREADABLE = {
    "empty": (b"", "empty"),
    "three bytes": (b"\x00\x00\x01", "too short"),
    "wrong first byte": (b"\x07" + GOOD[1:], "first byte is 0x07"),
    "cut off": (GOOD[:-7], "cut off"),
    "header alone": (GOOD[:10], "cut off"),
    "trailing bytes": (GOOD + b"x", "trailing bytes"),
    "trailing zeros": (GOOD + bytes(100), "trailing bytes"),
    "two records": (GOOD + GOOD[10:], "trailing bytes"),
    "JSON": (b'{"request_id": "r", "time": 1}', "JSON"),
    "container file": (b"Obj\x01\x04\x16avro.schema", "container file"),
    "bare record": (bare(REQUEST, {"request_id": "r1", "time": NOW}), "bare_schemas"),
    "absurd string": (header(REQUEST) + HUGE + b"abc", "impossible length"),
    "absurd map": (GOOD.replace(b"\x02\x06geo", HUGE + b"\x06geo"), "impossible length"),
    "bad UTF-8": (GOOD.replace(b"good", b"go\xff\xfe"), "UTF-8"),
    "bad UTF-8 in a map": (GOOD.replace(b"geo", b"g\xc3("), "UTF-8"),
    "unknown fingerprint": (framed(their_schema()), "writer_schemas"),
    "Confluent framing": (b"\x00\x00\x00\x00\x01" + GOOD[10:], "no registry"),
    "a click": (framed(published("click")), "kind click"),
    "too large": (framed(REQUEST, placement="x" * limits.MAX_MESSAGE_BYTES), "larger than"),
}
INVALID = {
    "seconds": ({"time": NOW // 1000}, "not seconds"),
    "negative time": ({"time": -(2**63)}, "before 1973"),
    "microseconds": ({"time": NOW * 1000}, "future"),
    "expiry in seconds": ({"expires_at": NOW // 1000}, "expires_at"),
    "NaN": ({"numbers": {"age": float("nan")}}, "NaN"),
    "infinity": ({"numbers": {"age": float("inf")}}, "infinity"),
    "empty id": ({"request_id": ""}, "empty"),
    "blank id": ({"request_id": " \t"}, "empty"),
    "tags": ({"tags": {"a": many(limits.MAX_TAG_VALUES), "b": ["x"]}}, "tags has more"),
    "long id": ({"request_id": "é" * (limits.MAX_ID_BYTES // 2 + 1)}, "longer than"),
    "context": ({"context": dict.fromkeys(many(limits.MAX_FEATURES + 1), "x")}, "context has more"),
    "numbers": ({"numbers": dict.fromkeys(many(limits.MAX_FEATURES + 1), 1.0)}, "numbers has more"),
    "candidates": ({"candidates": many(limits.MAX_CANDIDATES + 1)}, "candidates has more"),
    "exclude": ({"exclude": many(limits.MAX_CANDIDATES + 1)}, "exclude has more"),
}
BAD = UNREADABLE | {name: (framed(REQUEST, **fields), cause) for name, (fields, cause) in INVALID.items()}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_message_is_rejected_with_its_cause_and_its_batch_mates_are_kept(name):
    message, cause = BAD[name]

    decoded, requests = Codec().requests([GOOD, message, framed(REQUEST, request_id="last")], NOW)

    assert decoded.rows.tolist() == [0, 2]
    assert decoded.records["request_id"].to_pylist() == ["good", "last"]
    assert requests.key.tolist() == keys_of(["good", "last"]).tolist()
    [(index, given)] = decoded.rejected
    assert index == 1
    assert cause in given


def test_every_bad_message_in_one_batch_keeps_its_own_cause():
    values = [value for message, _ in BAD.values() for value in (message, GOOD, None)]

    decoded, requests = Codec().requests(values, NOW)

    assert decoded.rows.tolist() == list(range(1, len(values), 3))
    assert len(requests) == len(BAD)
    assert [index for index, _ in decoded.rejected] == list(range(0, len(values), 3))
    for (_, given), (_, cause) in zip(decoded.rejected, BAD.values(), strict=True):
        assert cause in given


@pytest.mark.parametrize("name", BAD)
def test_a_batch_of_nothing_but_bad_messages_gives_no_requests(name):
    decoded, requests = Codec().requests([BAD[name][0]] * 2, NOW)

    assert (len(requests), len(decoded.records), len(decoded.rejected)) == (0, 0, 2)


@pytest.mark.parametrize("name", UNREADABLE)
def test_decoding_one_bad_message_raises_its_cause(name):
    message, cause = UNREADABLE[name]

    with pytest.raises(InvalidInput, match=cause):
        decode("request", message)


def test_tombstones_are_neither_kept_nor_rejected():
    click = encode("click", {"request_id": "r", "time": NOW})

    decoded, clicks = Codec().events("click", [click, None, click, None], NOW)

    assert (decoded.rows.tolist(), decoded.rejected, len(clicks)) == ([0, 2], [], 2)


def test_a_request_at_every_limit_is_accepted():
    message = framed(
        REQUEST,
        request_id="x" * limits.MAX_ID_BYTES,
        time=NOW + 86_400_000,
        context=dict.fromkeys(many(limits.MAX_FEATURES), "x"),
        numbers=dict.fromkeys(many(limits.MAX_FEATURES), 1e308),
        tags={"segment": many(limits.MAX_TAG_VALUES)},
        candidates=many(limits.MAX_CANDIDATES),
        exclude=many(limits.MAX_CANDIDATES),
        expires_at=2**63 - 1,
    )

    decoded, requests = Codec().requests([message], NOW)

    assert (decoded.rejected, len(requests)) == ([], 1)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"time": None}, "time is missing"),
        ({"time": "noon"}, "time cannot be read as epoch milliseconds"),
        ({"time": 2**70}, "time cannot be read"),
        ({"user_id": 31337}, "user_id cannot be read as null or string"),
        ({"exclude": "shoes"}, "exclude cannot be read as array of string"),
        ({"context": {"age": 31337}}, "context cannot be read as map of string"),
        ({"placment": "top"}, "no field 'placment'"),
        ({"placement": "\ud800"}, "UTF-8"),
    ],
)
def test_encoding_a_wrong_record_names_the_field_and_not_its_value(fields, cause):
    with pytest.raises(InvalidInput, match=cause) as raised:
        encode("request", {"request_id": "r", "time": NOW, **fields})

    assert "31337" not in str(raised.value)


def test_an_unknown_kind_lists_the_known_ones():
    with pytest.raises(InvalidInput, match="request, decision, click"):
        encode("requests", {})

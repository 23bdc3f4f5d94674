from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest

from stream_bandit import Engine, InvalidInput
from tests.engine.helpers import NOON, books, engine_with

PLAIN = {
    "request_id": ["1", "2"],
    "time": [NOON, NOON],
    "placement": ["default", "default"],
    "context": {"geo": ["de", "de"]},
    "numbers": {"age": [30.0, 30.0]},
    "candidates": [["A", "B"], ["A", "B"]],
    "exclude": [["B"], ["B"]],
}
SAME = {
    "request_id": [
        ("1", "2"),
        [1, 2],
        range(1, 3),
        np.array([1, 2]),
        np.array(["1", "2"]),
        np.array(["1", "2"], object),
        np.array(["1", "2"], np.dtypes.StringDType()),
        np.array(["1", "x", "2"])[::2],
        pa.array(["x", "1", "2"])[1:],
        pa.array(["1", "2"], pa.large_string()),
        pa.array(["1", "2"]).dictionary_encode(),
        pa.chunked_array([["1"], ["2"]]),
    ],
    "time": [
        NOON,
        NOON + 0.5,
        np.int64(NOON),
        np.full(2, NOON, np.uint64),
        np.datetime64(NOON, "ms"),
        np.full(2, NOON * 1_000_000, "datetime64[ns]"),
        datetime.fromtimestamp(NOON / 1000, UTC),
        pa.array([NOON, NOON], pa.timestamp("ms", "Asia/Tokyo")),
        pa.scalar(NOON),
    ],
    "placement": [None, "default", [None, "default"], np.str_("default"), pa.scalar("default")],
    "context": [
        {"geo": "de"},
        {"geo": "de", "absent": None},
        {"geo": np.array(["de", "de"])},
        [{"geo": "de"}, {"geo": "de"}],
        pa.array([{"x": "y"}, {"geo": "de"}, {"geo": "de"}], pa.map_(pa.string(), pa.string()))[1:],
    ],
    "numbers": [{"age": 30}, {"age": np.full(2, 30, np.float32)}, [{"age": 30}, {"age": 30.0}]],
    "candidates": [
        ["A", "B"],
        {"A", "B"},
        np.array(["A", "B"]),
        np.array([["A", "B"], ["B", "A"]]),
        pa.array([["C"], ["A", "B"], ["A", "B", "A"]])[1:],
        pa.array([["A", "B"]] * 2, pa.large_list(pa.large_string())),
        pa.chunked_array([[["A", "B"]], [["A", "B"]]]),
    ],
    "exclude": [[{"B"}, ("B",)], [["B"], np.array(["B"])], "B", ["B"], pa.array(["B"]), [["B", "unknown"], ["B", "B"]]],
}


def state_after(**changes):
    engine = engine_with("ABC", "con-cname")
    engine.decide(**{**PLAIN, **changes})
    return engine.snapshot()


@pytest.mark.parametrize(("name", "value"), [(name, value) for name, forms in SAME.items() for value in forms])
def test_every_form_of_a_column_means_the_same(name, value):
    assert state_after(**{name: value}) == state_after()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"request_id": ["1", ""]}, "Row 1: request_id is empty"),
        ({"request_id": ["1", None]}, "Row 1: request_id is empty"),
        ({"request_id": ["1", "é" * 129]}, "Row 1: request_id is longer than 256 bytes"),
        ({"request_id": ["1", "\ud800"]}, "request_id cannot be read"),
        ({"request_id": [b"1", b"\xff"]}, "request_id cannot be read"),
        ({"request_id": np.array([["1"], ["2"]])}, "request_id cannot be read"),
        ({"time": [NOON]}, "time has 1 values for 2"),
        ({"time": None}, "time is missing"),
        ({"time": [NOON, float("nan")]}, "time is missing"),
        ({"time": float("inf")}, "time cannot be read"),
        ({"time": 10**30}, "time cannot be read"),
        ({"time": [NOON, NOON * 1_000_000]}, "Row 1: time is not in epoch milliseconds"),
        ({"time": -(2**63)}, "Row 0: time is not in epoch milliseconds"),
        ({"time": "noon"}, "time cannot be read"),
        ({"context": {"geo": ["de"]}}, r"context\['geo'\] has 1 values for 2"),
        ({"context": {"geo": {"a": "b"}}}, "context.* cannot be read"),
        ({"context": "de"}, "context cannot be read"),
        ({"context": {f"f{number}": "x" for number in range(65)}}, "context has more than 64"),
        ({"numbers": {"age": [1.0, -float("inf")]}}, "Row 1: numbers holds NaN or infinity"),
        ({"numbers": [{"age": float("inf")}, {}]}, "Row 0: numbers holds NaN or infinity"),
        ({"numbers": {"age": "old"}}, "numbers.* cannot be read"),
        ({"candidates": [["A"]]}, "candidates has 1 values for 2"),
        ({"candidates": [["A"], "AB"]}, "candidates"),
        ({"candidates": [None, ["A"] * 10_001]}, "Row 1: candidates has more than 10000"),
    ],
)
def test_a_bad_request_names_its_cause_and_changes_nothing(arguments, cause):
    engine = engine_with("ABC")
    before = engine.snapshot()

    with pytest.raises(InvalidInput, match=cause):
        engine.decide(**{**PLAIN, **arguments})

    assert engine.snapshot() == before


def test_one_bad_click_refuses_its_whole_call():
    engine = engine_with("A")
    engine.decide("r1", NOON)

    with pytest.raises(InvalidInput, match="Row 1"):
        engine.observe_clicks(["r1", ""], NOON)

    assert books(engine) == {"A": (1, 0)}


@pytest.mark.parametrize("ad", [{}, {"ad_id": " "}, {"ad_id": "x" * 257}, {"ad_id": "B", "actve": False}, "B"])
def test_one_bad_ad_refuses_all(ad):
    engine = Engine()

    with pytest.raises(InvalidInput, match="Ad 1"):
        engine.upsert_ads([{"ad_id": "A"}, ad])

    assert engine.arms() == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"policy": "tompson"}, "Unknown policy.*thompson"),
        ({"policy": "ucb1:width=2"}, "width: unknown name"),
        ({"policy": "fixed"}, "ad"),
        ({"window_s": 0}, "window_s"),
        ({"window_s": float("nan")}, "window_s"),
        ({"floor": 1.5}, "floor"),
        ({"seed": -1}, "seed"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    with pytest.raises(InvalidInput, match=cause):
        Engine(**options)


def test_empty_batches_change_nothing():
    engine = engine_with("A")

    out = engine.decide([], [], context={"geo": []}, candidates=[])
    engine.observe_clicks([], NOON)

    assert len(out) == 0
    assert books(engine) == {"A": (0, 0)}


def test_ids_are_compared_exactly():
    names = ["a", "A", "a ", "é", "e\u0301", "広告", "'; DROP TABLE ads; --"]
    engine = engine_with(names)

    out = engine.decide(names, NOON, candidates=[[name] for name in names])

    assert list(out.ad_id) == names


def test_numpy_text_too_long_for_one_arrow_chunk_is_read_whole():
    engine = engine_with("A")
    request_ids = np.char.add("r" * 240, np.arange(70_000).astype(str))

    engine.decide(request_ids, NOON)
    engine.observe_clicks(request_ids[-1:], NOON)

    assert books(engine) == {"A": (70_000, 1)}


@pytest.mark.parametrize("time", [np.datetime64("2025-07-01T12:00"), np.array(["2025-07-01T12"], "M8[h]")])
def test_numpy_times_may_have_any_unit(time):
    engine = engine_with("A")
    engine.decide(["r"], time)

    engine.observe_clicks("r", [NOON + 60_000])
    engine.observe_clicks("r", [NOON + 60_001])

    assert (engine.totals()["clicks"], engine.totals()["late_clicks"]) == (1, 1)


def test_numpy_integers_name_the_same_ads_everywhere():
    engine = engine_with(np.arange(4))

    engine.remove_ads(0)
    out = engine.decide(np.arange(20), NOON, candidates=pa.array([0, 1, 2]), exclude=np.array([2]))

    assert set(out.ad_id) == {"1"}


@pytest.mark.parametrize("ids", [["é", "漢字", "x" * 200], ["a\0b", "a", "b"], ["\0"]])
def test_an_id_is_the_same_in_a_list_and_in_an_arrow_array(ids):
    engine = engine_with("A")
    engine.decide(ids, NOON)

    engine.observe_clicks(pa.array(ids), NOON + 1)

    assert books(engine) == {"A": (len(ids), len(ids))}

"""Frames, and the odd types in them, give the same result as plain lists."""

from datetime import UTC, datetime
from io import StringIO
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from stream_bandit import Engine, InvalidInput
from tests.engine.helpers import NOON, books, counted, engine_with

FRAMES = pytest.mark.parametrize("frame_of", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
COLUMNS = {
    "id": [12345678901, 12345678902, 12345678903],
    "at": [datetime.fromtimestamp(NOON / 1000, UTC)] * 3,
    "user": [7, None, 8],
    "place": ["top", None, "foot"],
    "geo": ["de", None, "fr"],
    "site": [12345678901, 5, None],
    "age": [30.5, None, 18],
    "topic": [["golf", "cars"], None, []],
    "allowed": [["A", "B"], None, ["C"]],
    "seen": [["A"], [], None],
}
AS_LISTS = {
    "request_id": ["12345678901", "12345678902", "12345678903"],
    "time": NOON,
    "user_id": ["7", None, "8"],
    "placement": ["top", "default", "foot"],
    "context": [{"geo": "de", "site": "12345678901"}, {"site": "5"}, {"geo": "fr"}],
    "numbers": [{"age": 30.5}, {}, {"age": 18.0}],
    "tags": [{"topic": ["golf", "cars"]}, {}, {}],
    "candidates": [["A", "B"], None, ["C"]],
    "exclude": [["A"], [], []],
}


def state_after(**request):
    engine = engine_with("", "con-cname")
    engine.upsert_ads({"ad_id": ad_id, "frequency_cap": 5, "frequency_window_s": 60} for ad_id in "ABC")
    engine.decide(**{**AS_LISTS, **request})
    return engine.snapshot()


@FRAMES
def test_a_frame_s_columns_mean_the_same_as_lists(frame_of):
    frame = frame_of(COLUMNS)

    def only(*names):
        return frame_of({name: COLUMNS[name] for name in names})

    assert state_after() == state_after(
        request_id=frame["id"],
        time=frame["at"],
        user_id=frame["user"],
        placement=frame["place"],
        context=only("geo", "site"),
        numbers=only("age"),
        tags=only("topic"),
        candidates=frame["allowed"],
        exclude=frame["seen"],
    )


GEO_AND_SITE = {"geo": COLUMNS["geo"], "site": COLUMNS["site"]}
CATEGORIES = pl.DataFrame(GEO_AND_SITE).cast({"geo": pl.Categorical})
TEXT_MAPS = pa.array(AS_LISTS["context"], pa.map_(pa.string(), pa.string()))
SAME = {
    "request_id": [
        np.array(COLUMNS["id"], float),
        pd.Index(COLUMNS["id"]),
        [12345678901, "12345678902", 12345678903.0],
    ],
    "time": [pd.Timestamp(NOON, unit="ms", tz="Asia/Tokyo"), pd.Series([NOON] * 3).astype("datetime64[ms]")],
    "user_id": [["7", pd.NA, 8], np.array([7, np.nan, 8], np.float32), pl.Series([7, np.nan, 8], strict=False)],
    "context": [
        pd.DataFrame(GEO_AND_SITE, index=[9, 4, 4]),
        pd.DataFrame(GEO_AND_SITE).astype("category"),
        pd.DataFrame(GEO_AND_SITE).convert_dtypes(),
        pd.DataFrame(GEO_AND_SITE).to_dict("records"),
        pd.Series(AS_LISTS["context"]),
        {"geo": np.array(["de", np.nan, "fr"], object), "site": np.array([12345678901, 5, np.nan])},
        CATEGORIES,
        pa.table(CATEGORIES),
        CATEGORIES.to_struct(),
        pl.Series(TEXT_MAPS),
        pa.chunked_array([TEXT_MAPS[:1], TEXT_MAPS[1:]]),
    ],
    "numbers": [
        {"age": np.array([30.5, np.nan, 18])},
        {"age": pl.Series([30.5, np.nan, 18])},
        {"age": pd.Series([30.5, None, 18], dtype="Float32")},
        [{"age": 30.5}, {"age": np.nan}, {"age": 18}],
        pd.Series([{"age": 30.5}, np.nan, {"age": 18}]),
    ],
    "tags": [pl.DataFrame({"topic": COLUMNS["topic"]}).to_struct(), pd.Series(AS_LISTS["tags"])],
    "candidates": [
        pd.Series([np.array(["A", "B"]), np.nan, np.array(["C"])]),
        pl.Series(COLUMNS["allowed"], dtype=pl.List(pl.Categorical)),
        pa.chunked_array(pl.Series(COLUMNS["allowed"])),
    ],
    "exclude": [pd.Series(["A", None, None]), pl.Series(["A", None, None]), pa.chunked_array([["A"], [None, ""]])],
}


@pytest.mark.parametrize(("name", "value"), [(name, value) for name, forms in SAME.items() for value in forms])
def test_every_form_of_a_column_means_the_same(name, value):
    assert state_after(**{name: value}) == state_after()


@pytest.mark.parametrize("frame_of", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_column_with_one_id_a_row_applies_to_its_own_row(frame_of):
    frame = frame_of({"seen": [1, 2, 1], "only": [None, 1, 2]})

    engine = engine_with("12")

    assert list(engine.decide(["a", "b", "c"], NOON, exclude=frame["seen"]).ad_id) == ["2", "1", "2"]
    assert list(engine.decide(["d", "e", "f"], NOON, candidates=frame["only"], exclude="2").ad_id) == ["1", "1", None]


@pytest.mark.parametrize(
    ("decided", "clicked"),
    [
        (12345678901, 12345678901.0),
        (np.array([2**53 - 1]), pd.Series([2**53 - 1], dtype=float)),
        (str(2**70), 2**70),
        (str(UUID(int=5)), UUID(int=5)),
        ("1.5", 1.5),
    ],
)
def test_an_id_joins_its_click_whatever_its_type(decided, clicked):
    engine = engine_with([12345678901])
    engine.decide(decided, NOON)

    engine.observe_clicks(clicked, NOON + 1, ad_id=12345678901.0)

    assert books(engine) == {"12345678901": (1, 1)}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"request_id": np.array([1, 2, 2.0**53])}, "request_id.*9007199254740992 is a float too large"),
        ({"user_id": np.array([1, 2, 12345678901], np.float32)}, "user_id.*is a float too large"),
        ({"request_id": pd.Series([1, None, 3])}, "Row 1: request_id is empty"),
        ({"request_id": pd.DataFrame({"a": [1] * 3, "b": 2, "c": 3})}, "it is a frame, and one of its columns"),
        ({"exclude": pd.DataFrame({"a": [1] * 3})}, "it is a frame, and one of its columns"),
        ({"time": NOON * 1000}, "Row 0: time is not in epoch milliseconds.*microseconds"),
        ({"time": [NOON, NOON, NOON * 10**6]}, "Row 2: time .* nanoseconds"),
        ({"time": NOON / 1000}, "time .* looks like seconds"),
        ({"time": np.full(3, NOON, np.float32)}, "too coarse"),
        ({"time": pd.Series([pd.Timestamp(NOON, unit="ms"), None, None])}, "time is missing"),
        ({"expires_at": [None, NOON // 1000 + 60, None]}, "Row 1: expires_at .* seconds"),
        ({"context": pd.DataFrame({"geo": ["de"]})}, r"context\['geo'\] has 1 values for 3"),
        ({"context": pd.DataFrame([["de", "fr"]] * 3, columns=["geo", "geo"])}, "two columns named 'geo'"),
        ({"context": pl.LazyFrame({"geo": ["de"] * 3})}, r"collect\(\)"),
        ({"context": pd.Series(["de"] * 3)}, "context cannot be read as a frame, a dict of columns"),
        ({"context": pl.Series(["de"] * 3)}, "context cannot be read as a frame, a dict of columns"),
        ({"numbers": pd.DataFrame({"geo": ["de"] * 3})}, r"numbers\['geo'\] cannot be read as numbers"),
        ({"candidates": pd.Series(["A", "B"])}, "To use all of them in every row, pass them as a list"),
    ],
)
def test_what_cannot_be_read_safely_is_refused(arguments, cause):
    with pytest.raises(InvalidInput, match=cause):
        state_after(**arguments)


def test_clicks_and_watermarks_in_another_unit_are_refused():
    engine = engine_with("A")
    engine.decide("r", NOON)
    before = engine.snapshot()

    for time in (NOON * 1000, NOON // 1000):
        with pytest.raises(InvalidInput, match="not in epoch milliseconds"):
            engine.observe_clicks("r", time)
        with pytest.raises(InvalidInput, match="clicks_through is not in epoch milliseconds"):
            engine.advance(time)

    assert engine.snapshot() == before


def test_a_simulation_may_count_from_zero_for_longer_than_twelve_days():
    engine = engine_with("A")

    for day in range(0, 60, 5):
        engine.decide(day, np.timedelta64(day * 86_400, "s"))
        engine.observe_clicks(day, day * 86_400_000 + 1000)

    assert counted(engine) == {"requests": 12, "clicks": 12}


@FRAMES
def test_ads_come_from_a_frame_with_empty_cells(frame_of):
    ads = [
        {
            "ad_id": "1",
            "campaign_id": "12345678901",
            "pricing": "cpc",
            "bid_micros": 400_000,
            "targeting": {"geo": ["de"]},
        },
        {"ad_id": "2", "active": False, "features": {"kind": "video"}, "starts_at": NOON, "placements": ["top"]},
    ]
    columns = {name: [ad.get(name) for ad in ads] for ad in ads for name in ad}
    columns |= {"ad_id": [1, 2], "campaign_id": [12345678901, None], "starts_at": [None, COLUMNS["at"][0]]}
    expected, engine = Engine(seed=1), Engine(seed=1)
    expected.upsert_ads(ads)

    engine.upsert_ads(frame_of(columns))

    assert engine.snapshot() == expected.snapshot()


def test_an_ads_file_read_by_pandas_keeps_its_targeting():
    engine = Engine()
    engine.upsert_ads(pd.read_csv(StringIO("ad_id,targeting.geo,targeting.site\n1,de|fr,7\n2,us,\n")))

    out = engine.decide(["a", "b", "c"], NOON, context={"geo": ["fr", "us", "fr"], "site": [7, 7, 8]})

    assert list(out.ad_id) == ["1", "2", None]


def test_decisions_become_a_table_whose_types_do_not_depend_on_its_rows():
    engine, request_ids = Engine(floor=0), [1, 2]
    engine.upsert_ads([{"ad_id": "A", "advertiser_id": "acme", "pricing": "cpc", "bid_micros": 5}])

    out = engine.decide(request_ids, NOON, exclude=[[], ["A"]])
    request_ids.clear()

    assert list(out.request_id) == ["1", "2"]
    assert out.to_arrow().to_pydict() == {
        "request_id": ["1", "2"],
        "ad_id": ["A", None],
        "propensity": [1, 0],
        "reason": ["policy", "no_eligible_ad"],
        "campaign_id": [None, None],
        "advertiser_id": ["acme", None],
        "pricing": ["cpc", None],
        "bid_micros": [5, None],
    }
    assert engine_with("A").decide([], NOON).to_arrow().schema == out.to_arrow().schema

"""`run_backtest`, with the policies and segments that it shares with the command."""

from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from stream_bandit import InvalidInput, run_backtest
from stream_bandit.policies.epsilon_greedy import EpsilonGreedy
from tests.backtest.commands import backtest, run, stored
from tests.backtest.flawed_logs import DAY_MS, START

ROWS = 3000


def make_table(rows=ROWS):
    """Two days in which `a` is the better ad in Germany, and `b` elsewhere. `mine` is a policy that knows it."""
    rng = np.random.default_rng(0)
    ad, geo = rng.choice(["a", "b"], rows), rng.choice(["de", "us"], rows)
    suits = (ad == "a") == (geo == "de")
    columns = {"time": pa.array(START + np.arange(rows) * (2 * DAY_MS // rows), pa.timestamp("ms", "UTC"))}
    columns |= {"ad_id": ad, "propensity": np.full(rows, 0.5), "click": rng.random(rows) < np.where(suits, 0.3, 0.1)}
    columns |= {"geo": geo, "mine": np.where(suits, 0.9, 0.1), "candidates": [["a", "b"]] * rows}
    return pa.table(columns | {"context": [{"device": "phone", "topics": ["golf"]}] * rows})


TABLE = make_table()
SHORT = make_table(200)
FRAMES = {
    "Arrow": lambda table: table,
    "an Arrow stream": lambda table: table.to_reader(64),
    "a dict of columns": lambda table: table.to_pydict(),
    "pandas": lambda table: table.to_pandas(),
    "pandas with an index": lambda table: table.to_pandas().astype({"ad_id": "category"}).set_index("time"),
    "polars": pl.from_arrow,
    "polars with categories": lambda table: pl.from_arrow(table).cast({"ad_id": pl.Categorical, "geo": pl.Categorical}),
}


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    path = stored(tmp_path_factory.mktemp("log"), SHORT)
    return backtest(path, "--context", "geo,context", "--by", "geo", policies=["con-cname", "column:mine"])


@pytest.mark.parametrize("form", FRAMES)
def test_frame_gives_what_the_command_prints(printed, form):
    result = run_backtest(FRAMES[form](SHORT), ["con-cname", "column:mine"], ["geo"], context=["geo", "context"])
    assert result.to_dict() == printed
    assert printed["read"]["features"] == ["geo", "device", "topics"]


def test_pandas_column_of_mixed_types_is_text():
    frame = pd.DataFrame({"ad_id": [1, "b", 1], "click": [1.0, np.nan, np.nan], "extra": [{}, 2, "x"]})
    reading = run_backtest(frame, "random", uniform=True).reading
    assert ([share.ad_id for share in reading.shares], reading.clicks, reading.ignored) == (["1", "b"], 1, ["extra"])


def test_column_policy_is_weighted_by_its_own_probabilities():
    result = run_backtest(TABLE, ["column:mine", "column:propensity"])
    weights = TABLE["mine"].to_numpy() / 0.5
    mine, logger = result.to_dict()["policies"]
    assert mine["snips"]["value"] == pytest.approx(np.average(TABLE["click"].to_numpy(), weights=weights))
    assert mine["dr"]["low"] < 0.28 < mine["dr"]["high"] and mine["lift"]["low"] < 0.4 < mine["lift"]["high"]
    assert (result.winners, logger["outcome"]) == (["column:mine"], "same")
    assert "not trained on these rows" in result.notes[0]


def test_column_of_predicted_click_rates_is_not_taken_for_a_policy():
    table = TABLE.append_column("score", pa.array(TABLE["mine"].to_numpy() / 3))
    [found] = run_backtest(table, "column:score").findings
    assert not found.trusted and "probability of showing the logged ad" in found.warnings[0]


def test_policies_may_be_classes_and_instances():
    result = run_backtest(SHORT, [EpsilonGreedy, EpsilonGreedy(), EpsilonGreedy(epsilon=0.5), "random", "random"])
    names = ["epsilon-greedy", "epsilon-greedy #2", "epsilon-greedy:epsilon=0.5", "random"]
    assert [finding.policy for finding in result.findings] == names


def test_segments_have_verdicts_of_their_own_that_allow_for_their_number():
    result = run_backtest(TABLE, "fixed:ad=a", by="geo,day")
    germany = TABLE.filter(pa.array(TABLE["geo"].to_numpy() == "de"))
    [alone] = run_backtest(germany, "fixed:ad=a", end=date(2025, 7, 2)).findings

    assert [(segment.label, segment.findings[0].outcome) for segment in result.segments] == [
        ("geo=de, day=2025-07-01", "better"),
        ("geo=de, day=2025-07-02", "better"),
        ("geo=us, day=2025-07-01", "worse"),
        ("geo=us, day=2025-07-02", "worse"),
    ]
    assert result.winners == [] and "in 2 of the 4 segments" in result.verdict
    lift = result.segments[0].findings[0].lift
    assert lift.value == pytest.approx(alone.lift.value) and lift.low < alone.lift.low - 0.02
    assert sum(segment.rows for segment in result.segments) == ROWS


def test_segments_by_the_clock_follow_the_time_zone():
    result = run_backtest(SHORT, "random", by="weekday", timezone="America/New_York")
    assert [segment.keys["weekday"] for segment in result.segments] == ["1 Mon", "2 Tue", "3 Wed"]


def test_result_converts_to_a_table():
    result = run_backtest(TABLE, ["column:mine", "fixed:ad=c"], by=["geo"])
    frame = result.to_pandas()
    assert frame["geo"].fillna("").tolist() == ["", "", "de", "de", "us", "us"]
    assert frame["winner"].tolist() == [True, False] * 3
    assert frame["lift"][0] == result.findings[0].lift.value and np.isnan(frame["lift"][1])
    assert pl.DataFrame(result).shape == frame.shape
    assert repr(result).startswith("column:mine would have earned more clicks")


def test_command_says_what_it_read_and_then_gives_the_answer(tmp_path):
    lines = run("backtest", stored(tmp_path, TABLE), "--policy", "column:mine", "--by", "day").splitlines()
    read, answer = lines[: lines.index("")], lines[lines.index("") + 1 :]
    assert read[0].split()[:3] == ["Read", "3,000", "impressions,"]
    assert [line.split()[0] for line in read[1:]] == ["Dates", "Columns", "Features", "Ignored", "Repeats", "Shares"]
    assert read[4].split() == ["Ignored", "geo"]
    assert answer[0].startswith("column:mine would have earned more clicks") and answer[3].endswith("better")
    assert any(line.startswith("day=2025-07-02") for line in answer)


def test_period_may_be_a_datetime():
    assert run_backtest(SHORT, "random", start=datetime(2025, 7, 2, 12, tzinfo=UTC)).reading.rows == 50


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        (pl.from_arrow(SHORT).lazy(), {}, "collect"),
        ([{"ad_id": "a"}], {}, "must be a path, or a pandas"),
        (SHORT[:0], {}, "no rows"),
        (pd.DataFrame({"ad_id": ["a", "b"], "click": [0, 7], "propensity": 0.5}), {}, "position 1: click is '7'"),
        (SHORT, {"policies": []}, "No policy"),
        (SHORT, {"policies": "column:theirs"}, "no column 'theirs'"),
        (SHORT, {"policies": "column:click"}, "cannot be a policy"),
        (SHORT.append_column("odds", pa.array([4.0] * 200)), {"policies": "column:odds"}, "from 0 to 1"),
        (SHORT, {"by": "country"}, "no column 'country'"),
        (SHORT, {"by": "ad_id"}, "not known before the ad is chosen"),
        (SHORT.drop_columns("time"), {"by": "day"}, "needs a time column"),
        (TABLE, {"by": "time", "policies": "random"}, "more than 1,000 segments"),
        (SHORT, {"floor": 2}, "floor"),
    ],
)
def test_mistake_is_refused_with_its_cause(log, options, message):
    with pytest.raises(InvalidInput, match=message):
        run_backtest(log, **options)

"""Logs as other systems write them: features in cells, folders of files, and Vowpal Wabbit's formats."""

import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from stream_bandit import InvalidInput, limits, run_backtest
from tests.backtest.commands import backtest, saved


def rows_of(log, **options):
    """The rows as the backtest reads them."""
    rows = []

    def collect(opened):
        rows.extend(row for block in opened.blocks() for row in block.to_pylist(maps_as_pydicts="strict"))

    run_backtest(log, "random", on_open=collect, **options)
    return rows


def with_columns(**columns):
    return pa.table({"ad_id": ["a", "b"], "click": [1, 0], "propensity": [0.5, 0.5], **columns})


GEO = [{"geo": "de"}, {"geo": "us"}]
PAIRS = pa.array(GEO, pa.map_(pa.string(), pa.string()))


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"geo": ["de", "us"]}, {"columns": {"context": "geo"}}),
        *[
            (columns, options)
            for cells in (GEO, PAIRS, list(map(json.dumps, GEO)), list(map(str, GEO)))
            for columns, options in (
                ({"context": cells}, {}),
                ({"context": cells}, {"context": "geo"}),
                ({"user": cells}, {"context": "user"}),
                ({"user": cells}, {"columns": {"context": "user"}}),
            )
        ],
        ({"user.geo": ["de", "us"]}, {"columns": {"context": "user"}}),
    ],
)
def test_context_is_used_wherever_it_lies(columns, options):
    assert [row["context"] for row in rows_of(with_columns(**columns), **options)] == GEO


def test_features_in_a_cell_may_be_nested_numbers_or_lists():
    cells = ['{"geo": {"city": "Köln"}, "topics": ["golf", "cars"], "age": 30}', None]
    table = with_columns(user=cells, price=[1.5, None], **{"tags.seen": ["x|y", None]})

    first, _ = rows_of(table, context="user", numbers="user.age", columns={"numbers": "price"})

    assert first["context"] == {"geo.city": "Köln", "age": "30"}
    assert first["numbers"] == {"price": 1.5, "user.age": 30}
    assert first["tags"] == {"topics": ["golf", "cars"], "seen": ["x", "y"]}


def test_columns_and_features_that_are_not_used_are_listed():
    table = with_columns(context=[{"geo": "de", "os": "x"}] * 2, weight=[1, 2], notes=["x", "y"])
    result = run_backtest(table, "random", context="geo")
    assert (result.reading.features, result.reading.ignored) == (["geo"], ["os", "weight", "notes"])
    assert "--column sample_weight=weight" in result.notes[0]


@pytest.mark.parametrize(
    "cell", ["a|b", "a||b|", '["a", "b"]', "['a', 'b']", "['a' 'b']", "[a, b]", "{a,b}", "('a', 'b')", ["a", " ", "b"]]
)
def test_list_of_ads_is_read_as_each_tool_prints_it(cell):
    assert rows_of(with_columns(candidates=[cell, cell]))[0]["candidates"] == ["a", "b"]


@pytest.mark.parametrize("cell", ["1,486.5", "1.486,5", "1\xa0486,5", "1'486.5", "1486,5"])
def test_number_may_mark_its_thousands(cell):
    assert rows_of(with_columns(price=[cell, "0.125"]), numbers="price")[0]["numbers"] == {"price": 1486.5}


def test_empty_click_from_a_left_join_is_no_click(tmp_path):
    result = backtest(saved(tmp_path, "ad_id,propensity,click\na,0.5,\nb,0.5,1.0\na,0.5,NULL\nb,0.5,\n"))
    assert result["baseline"]["rate"]["value"] == 0.25 and result["notes"][0].endswith("not clicked: 3.")


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("action,reward\n0,1\n1,0\n", [], r"--column ad_id=NAME.*perhaps ad_id=action, click=reward"),
        ("shown_b,bought\n0,1\n1,0\n", ["--uniform"], "--column ad_id=NAME"),
        ("ad_id,impressions,clicks\na,9,1\n", ["--uniform"], "a row for each impression.*warm-start"),
        ("ad_id,click,context\na,0,{geo\n", ["--uniform"], "row 2: context .* JSON object"),
        ("ad_id,click,candidates\na,0,['a' ... 'z']\n", ["--uniform"], "row 2: candidates"),
        ("ad_id,click,sample_weight\na,0,0\n", ["--uniform"], "row 2: sample_weight"),
        ("ad_id,click,pdrop\na,0,1\n", ["--uniform"], "row 2: pdrop"),
        ("ad_id,click\n1.20211E+17,0\n", ["--uniform"], "lost digits"),
        ("ad_id,click,a,b\na,0,1,1\n", ["--column", "context=a", "--column", "context=b"], "--context a,b"),
        ("ccb shared |u a\nccb action |a x\nccb slot 0:-1:0.5 |\n", [], r"Vowpal Wabbit's conditional .*\(ccb\)"),
        ("slates shared 0.8 |u a\nslates action 0 |a x\n", [], "Vowpal Wabbit's slates"),
        ("ca 185.1:0.6:6.2e-05 | a:1\n", [], r"Vowpal Wabbit's continuous action \(cats\)"),
        ("1:0.5 2:1.0 | a b\n", [], "Vowpal Wabbit's cost-sensitive"),
        ("-1 | price:0.2 age:4\n", [], "Vowpal Wabbit's supervised"),
        ('{"_outcomes": [], "c": {"_multi": [], "_slots": []}}\n', [], r"\(ccb\) or slates"),
        ('{"_label_ca": {"cost": 1}, "c": {}}\n', [], r"\(cats\)"),
        ('{"_multi": [{"a": 1}], "_labelIndex": 0}\n', [], "plain JSON"),
        ("1:-1:0.5 | a\n2:2.5:0.5 | a\n", [], "line 2 has the cost 2.5"),
        ("1:-1:0.5 | a\n1:0:0.5 2:0:0.5 | a\n", [], "line 2 is not an example with one"),
    ],
)
def test_log_that_would_be_misread_is_refused(tmp_path, text, flags, message):
    with pytest.raises(InvalidInput, match=message):
        backtest(saved(tmp_path, text), *flags)


def test_csv_with_bars_between_its_cells_is_not_taken_for_vowpal_wabbits(tmp_path):
    assert backtest(saved(tmp_path, "|ad_id|click|propensity\n0|a|1|0.5\n1|b|0|0.5\n"))["rows"] == 2


def main_fields(path):
    return [(row["ad_id"], row["propensity"], row["click_time"] is not None) for row in rows_of(path)]


@pytest.mark.parametrize(("click", "miss"), [(-1, 0), (0, 1), (-1, 1)])
def test_vowpal_wabbits_text_with_a_line_an_example(tmp_path, click, miss):
    text = f"1:{miss}:0.4 |User geo=de age:30 golf\n| geo=us\n\n1 2:{click}:0.6 'tag| geo=us\n"
    path = saved(tmp_path, text, "train.vw")
    first, second = rows_of(path)
    assert main_fields(path) == [("1", 0.4, False), ("2", 0.6, True)]
    assert (first["context"], first["numbers"], first["tags"]) == ({"geo": "de"}, {"age": 30}, {"User": ["golf"]})
    assert (first["candidates"], second["candidates"]) == (None, ["1", "2"])


@pytest.mark.parametrize("shared", ["shared |User geo=de\n", ""])
def test_vowpal_wabbits_text_with_a_line_an_action_knows_actions_by_their_features(tmp_path, shared):
    examples = ["0:-1:0.7 |Action article=tea\n|Action article=coffee\n", "|A article=coffee\n0:0:0.3 |A article=tea\n"]
    path = saved(tmp_path, "\n".join(shared + example for example in examples), "train.txt")
    assert main_fields(path) == [("tea", 0.7, True), ("tea", 0.3, False)]
    assert rows_of(path)[1]["candidates"] == ["coffee", "tea"]


def test_dsjson_row_counts_for_those_that_pdrop_dropped(tmp_path):
    def event(cost, **more):
        return json.dumps({"_label_cost": cost, "a": [1, 2], "c": {}, "p": [0.5, 0.5], **more}) + "\n"

    result = backtest(saved(tmp_path, event(-1) + event(0, pdrop=0.9) * 9))
    assert result["policies"][0]["snips"]["value"] == pytest.approx(1 / 91)


def test_folders_globs_and_lists_of_files_are_one_log(tmp_path):
    rng = np.random.default_rng(0)
    columns = {"time": np.arange(90), "ad_id": rng.choice(["a", "b"], 90), "click": rng.random(90) < 0.3}
    table = pa.table(columns | {"geo": rng.choice(["de", "são paulo", None], 90)})
    parquet.write_to_dataset(table, folder := tmp_path / "log", ["geo"])
    (folder / "_SUCCESS").touch()
    (folder / ".part.crc").write_bytes(b"\0")
    expected = run_backtest(table, "con-cname", uniform=True, context="geo").to_dict()["policies"]

    for paths in ([folder], [folder / "*" / "*.parquet"], [folder / "**"], sorted(folder.glob("*/*"))):
        result = backtest(*paths, "--uniform", "--context", "geo", policies=["con-cname"])
        assert (result["policies"], result["read"]["files"]) == (expected, 3)
    parquet.write_table(table.drop_columns("time"), folder / "other.parquet")
    with pytest.raises(InvalidInput, match=r"other\.parquet: its columns differ"):
        backtest(folder, "--uniform")
    with pytest.raises(InvalidInput, match="none that matches"):
        backtest(folder / "*.csv")


@pytest.mark.parametrize("name", ["log.parquet", "log.csv"])
def test_log_with_too_many_rows_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_LOG_ROWS", 1)
    parquet.write_table(with_columns(), tmp_path / "log.parquet")
    saved(tmp_path, "ad_id,click,propensity\na,1,1\na,1,1\n")
    with pytest.raises(InvalidInput, match="limit of 1 rows"):
        backtest(tmp_path / name)


def test_dates_with_no_telling_day_need_their_order(tmp_path):
    path = saved(tmp_path, "ad_id,click,time\na,0,01/07/2025 10:00\nb,1,02/07/2025 10:00\n")
    assert backtest(path, "--uniform", "--date-order", "dmy")["read"]["end"] == "2025-07-02T10:00:00.000Z"

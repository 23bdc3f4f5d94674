import json
import random
from datetime import UTC, datetime, timedelta, timezone
from html.parser import HTMLParser

import fastavro
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from stream_bandit import InvalidInput
from tests.backtest.commands import backtest, run, saved
from tests.backtest.traffic import START

POLICIES = ["thompson", "con-cname"]
ROWS = [
    {
        "time": START + 1000 * at,
        "ad_id": "ab"[at * 7 % 5 % 2],
        "propensity": [0.6, 0.4][at * 7 % 5 % 2],
        "click": int(at % 3 == 0),
        "click_time": START + 1000 * at + 5000 if at % 3 == 0 else None,
        "geo": ["de", "fr"][at % 2],
    }
    for at in range(60)
]


def as_csv(rows=ROWS, delimiter=",", header=None, times=str, **spell):
    spell = {"time": times, "click_time": times, **spell}
    cells = [["" if value is None else spell.get(name, str)(value) for name, value in row.items()] for row in rows]
    return "".join(delimiter.join(line) + "\n" for line in [header or rows[0], *cells])


def moment(ms, zone=UTC):
    return datetime.fromtimestamp(ms / 1000, zone)


def estimates(path, *flags):
    return backtest(path, "--context", "geo", *flags, policies=POLICIES)["policies"]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return estimates(saved(tmp_path_factory.mktemp("clean"), as_csv()))


MESSY = {
    "BOM and CRLF": "\ufeff" + as_csv().replace("\n", "\r\n"),
    "semicolons and decimal commas": as_csv(delimiter=";", propensity=lambda p: str(p).replace(".", ",")),
    "title and blank rows": "Ad log, week 24\n\n" + as_csv().replace("fr\n", "fr\n\n,,,,,\n"),
    "header case": as_csv(header=[" Time", "Ad ID", "PROPENSITY ", "Click", "Click Time", "Geo"]),
    "ISO times": as_csv(times=lambda ms: moment(ms).isoformat()),
    "times in another zone": as_csv(times=lambda ms: moment(ms, timezone(timedelta(hours=-7))).isoformat()),
    "times with no zone": as_csv(times=lambda ms: f"{moment(ms):%Y-%m-%d %H:%M:%S}"),
    "times that name UTC": as_csv(times=lambda ms: f"{moment(ms):%Y/%m/%d %H:%M:%S} UTC"),
    "seconds": as_csv(times=lambda ms: str(ms // 1000)),
    "seconds with decimals": as_csv(times=lambda ms: str(ms / 1000)),
    "nanoseconds": as_csv(times=lambda ms: str(ms * 10**6)),
    "true and false": as_csv(click=lambda click: ["FALSE", "True"][click]),
    "percentages": as_csv(propensity="{:.0%}".format),
    "unsorted": as_csv(random.Random(1).sample(ROWS, len(ROWS))),
    "only click times": as_csv([{name: row[name] for name in row if name != "click"} for row in ROWS]),
    "JSON Lines": "".join(json.dumps({**row, "click": bool(row["click"])}) + "\n" for row in ROWS),
    "nested context": json.dumps([{**row, "geo": None, "context": {"geo": row["geo"]}} for row in ROWS]).replace(
        '"geo": null, ', ""
    ),
}


@pytest.mark.parametrize("form", MESSY)
def test_file_as_people_save_it_gives_the_same_result(tmp_path, clean, form):
    assert estimates(saved(tmp_path, MESSY[form])) == clean


def test_avro_renamed_columns_and_the_export_give_the_same_result(tmp_path, clean):
    millis = {"type": "long", "logicalType": "timestamp-millis"}
    types = [millis, "string", "double", "int", ["null", millis], "string"]
    fields = [{"name": name, "type": kind} for name, kind in zip(ROWS[0], types, strict=True)]
    with (tmp_path / "log.avro").open("wb") as file:
        fastavro.writer(file, {"type": "record", "name": "Row", "fields": fields}, ROWS)
    renamed = saved(tmp_path, as_csv().replace("ad_id", "Item ID"))

    assert estimates(tmp_path / "log.avro") == clean
    assert estimates(renamed, "--column", "ad_id=item id", "--export", tmp_path / "out.parquet") == clean
    assert backtest(tmp_path / "out.parquet", policies=POLICIES)["policies"] == clean


def test_long_unsorted_log_is_replayed_in_time_order(tmp_path):
    order = np.random.default_rng(0).permutation(150_000)
    parquet.write_table(pa.table({"time": START + order, "ad_id": order % 2, "click": order % 7 == 0}), tmp_path / "in")
    backtest(tmp_path / "in", "--uniform", "--export", tmp_path / "out")
    table = parquet.read_table(tmp_path / "out")
    assert np.array_equal(table["time"].cast(pa.int64()), START + np.arange(len(order)))
    assert np.array_equal(table["click"], np.arange(len(order)) % 7 == 0)


def test_dsjson_gives_actions_probabilities_rewards_and_context(tmp_path):
    def event(ranked, probability, cost):
        context = {"User": [{"geo": "de", "age": 30}], "_multi": [{"_tag": "tea"}, {"_tag": "coffee"}]}
        fields = {"_label_cost": cost, "_label_probability": probability, "a": ranked, "c": context}
        return json.dumps({**fields, "p": [probability, 1 - probability], "Timestamp": "2025-06-01T10:00:00.1234567Z"})

    log = saved(tmp_path, "\n".join([event([2, 1], 0.8, -1), '{"RewardValue": 1}', event([1, 2], 0.2, -0.0)]))
    result = backtest(log, "--export", tmp_path / "out", policies=["fixed:ad=coffee"])

    assert result["policies"][0]["ips"]["value"] == pytest.approx(1 / 0.8 / 2)
    assert any("not decisions" in note for note in result["notes"])
    first = parquet.read_table(tmp_path / "out").to_pylist()[0]
    assert (first["context"], first["numbers"]) == ([("geo", "de")], [("age", 30)])


def test_rows_and_clicks_that_are_left_out_are_counted(tmp_path):
    period = ["--from", moment(START + 10_000).isoformat(), "--to", START + 40_000]
    result = backtest(saved(tmp_path, as_csv()), *period, "--window-s", 4)
    assert (result["rows"], result["baseline"]["rate"]["value"]) == (30, 0)
    assert [note.rpartition(": ")[2] for note in result["notes"]] == ["20.", "30."]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("ad_id,click\na,1\n", [], "no column 'propensity'.*--uniform"),
        ("item,click,propensity\na,1,1\n", [], "--column ad_id=NAME"),
        ("ad_id,click,propensity\n", [], "no rows"),
        *[
            (f"ad_id,click,propensity\na,1,0.5\n\nb,0,{bad}\n", [], "row 4: propensity is")
            for bad in ("0", "1.5", "-0.1", "", "nan", "half")
        ],
        ("ad_id,click,propensity\na,2,1\n", [], "row 2: click is '2'"),
        ("ad_id,click,propensity\na,,1\nb,0,1\n", [], "row 2: click is empty.*both zeros and empty"),
        ("ad_id,click,propensity\na\0,0,1\n", [], "row 2: ad_id .* NUL"),
        ("ad_id,click,propensity\n,0,1\n", [], "row 2: ad_id is empty"),
        ("ad_id,click,propensity,time\na,0,1,01/02/2024 10:00\n", [], "row 2: time .* --date-order"),
        ("ad_id,click,propensity,time\na,0,1,45123.5\n", [], "row 2: time"),
        ("ad_id,click,propensity,time\na,0,1,1.75E+12\n", [], "row 2: time"),
        ("ad_id,click,propensity,time,click_time\na,0,1,5,6\n", [], "says there was no click"),
        ("ad_id;click;propensity;price\na;0;1;1,234\n", ["--numbers", "price"], "row 2: price"),
        *[
            (f"ad_id,click,propensity,pricing,bid_micros\na,0,1,cpc,{bid}\n", [], "row 2: bid_micros .* plain digits")
            for bid in ("400.000", "4.12E+11")
        ],
        ("ad_id,click,propensity\na,0,1\n", ["--context", "geo"], "no column 'geo'"),
        ("ad_id,click,propensity\na,0,1\n", ["--context", "click"], "cannot be a feature"),
        ("ad_id,click,propensity\na,0,1\n", ["--column", "item_id=ad_id"], "cannot set 'item_id'"),
        ("ad_id,click,propensity\na,0,1\n", ["--from", "2025-01-01"], "need a time column"),
        ("ad_id,click,propensity\na,0,1\n", ["--uniform"], "leave out --uniform"),
    ],
)
def test_unusable_log_is_refused_with_the_cause(tmp_path, text, flags, message):
    with pytest.raises(InvalidInput, match=message):
        backtest(saved(tmp_path, text), *flags)


def test_period_may_be_given_as_how_long_ago(tmp_path):
    now = datetime.now(UTC)
    rows = "".join(f"a,0,{(now - timedelta(hours=hours)).isoformat()}\n" for hours in (1, 30, 40, 100))
    assert (
        backtest(saved(tmp_path, "ad_id,click,time\n" + rows), "--uniform", "--from", "2d", "--to", "5h")["rows"] == 2
    )


def test_ids_that_differ_only_in_case_are_pointed_out(tmp_path):
    result = backtest(saved(tmp_path, "ad_id,click\nshoes,0\nShoes,0\n"), "--uniform")
    assert result["notes"] == ["'Shoes' and 'shoes' look alike, and count as two ads."]


def test_output_never_replaces_the_log(tmp_path):
    log = saved(tmp_path, as_csv())
    with pytest.raises(InvalidInput, match="uses that file already"):
        backtest(log, "--export", log)
    assert log.read_text() == as_csv()


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, data):
        self.text += data


def test_report_is_self_contained_and_ids_stay_text(tmp_path):
    hostile = '<img src=x onerror=alert(1)>\x1b[2J\' " onload="x'
    rows = [{**row, "ad_id": hostile if row["ad_id"] == "a" else "b", "geo": "<script>"} for row in ROWS]
    log = saved(tmp_path, json.dumps(rows), "<script>.json")

    printed = run("backtest", log, f"--policy=fixed:ad={hostile}", "--context=geo", "--report", tmp_path / "out.html")

    page = Page(tmp_path / "out.html")
    assert hostile in page.text and "\x1b" not in printed
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href", "onload", "onerror"} & page.attributes
    assert page.tags.count("svg") == 4  # cumulative clicks, two policies' shares, delays

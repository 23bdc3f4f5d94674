"""What a file does to a catalog. tests/cli/test_ads.py runs the command itself."""

import json
from datetime import date, datetime

import pyarrow as pa
import pytest
from pyarrow import parquet

from stream_bandit import InvalidInput
from stream_bandit.admin.ad_changes import plan_load
from stream_bandit.admin.ad_file import read_ads, read_edits
from stream_bandit.cli.ad_changes import print_plan
from stream_bandit.engine import parse_ad
from stream_bandit.times import iso_time
from tests.tables.workbooks import saved_workbook

SHOES = {
    "ad_id": "shoes",
    "active": False,
    "campaign_id": "007",
    "features": {"colour": "red"},
    "targeting": {"geo": ["de"], "os": ["ios"]},
    "ends_at": 1_909_094_400_000,
    "pricing": "cpc",
    "bid_micros": 400_000,
    "daily_budget_micros": 5_000_000,
}


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "ads").write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        return tmp_path / "ads"

    return save


@pytest.fixture
def plan(saved):
    def make(content, catalog=(SHOES,), replace=False):
        edits = read_edits(saved(content), lambda: "UTC", None, [].append)
        return plan_load(edits, {ad["ad_id"]: parse_ad(ad) for ad in catalog}, replace)

    return make


@pytest.mark.parametrize(
    ("content", "differences"),
    [
        ("ad_id,pricing,bid_micros\nshoes,cpc,5\n", {"bid_micros": 5}),
        ("ad_id,total_budget_micros\nshoes,9\n", {"total_budget_micros": 9}),
        ("ad_id,ends_at,daily_budget_micros\nshoes,,\n", {"ends_at": None, "daily_budget_micros": None}),
        ("ad_id,targeting.geo\nshoes,fr|it\n", {"targeting": {"geo": ["fr", "it"], "os": ["ios"]}}),
        ("ad_id,targeting.geo,features.colour\nshoes,,\n", {"targeting": {"os": ["ios"]}, "features": None}),
        ("ad_id,features.size\nshoes,9\n", {"features": {"colour": "red", "size": "9"}}),
        ("ad_id,targeting\nshoes,\n", {"targeting": None}),
        ("ad_id,targeting.geo,targeting\nshoes,fr,\n", {"targeting": {"geo": ["fr"]}}),
        ('ad_id,targeting\nshoes,"{""geo"": [""fr""]}"\n', {"targeting": {"geo": ["fr"]}}),
        ("ad_id,name\nshoes,[Q3] {red} shoes\n", {"name": "[Q3] {red} shoes"}),
        ([{"ad_id": "shoes", "bid_micros": 5, "ends_at": None}], {"bid_micros": 5, "ends_at": None}),
        ([{"ad_id": "shoes", "targeting": {"os": None, "tv": ["x"]}}], {"targeting": {"geo": ["de"], "tv": ["x"]}}),
        ([{"ad_id": "shoes", "targeting": None, "features": {}}], {"targeting": None, "features": None}),
    ],
)
def test_only_what_the_file_names_is_changed(plan, content, differences):
    [change] = plan(content).changed
    assert change.new.record() == {name: value for name, value in (SHOES | differences).items() if value is not None}


def test_key_that_only_another_record_has_is_kept(plan):
    result = plan([{"ad_id": "hats", "ends_at": None, "campaign_id": "c"}, {"ad_id": "shoes"}])
    assert [change.new.record() for change in result.unchanged] == [SHOES]


def test_replace_clears_the_rest(plan):
    [change] = plan("ad_id,pricing,bid_micros\nshoes,cpc,5\n", replace=True).changed
    assert change.new.record() == {"ad_id": "shoes", "pricing": "cpc", "bid_micros": 5}


def test_every_field_loads_from_a_column(saved):
    columns = "ad_id,Name,Advertiser ID,targeting_not.geo,schedule,priority,impression_goal,ends_at,frequency_scope"
    row = 'a,Red shoes,acme,de|fr,"mon-fri 09:00-17:00|sat,sun",-2,500,2030-06-30,Advertiser,3,60'
    [ad] = read_ads(saved(f"{columns},frequency_cap,frequency_window_s\n{row}\n"))

    assert (ad.name, ad.advertiser_id, ad.targeting_not) == ("Red shoes", "acme", {"geo": ["de", "fr"]})
    assert (ad.schedule, ad.priority) == (["mon-fri 09:00-17:00", "sat,sun"], -2)
    assert (ad.impression_goal, ad.ends_at, ad.frequency_scope) == (500, SHOES["ends_at"], "advertiser")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("ad_id,pricing\nhats,\nshoes,\n", "row 3: with the fields that 'shoes' keeps .*bid_micros needs pricing"),
        ("ad_id,starts_at\nshoes,2031-01-01\n", "row 2: .*ends_at must be after starts_at"),
        ("ad_id,daily_budget_micros\nshoes,5\nhats,5\n", "row 3: daily_budget_micros needs a bid"),
        ("ad_id,targeting.geo,bid_micros\nshoes,!de,5\n", "row 2: .*targeting_not.geo=de"),
        ("ad_id,name\na,x\nb,y\na,x\n", "row 4: the ad 'a' is also in row 2"),
        ([{"ad_id": 7}, {"ad_id": "7"}], "record 2: the ad '7' is also in record 1"),
        ("ad_id,end_at\nshoes,\n", "'end_at' is not a field. Did you mean ends_at?"),
        ("ad_id,targetting.geo\nshoes,de\n", "Did you mean targeting.geo?"),
        ('ad_id,features,features.a\nshoes,"{""a"": ""1""}",2\n', "features.a clashes"),
        *[(f"ad_id\n{cell}\n", "row 2: ad_id .*lost digits") for cell in ("1.20211E+17", '"1,2E+17"', "1e+17")],
        *[
            (f"ad_id,{column}\nshoes,1.20211E+17\n", f"row 2: {column} .*lost digits")
            for column in ("campaign_id", "advertiser_id", "placements", "targeting.site", "features.video_id")
        ],
        ([{"ad_id": 1.20211e17}], "record 1: ad_id .*lost digits"),
        ("ad_id,campaign_id\nhats,7\n", "row 2: campaign_id is '7', .*the catalog's '007'"),
        ("ad_id\n120211987654321000\n120211987654322000\n", "row 2: .*only zeros after 15 digits"),
        ("ad_id,name\nshoes,#N/A\n", "row 2: name .*spreadsheet's error"),
        ("ad_id,campaign_id\nshoes,NULL\n", "row 2: campaign_id .*missing value"),
        ([{"ad_id": "shoes", "daily_budget_micros": float("nan")}], "daily_budget_micros .*missing value"),
        ("ad_id,bid_micros\nshoes,5\nTotal,5\n", "row 3: 'Total' looks like a line of sums"),
        ("ad_id,ends_at\nshoes,01/07/2030\n", "row 2: ends_at .*--date-order"),
        ("ad_id,ends_at\nshoes,45839\n", "count of days"),
        ("ad_id,ends_at\nshoes,1909094400\n", "not a time"),
        ("ad_id,ends_at\nshoes,9999-12-31\n", "leave the cell empty"),
    ],
)
def test_file_is_refused_with_the_row_and_the_cause(plan, content, cause):
    with pytest.raises(InvalidInput, match=cause):
        plan(content)


@pytest.mark.parametrize(
    "content",
    [
        "ad_id,campaign_id\nhats,7\ncaps,007\n",
        [{"ad_id": "hats", "campaign_id": "7"}],
        "ad_id\n120211987654321000\n120211987654322001\n",
        "ad_id,features.area\n1e17,1.5E+10\n",
    ],
)
def test_ids_that_only_resemble_damage_are_loaded(plan, content):
    assert plan(content).added


def test_value_that_the_catalog_already_holds_does_not_block_another_change(plan):
    assert plan("ad_id,bid_micros\nshoes,5\n", [SHOES | {"targeting": {"geo": ["!de"]}}]).changed


@pytest.mark.parametrize(
    ("zone", "start", "end", "flight"),
    [
        ("UTC", "2025-07-01", "2025-07-01", ("2025-07-01T00:00", "2025-07-02T00:00")),
        ("Europe/Berlin", "20250330", "30 March 2025", ("2025-03-29T23:00", "2025-03-30T22:00")),
        ("America/New_York", "7/1/2025", "7/15/2025", ("2025-07-01T04:00", "2025-07-16T04:00")),
        ("America/Havana", "2025-03-09", "2025-11-01", ("2025-03-09T05:00", "2025-11-02T04:00")),
        ("Europe/Berlin", "2025-07-01 09:30", "2025-07-15T00:00Z", ("2025-07-01T07:30", "2025-07-15T00:00")),
    ],
)
def test_date_alone_is_a_whole_day_in_the_zone(saved, zone, start, end, flight):
    [ad] = read_ads(saved(f"ad_id,starts_at,ends_at\na,{start},{end}\n"), zone)
    assert (iso_time(ad.starts_at)[:16], iso_time(ad.ends_at)[:16]) == flight


@pytest.mark.parametrize("time", ["2025-03-30 02:30", "2025-10-26 02:30"])
def test_time_that_the_clocks_skip_or_repeat_is_refused(saved, time):
    with pytest.raises(InvalidInput, match=r"row 2: .*skip or repeat"):
        read_ads(saved(f"ad_id,starts_at\na,{time}\n"), "Europe/Berlin")


def test_typed_cells_give_the_same_ad_as_text(saved, tmp_path):
    row = {"ad_id": 12, "starts_at": datetime(2025, 7, 1, 9), "ends_at": date(2025, 7, 15), "max_impressions": 50.0}
    parquet.write_table(pa.Table.from_pylist([row]), tmp_path / "ads.parquet")
    paths = [tmp_path / "ads.parquet", saved_workbook(tmp_path, ads=[row, row.values()])]
    expected = read_ads(saved(f"{','.join(row)}\n12,2025-07-01T00:00Z,2025-07-15T15:00Z,50\n"))

    assert [read_ads(path, "Asia/Tokyo") for path in paths] == [expected] * 2


def test_warnings_cover_the_ads_that_the_file_does_not_name(plan):
    warnings = plan(
        "ad_id,campaign_id,pricing,bid_micros,daily_budget_micros,targeting.Geo\nShoes,007,cpc,1,9000000,de"
    )
    assert warnings.warnings == [
        "'shoes' and 'Shoes' look alike, and count as two ads.",
        "'geo' and 'Geo' look alike, and count as two targeting keys.",
        "The targeting key 'Geo' has a capital, and will not match a request that sends 'geo'.",
        "The ads of campaign '007' share one daily_budget_micros but state several. The lowest applies: 5,000,000.",
    ]


def test_long_list_of_changes_is_cut_short_and_counted_by_field(plan, capsys):
    catalog = [SHOES | {"ad_id": f"ad{number}"} for number in range(300)]
    rows = "".join(f"ad{number},5,{'' if number == 299 else 5_000_000}\n" for number in range(300))
    print_plan(plan(f"ad_id,bid_micros,daily_budget_micros\n{rows}", catalog))

    assert capsys.readouterr().out.splitlines()[98:] == [
        "changed ad49",
        "  bid_micros: 400000 -> 5",
        "changed 250 more. --json lists them all. In all:",
        "  bid_micros: changed in 300 ads",
        "  daily_budget_micros: cleared in 1 ad",
    ]


def test_change_to_a_long_list_shows_what_differs(plan, capsys):
    sites = [f"site{number}" for number in range(100)]
    print_plan(plan([{"ad_id": "shoes", "placements": [*sites[:-1], "new"]}], [SHOES | {"placements": sites}]))
    assert capsys.readouterr().out.splitlines()[1] == '  placements: adds 1 ["new"], drops 1 ["site99"]'

"""Files past a limit are refused. Some limits are lowered here, to keep the files small."""

import zipfile

import pyarrow as pa
import pytest
from pyarrow import parquet

from stream_bandit import InvalidInput, limits
from stream_bandit.admin.ad_file import read_ads
from stream_bandit.tables import read_table
from tests.tables.workbooks import saved_workbook


def saved(path, content):
    with pa.output_stream(path) as stream:
        stream.write(content)
    return path


@pytest.mark.parametrize(("name", "start", "unit"), [("a.csv.zst", b"ad_id\n", b"a\n"), ("a.json.zst", b"[", b" ")])
def test_small_file_that_expands_hugely(tmp_path, name, start, unit):
    with pytest.raises(InvalidInput, match="1,000 times its size"):
        read_table(saved(tmp_path / name, start + unit * (limits.ANY_EXPANSION_BYTES // len(unit))))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(b'[{"ad_id": ' + b"9" * 5000 + b"}]", "line 1 has a number of more than", id="number"),
        pytest.param(b'{"a": 1}\n{"a": ' + b"9" * 5000 + b"}", "line 2 has a number of more than", id="later number"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="depth"),
        pytest.param(b'{"a": 1}\n{"a": "' + b"x" * 17_000_000, "line 2 is longer than the limit", id="line"),
        pytest.param(b"[" + b"0," * 10_000_001, "Save it as JSON Lines", id="values"),
        pytest.param(b"ad_id\na\n" + b"x" * 4_000_000, "row 3 is longer than the limit", id="row"),
        pytest.param(b"ad_id" + b"," * 20_000, "more than 16,384 columns", id="columns"),
    ],
)
def test_oversized_part_of_a_file(tmp_path, content, cause):
    with pytest.raises(InvalidInput, match=cause):
        list(read_table(saved(tmp_path / "file", content), ["ad_id"]))


def test_endless_blank_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SHEET_ROWS", 100)
    with pytest.raises(InvalidInput, match="100 blank rows"):
        read_ads(saved(tmp_path / "ads.csv", b"ad_id,name\na,b\n" + b" \n" * 101))


def test_more_ads_than_a_catalog_holds(tmp_path):
    parquet.write_table(pa.table({"ad_id": pa.repeat("a", limits.MAX_ADS + 1)}), tmp_path / "ads.parquet")
    for path in (tmp_path / "ads.parquet", saved(tmp_path / "ads.csv", b"ad_id\n" + b"a\n" * (limits.MAX_ADS + 1))):
        with pytest.raises(InvalidInput, match="limit of 1,000,000 rows"):
            read_ads(path)


@pytest.mark.parametrize("name", ["ads.csv", "ads.csv.gz"])
def test_file_of_ads_with_too_many_bytes(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_ADS_FILE_BYTES", 1 << 20)
    with pytest.raises(InvalidInput, match="limit of 1 MiB"):
        read_ads(saved(tmp_path / name, b"ad_id\n" + b"a\n" * 600_000))


def test_workbook_that_unzips_to_too_much(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WORKBOOK_BYTES", 100_000)
    path = saved_workbook(tmp_path, ads=[["ad_id"], ["a"]])
    assert len(read_ads(path)) == 1
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet2.xml", " " * 100_000)
    with pytest.raises(InvalidInput, match="workbook expands"):
        read_ads(path)


@pytest.mark.parametrize("row", [["x" * 30_000], [None] * 5000 + ["x"]], ids=["a shared string", "gaps"])
def test_workbook_whose_cells_hold_more_than_its_bytes(tmp_path, monkeypatch, row):
    monkeypatch.setattr(limits, "MAX_WORKBOOK_BYTES", 100_000)
    with pytest.raises(InvalidInput, match="workbook expands"):
        read_ads(saved_workbook(tmp_path, ads=[["ad_id"], *[row] * 4]))

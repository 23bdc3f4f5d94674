import gzip
import json
import subprocess
import sys

import fastavro
import pyarrow as pa
import pytest
from pyarrow import parquet

from stream_bandit import InvalidInput
from stream_bandit.tables import naming_file, read_records, read_table

ADS = [{"ad_id": "007", "active": "true"}, {"ad_id": "hüte, rot"}]


def saved(tmp_path, content, name="ads.txt"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def records_in(path):
    """Return each record's filled fields."""
    with naming_file(path):
        records = read_records(path, ["ad_id"], most_rows=10, most_bytes=10**6)
    return [{name: value for name, value in record.fields.items() if value is not None} for record in records]


@pytest.mark.parametrize(
    "text",
    [
        'ad_id,active\n007,true\n"hüte, rot",\n',
        '\ufeffad_id,active\r\n007,true\r\n"hüte, rot",',
        " Ad ID ;Active\n 007 ;true\n\n;\n  \nhüte, rot;\n",
        "Our ads, spring, final\n\nad_id\tactive\t\n007\ttrue\t\nhüte, rot\t\t\n",
        "sep=;\nad_id;active\n007;true\nhüte, rot;\n",
        ',ad_id,active\n0,007,true\n1,"hüte, rot",\n',
        json.dumps(ADS),
        json.dumps({"ads": ADS}, indent=2),
        '\ufeff{"Ad ID": "007", "active": "true"}\r\n\r\n{"ad_id": "hüte, rot", "active": null}\r\n',
    ],
)
def test_files_as_people_save_them_give_the_same_records(tmp_path, text):
    path = saved(tmp_path, text)
    assert records_in(path) == ADS
    assert [chunk.columns["ad_id"].to_pylist() for chunk in read_table(path, ["ad_id"])] == [["007", "hüte, rot"]]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("form", ['ad_id\tname\r\na\t"{}"\r\n', '[{{"ad_id": "a", "name": "{}"}}]'])
@pytest.mark.parametrize("name", ["Thé – 5 € off", "é", "<meta charset=windows-1252> Größe"])
def test_each_encoding_gives_the_same_text(tmp_path, encoding, form, name):
    notes = []
    [chunk] = read_table(saved(tmp_path, form.format(name).encode(encoding)), ["ad_id"], note=notes.append)

    assert chunk.batch.to_pylist() == [{"ad_id": "a", "name": name}]
    assert ["Windows-1252" in note for note in notes] == [True] * (encoding == "cp1252")


@pytest.mark.parametrize(("encoding", "megabytes"), [("cp1252", 3), ("utf-8", 18)])
def test_first_accent_may_come_far_down_the_file(tmp_path, encoding, megabytes):
    path = saved(tmp_path, ("ad_id\n" + ("Red shoes " * 100 + "\n") * 1000 * megabytes + "thé\n").encode(encoding))
    assert list(read_table(path, ["ad_id"]))[-1].columns["ad_id"][-1].as_py() == "thé"


def test_program_can_exit_with_a_file_half_read(tmp_path):
    path = saved(tmp_path, ("ad_id\n" + "thé\n" * 8_000_000).encode("utf-16"))
    program = "import pathlib, sys, stream_bandit.tables as t; c = t.read_table(pathlib.Path(sys.argv[1])); next(c)"
    assert subprocess.run([sys.executable, "-c", program, path], timeout=120).returncode == 0


def test_plain_ascii_gets_no_note_about_its_encoding(tmp_path):
    notes = []
    list(read_table(saved(tmp_path, "ad_id,name\nshoes,Red shoes on sale\nhats,Summer hats\n"), note=notes.append))
    assert notes == []


def test_first_row_may_hold_a_long_list(tmp_path):
    sites = "|".join(f"site-{number}.example" for number in range(10_000))
    [chunk] = read_table(saved(tmp_path, f"ad_id,sites\na,{sites}\n"), ["ad_id"])
    assert chunk.batch.to_pylist() == [{"ad_id": "a", "sites": sites}]


def test_binary_and_compressed_formats_give_the_same_records(tmp_path):
    parquet.write_table(pa.Table.from_pylist(ADS), tmp_path / "ads.parquet")
    fields = [{"name": "ad_id", "type": "string"}, {"name": "active", "type": ["null", "string"], "default": None}]
    with (tmp_path / "ads.avro").open("wb") as file:
        fastavro.writer(file, {"type": "record", "name": "Ad", "fields": fields}, ADS)
    saved(tmp_path, gzip.compress("ad_id;active\n007;true\nhüte, rot;\n".encode()), "ads.csv.gz")

    assert [records_in(path) for path in tmp_path.iterdir()] == [ADS] * 3


def test_rows_are_numbered_as_a_spreadsheet_shows_them(tmp_path):
    path = saved(tmp_path, 'Title\n\nad_id,note\na,"two\nlines"\n \n\nb,\n' + "c,x\n" * 300_000)
    numbers = [number for chunk in read_table(path, ["ad_id"]) for number in chunk.numbers.tolist()]
    assert numbers == [4, *range(7, 300_008)]


@pytest.mark.parametrize("text", ["", "\n\n", "ad_id,active", "ad_id\n", "[]"])
def test_a_file_with_no_rows_has_no_records(tmp_path, text):
    assert records_in(saved(tmp_path, text)) == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("ad_id,active\na,true\nb,true,extra\n", "row 3 has 3 cells"),
        ("ad_id,active\na,true\nb", "row 3 has 1 cells"),
        ('ad_id,note\na,"new\nb,old\n', "row 2 opens a quote"),
        ("ad_id,Ad ID\na,b\n", "2 columns are named 'ad_id'"),
        ("ad_id\n広告、日本語\n".encode("shift_jis"), "Save it as UTF-8"),
        (b"\xd0\xcf\x11\xe0", "Save it as .xlsx"),
        ('{"ad_id": "a"}\n{"ad_id": \n', "line 2 is not JSON"),
        ('[{"ad_id": "a"}, 3]', "record 2 is not an object"),
        (b"Obj\x01\x02", "damaged"),
        (b"PAR1 and no more", "Parquet"),
        (b"PK\x03\x04", "Save the sheet as CSV"),
    ],
)
def test_an_unusable_file_is_named_with_the_cause(tmp_path, content, cause):
    with pytest.raises(InvalidInput, match=f"ads.txt: .*{cause}"):
        records_in(saved(tmp_path, content))


def test_a_key_keeps_its_case_unless_the_whole_title_is_in_capitals(tmp_path):
    path = tmp_path / "ads.csv"
    path.write_text("AD_ID,TARGETING.GEO,targeting.OS,Targeting.deviceType\nshoes,de,ios,phone\n")

    [record] = records_in(path)

    assert list(record) == ["ad_id", "targeting.geo", "targeting.OS", "targeting.deviceType"]

from datetime import date, datetime

import pytest

from stream_bandit import InvalidInput
from stream_bandit.tables import read_table, refuse_damaged_ids
from tests.tables.workbooks import saved_workbook

ADS = [["Ad ID", "name"], ["shoes", "Thé – 5 € off"]]


def rows_of(path, **options):
    return [row for chunk in read_table(path, ["ad_id"], **options) for row in chunk.batch.to_pylist()]


def test_cells_become_the_text_that_a_csv_file_would_hold(tmp_path):
    texts = {
        " 007 ": "007",
        400000.0: "400000",
        0.1 + 0.2: "0.3",
        999_999_999_999_999: "999999999999999",
        (1067, "00000"): "01067",
        (2500000, "#,##0.00"): "2500000",
        True: "true",
        "two_x000D_\nlines": "two\r\nlines",
        date(2025, 7, 1): "2025-07-01",
        (datetime(2025, 7, 1), "[$-th-TH]dd/mm/yyyy"): "2025-07-01",
        (datetime(2025, 7, 1), "m/d/yy h:mm"): "2025-07-01T00:00:00",
        (datetime(2025, 7, 1, 9, 30), "m/d/yy"): "2025-07-01T09:30:00",
    }
    path = saved_workbook(tmp_path, ads=[["ad_id"], *([cell] for cell in texts)])
    assert [row["ad_id"] for row in rows_of(path)] == list(texts.values())


def test_table_is_found_below_a_title_and_keeps_its_row_numbers(tmp_path):
    path = saved_workbook(tmp_path, ads=[["Spring plan"], [], [None, "ad_id", "name"], [None, "a"], [], [1, "b", "B"]])
    [chunk] = read_table(path, ["ad_id"])

    assert chunk.batch.to_pylist() == [{"ad_id": "a", "name": None}, {"ad_id": "b", "name": "B"}]
    assert chunk.numbers.tolist() == [4, 6]


def test_visible_sheet_with_the_expected_columns_is_read_and_named(tmp_path):
    notes = []
    path = saved_workbook(tmp_path, cover=[["Plan", "2025"]], hidden_old=[["ad_id"], ["old"]], ads=ADS, empty=[])

    assert rows_of(path, note=notes.append) == [{"Ad ID": "shoes", "name": "Thé – 5 € off"}]
    assert notes == ["Only the sheet 'ads' was read."]


def test_cell_that_is_merged_over_rows_belongs_to_each(tmp_path):
    rows = [["Plan"], ["ad_id", "campaign_id"], ["a", "summer"], ["b"], ["c"]]
    path = saved_workbook(tmp_path, merged=["A1:B1", "B3:B4"], ads=rows)
    assert [row["campaign_id"] for row in rows_of(path)] == ["summer", "summer", None]


def test_formula_that_was_never_calculated_is_not_taken_for_an_empty_cell(tmp_path):
    with pytest.raises(InvalidInput, match=r"formula in B2 .* no stored result"):
        rows_of(saved_workbook(tmp_path, ads=[["ad_id", "max_impressions"], ["a", "=2*500"]]))


def test_two_sheets_that_fit_are_refused(tmp_path):
    with pytest.raises(InvalidInput, match="'june' and 'july'"):
        rows_of(saved_workbook(tmp_path, june=ADS, july=ADS))


@pytest.mark.parametrize(("cell", "cause"), [(1_202_110_000_000_123, "lost digits"), ("#N/A", "spreadsheet's error")])
def test_damaged_id_is_refused_with_its_row(tmp_path, cell, cause):
    [chunk] = read_table(saved_workbook(tmp_path, ads=[["ad_id"], ["1202110000000123"], ["1e17"], [cell]]), ["ad_id"])
    with pytest.raises(InvalidInput, match=f"row 4: ad_id .*{cause}"):
        refuse_damaged_ids(chunk, "ad_id")

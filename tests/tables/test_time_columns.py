from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest

from stream_bandit import InvalidInput
from stream_bandit.tables import Chunk, TimeColumns

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# Only the last of these shows whether the day or the month comes first.
MOMENTS = [datetime(2025, 7, day, hour, tzinfo=UTC) for day, hour in ((1, 0), (2, 9), (3, 12), (15, 14))]


def read(cells, order=None):
    """Read a column in chunks of two rows, and return it as datetimes."""
    batch = pa.record_batch({"time": cells})
    chunks = [
        Chunk(batch[at : at + 2], np.arange(len(batch))[at : at + 2] + 2, "row") for at in range(0, len(batch), 2)
    ]
    columns = TimeColumns(["time"], lambda: chunks, order)
    micros = [value for chunk in chunks for value in columns.microseconds(chunk, "time").to_pylist()]
    return [None if value is None else EPOCH + timedelta(microseconds=value) for value in micros]


@pytest.mark.parametrize(
    "form",
    [
        *("%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%Y%m%d%H.0", "%Y%m%dT%H%M%SZ", "%Y.%m.%d %H:%M:%S"),
        *("%d/%m/%Y %H:%M:%S", "%m/%d/%Y %H:%M:%S", "%d.%m.%Y %H:%M", "%m/%d/%y %I:%M %p", "%d-%m-%Y %H:%M:%S.000 UTC"),
        *("%d-%b-%y %H:%M", "%B %d, %Y, %I%p", "%a, %d %b %Y %H:%M:%S GMT", "%Y-%m-%d %H:%M:%S +0000"),
    ],
)
def test_each_way_to_write_a_time_gives_the_same_times(form):
    assert read([None, *(moment.strftime(form) for moment in MOMENTS)]) == [None, *MOMENTS]


@pytest.mark.parametrize("kind", [str, int, float])
def test_dates_in_digits_may_be_text_or_numbers(kind):
    assert read([kind(f"{moment:%Y%m%d%H%M%S}") for moment in MOMENTS]) == MOMENTS
    assert read([kind("20250701")]) == MOMENTS[:1]


@pytest.mark.parametrize(
    ("numbers", "unit"), [([0, 5, 20250701], "milliseconds"), ([2025070099, 2025070070], "seconds")]
)
def test_counts_that_pass_through_dates_stay_counts(numbers, unit):
    assert read(list(map(str, numbers))) == [EPOCH + timedelta(**{unit: number}) for number in numbers]


def test_order_may_be_given():
    assert read(["01/07/2025"], "dmy") == read(["7/1/25"], "mdy") == MOMENTS[:1]


@pytest.mark.parametrize(
    ("cells", "order", "cause"),
    [
        (["01/01/2025", "01/07/2025"], None, "row 3: time is '01/07/2025', .*--date-order dmy or mdy"),
        (["01/07/2025 09:30:00"], None, "row 2: .*--date-order dmy or mdy"),
        (["25/07/01", "25/07/02"], None, "row 2: .*--date-order"),
        (["15/07/2025", "1/7/2025", "07/16/2025"], None, "row 4: .*'15/07/2025' in the same file puts the day first"),
        (["15/07/2025"], "mdy", "row 2: .*--date-order mdy puts the month first"),
        (["20250701", "20250702", "20251301"], None, "row 4: .*not a date such as 20250701"),
        (["20250701", "20250702", "17"], None, "row 4: .*not a date such as 20250701"),
        *[([cell], None, "row 2: .*not a time") for cell in ("31/02/2025", "1 Jul 2025 13:00 PM", "1 Jul 2025 9.30")],
        (["2025-07-01-05:00"], None, "row 2: .*not a time"),
    ],
)
def test_unclear_column_is_refused_with_a_row_and_the_fix(cells, order, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(cells, order)

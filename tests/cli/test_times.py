"""Every flag that takes a time reads it by the same rules."""

import pytest

from stream_bandit import InvalidInput
from stream_bandit.backtest.api import period_of
from stream_bandit.cli.options import past_time, request_time

JULY_1 = 1_751_328_000_000
HALF_PAST_NINE = JULY_1 + 34_200_000
NOW = JULY_1 + 86_400_000
EXACT = ["2025-07-01T09:30:00Z", " 2025-07-01T11:30+02:00", "2025/07/01 09:30 UTC", str(HALF_PAST_NINE)]
NO_OFFSET = {
    **dict.fromkeys(["2025-07-01", "20250701"], JULY_1),
    "2025070114": JULY_1 + 14 * 3_600_000,
    "30/06/2025": JULY_1 - 86_400_000,
    **dict.fromkeys(["2025-07-01 09:30", "202507010930", "20250701093000"], HALF_PAST_NINE),
}
OTHER_UNITS = [str(HALF_PAST_NINE // 1000), str(HALF_PAST_NINE * 1000), str(HALF_PAST_NINE * 10**6)]


@pytest.mark.parametrize(
    "text, meant", [*NO_OFFSET.items(), *dict.fromkeys(EXACT + OTHER_UNITS, HALF_PAST_NINE).items()]
)
def test_backtest_and_rollback_read_a_time_alike(text, meant):
    assert period_of(text, None).start == past_time("--to", text, NOW) == meant


@pytest.mark.parametrize("text", ["noon", "", "01/07/2025", "20251301", "45123.5", "1.75E+12", "1e999", "1.2.3"])
def test_unclear_time_is_refused_with_its_flag(text):
    with pytest.raises(InvalidInput, match=r"--from: .* is not a time"):
        period_of(text, None)
    with pytest.raises(InvalidInput, match=r"--since: .* is not a time"):
        past_time("--since", text, NOW)


def test_small_number_is_milliseconds_only_where_a_log_may_count_from_zero():
    assert period_of("0", "15") == (0, 15)
    with pytest.raises(InvalidInput, match="not a time"):
        past_time("--since", "15", NOW)


@pytest.mark.parametrize("text, ms", [("90s", 90_000), ("15m", 900_000), ("2 h ago", 7_200_000), ("1d", 86_400_000)])
def test_time_may_be_how_long_ago(text, ms):
    assert past_time("--to", text, NOW) == request_time("--at", text, NOW) == NOW - ms


@pytest.mark.parametrize("text", EXACT)
def test_sample_request_takes_an_exact_time(text):
    assert request_time("--at", text, NOW) == HALF_PAST_NINE


@pytest.mark.parametrize("text", [*NO_OFFSET, *OTHER_UNITS])
def test_sample_request_guesses_neither_offset_nor_unit(text):
    with pytest.raises(InvalidInput, match="offset"):
        request_time("--at", text, NOW)

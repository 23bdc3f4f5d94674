"""Reads and writes times. Every flag, ad and log file has its times read by the rules here.

This module reads no clock, so the engine may use it.
"""

import re
from datetime import UTC, datetime, timedelta
from typing import Literal

import numpy as np

from stream_bandit.columns.kernel import Array

# Smaller numbers fall before 2001 in every unit, so their size does not reveal which unit they are in.
_SMALLEST_EPOCH_SECONDS = 10**9
_SMALLEST_EPOCH_MS = 10**11
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNIT_MS = {"s": 1_000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_HOW_LONG_AGO = re.compile(r"(\d{1,9}) ?([smhd])(?: ago)?")
_NUMBER = re.compile(r"[\d.]+([eE]\+?\d+)?")
# 20250701, 202507010930 or 20250701093000. As epoch times these would fall in the 1970s or after 2500.
_DATE_IN_DIGITS = re.compile(r"((?:19|20)\d{6})(\d{4}|\d{6})?")


def parse_time(
    value: str | datetime,
    missing_offset: Literal["utc", "refuse"],
    now_ms: int | None = None,
    allow_small_numbers: bool = False,
) -> int:
    """Return a time in epoch milliseconds, or raise ValueError.

    Text may be ISO 8601, a number since the epoch or, if `now_ms` is given, how long ago: 90s, 15m, 2h or 1d.
    A caller that refuses a missing offset wants nothing guessed, so its numbers must be milliseconds too.
    With `allow_small_numbers`, a whole number under 10⁹ is milliseconds, as it is in a log file.
    """
    if isinstance(value, datetime):
        return _micros_of_datetime(value, missing_offset) // 1000
    text = value.strip()
    if now_ms is not None and (ago := _HOW_LONG_AGO.fullmatch(text)):
        return now_ms - int(ago[1]) * _UNIT_MS[ago[2]]
    if digits := _DATE_IN_DIGITS.fullmatch(text):
        return _micros_of_iso(f"{digits[1]}T{digits[2] or '00'}", missing_offset) // 1000
    if not _NUMBER.fullmatch(text):
        return _micros_of_iso(text, missing_offset) // 1000
    if missing_offset == "refuse":
        if int(text) < _SMALLEST_EPOCH_MS:
            raise ValueError("the number is too small to be epoch milliseconds")
        return int(text)
    if float(text) < _SMALLEST_EPOCH_SECONDS and not allow_small_numbers:
        raise ValueError("the number has no unit")
    return _micros_of_number(text) // 1000


def parse_cell(text: str) -> int:
    """Return a time from a log file's cell in epoch microseconds, or raise ValueError. A missing offset is UTC.

    Digits are always a number here, because a log's times may count up from zero through values like 20250701.
    """
    return _micros_of_number(text) if _NUMBER.fullmatch(text) else _micros_of_iso(text, "utc")


def micros_per_unit(numbers: Array) -> Array:
    """Return the unit of each number since the epoch, in microseconds.

    Since 2001, times in seconds, milliseconds, microseconds and nanoseconds do not overlap in size.
    Numbers that are too small for any of those are milliseconds.
    """
    starts = [_SMALLEST_EPOCH_SECONDS, _SMALLEST_EPOCH_MS, 1e14, 1e17]
    units: Array = np.array([1e3, 1e6, 1e3, 1, 1e-3])[np.searchsorted(starts, numbers, "right")]
    return units


def looks_like_seconds(number: float) -> bool:
    """Whether a number is far likelier to be epoch seconds than milliseconds, which would put it before 1974."""
    return _SMALLEST_EPOCH_SECONDS <= number < _SMALLEST_EPOCH_MS


def iso_time(epoch_ms: int) -> str:
    """Return a time as ISO 8601 in UTC, such as 2025-07-01T09:30:00.000Z."""
    moment = _EPOCH + timedelta(milliseconds=epoch_ms)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _micros_of_number(text: str) -> int:
    number = float(text)
    # Spreadsheets write a time as a count of days, such as 45123.5, and shorten a long number to 1.75E+12.
    is_day_count = number < _SMALLEST_EPOCH_SECONDS and not number.is_integer()
    if is_day_count or re.fullmatch(r"[\d.]{,8}[eE].*", text) or number > 9e18:
        raise ValueError("the unit is unknown")
    return round(number * float(micros_per_unit(np.array(number))))


def _micros_of_iso(text: str, missing_offset: str) -> int:
    moment = datetime.fromisoformat(re.sub(r"\s*(UTC|GMT|z)$", "Z", text.replace("/", "-")))
    return _micros_of_datetime(moment, missing_offset)


def _micros_of_datetime(moment: datetime, missing_offset: str) -> int:
    if moment.utcoffset() is None:
        if missing_offset == "refuse":
            raise ValueError("the offset is missing")
        moment = moment.replace(tzinfo=UTC)
    return (moment - _EPOCH) // timedelta(microseconds=1)

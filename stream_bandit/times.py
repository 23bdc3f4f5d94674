"""Reads and writes times. Every flag, ad and log file has its times read by the rules here.

This module reads no clock, so the engine may use it.
"""

import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from typing import Literal

import numpy as np

from stream_bandit.columns.kernel import Array

DateOrder = Literal["dmy", "mdy"]

# Smaller numbers fall before 2001 in every unit, so their size does not reveal which unit they are in.
_SMALLEST_EPOCH_SECONDS = 10**9
_SMALLEST_EPOCH_MS = 10**11
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNIT_MS = {"s": 1_000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_HOW_LONG_AGO = re.compile(r"(\d{1,9}) ?([smhd])(?: ago)?")
_NUMBER = re.compile(r"\d+(\.\d*)?([eE]\+?\d+)?")
# 20250701, 2025070109, 202507010930 or 20250701093000. As epoch times these fall in the 1970s, or after 2033.
_DATE_IN_DIGITS = re.compile(r"(19\d{6}(?!\d\d$)|20\d{6})((?:\d\d){0,3})(?:\.0+)?")
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_YEAR = r"(?P<year>\d{4}|\d\d)"
_DAY_AND_MONTH = re.compile(rf"(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.]{_YEAR}\b")
_DATE_FORMS = (
    re.compile(r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)"),
    re.compile(rf"(?P<day>\d\d?)\.?[- ](?P<month>[a-z]{{3,9}})\.?,?[- ]{_YEAR}"),
    re.compile(rf"(?P<month>[a-z]{{3,9}})\.? (?P<day>\d\d?),? {_YEAR}"),
)
_DATE_AND_CLOCK = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<date>\S+?|\S+ \S+ \d+)"
    r"(?:(?:t|,? )(?P<hour>\d\d|\d(?!\d))(?P<rest>[\d:.,]*) ?(?P<half>[ap]m)? ?(?P<offset>z|utc|gmt|[-+][\d:]+)?)?"
)


class UnclearTime(ValueError):
    """Text that is a time, but could be more than one. The message continues a sentence that quotes the text."""


def parse_time(
    value: str | datetime,
    missing_offset: Literal["utc", "refuse"],
    now_ms: int | None = None,
    allow_small_numbers: bool = False,
) -> int:
    """Return a time in epoch milliseconds, or raise ValueError.

    Text may be a date and time, a number since the epoch or, if `now_ms` is given, how long ago: 90s, 15m, 2h or 1d.
    A caller that refuses a missing offset wants nothing guessed, so its numbers must be milliseconds too.
    With `allow_small_numbers`, a whole number under 10⁹ is milliseconds, as it is in a log file.
    """
    if isinstance(value, datetime):
        return _micros_of_date(value, missing_offset) // 1000
    text = value.strip()
    if now_ms is not None and (ago := _HOW_LONG_AGO.fullmatch(text)):
        return now_ms - int(ago[1]) * _UNIT_MS[ago[2]]
    if written := parse_date(text):
        return _micros_of_date(written, missing_offset) // 1000
    if missing_offset == "refuse":
        if int(text) < _SMALLEST_EPOCH_MS:
            raise ValueError("the number is too small to be epoch milliseconds")
        return int(text)
    if float(text) < _SMALLEST_EPOCH_SECONDS and not allow_small_numbers:
        raise ValueError("the number has no unit")
    return _micros_of_number(text) // 1000


def parse_cell(text: str, order: DateOrder | None = None, dates_in_digits: bool = False) -> int:
    """Return a time from a log file's cell in epoch microseconds, or raise ValueError. A missing offset is UTC.

    A log's times may count up from zero through values like 20250701, so the caller says what its column holds.
    """
    if not dates_in_digits and _NUMBER.fullmatch(text):
        return _micros_of_number(text)
    if written := parse_date(text, order):
        return _micros_of_date(written, "utc")
    raise ValueError("the number is not a date, as the rest of its column is")


def parse_date(text: str, order: DateOrder | None = None) -> date | datetime | None:
    """Return a date, with its time and offset if it has them, or None for a number. Otherwise raise ValueError.

    Without `order`, a date such as 01/07/2025 raises UnclearTime.
    """
    if digits := _DATE_IN_DIGITS.fullmatch(text):
        day = date.fromisoformat(digits[1])
        return datetime.combine(day, time.fromisoformat(digits[2])) if digits[2] else day
    if _NUMBER.fullmatch(text):
        return None
    if len(text) > 64 or not (parts := _DATE_AND_CLOCK.fullmatch(" ".join(text.lower().split()))):
        raise ValueError("this is not a date")
    day = _day(parts["date"], order)
    if not parts["hour"]:
        return day
    hour = int(parts["hour"])
    if parts["half"]:
        if not 1 <= hour <= 12:
            raise ValueError("the hour is not on a 12-hour clock")
        hour = hour % 12 + 12 * (parts["half"] == "pm")
    if parts["rest"].startswith((".", ",")):
        raise ValueError("9.30 may be half past nine, or a fraction of an hour")
    offset = "Z" if (parts["offset"] or "").isalpha() else parts["offset"] or ""
    return datetime.combine(day, time.fromisoformat(f"{hour:02}{parts['rest']}{offset}"))


def is_date_in_digits(text: str) -> bool:
    """Whether text is a real date written as 20250701, with or without hours, minutes and seconds after it."""
    try:
        return bool(_DATE_IN_DIGITS.fullmatch(text) and parse_date(text))
    except ValueError:
        return False


def needs_order(text: str) -> bool:
    """Whether text starts with a date whose day and month are both numbers, before the year."""
    return bool(_DAY_AND_MONTH.match(text))


def order_shown_by(text: str) -> DateOrder | None:
    """Return the order that a date such as 15/07/2025 must be in, or None if the text does not settle it."""
    if not (parts := _DAY_AND_MONTH.match(text)):
        return None
    first, second = int(parts["first"]), int(parts["second"])
    if first <= 12 < second:
        return "mdy"
    # 25/07/01 may start with its year.
    return "dmy" if second <= 12 < first and len(parts["year"]) == 4 else None


def local_time(written: date | datetime, zone: tzinfo, end_of_day: bool) -> int:
    """Return a time that has no offset in epoch milliseconds, as the clocks of a zone show it.

    A date alone is the start of that day or, with `end_of_day`, the start of the next.
    """
    if not isinstance(written, datetime):
        # Where the clocks change at midnight, this is still the day's first instant.
        return parse_time(datetime.combine(written + timedelta(days=end_of_day), time(), zone), "refuse")
    moment = written.replace(tzinfo=zone)
    if moment.utcoffset() != moment.replace(fold=1).utcoffset():
        raise UnclearTime(f"which the clocks of {zone} skip or repeat. Add an offset, as in 2025-07-01T09:30+02:00")
    return parse_time(moment, "refuse")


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


@lru_cache(maxsize=4096)
def _day(text: str, order: DateOrder | None) -> date:
    if parts := _DAY_AND_MONTH.fullmatch(text):
        order = order or order_shown_by(text)
        if order is None and int(parts["first"]) != int(parts["second"]):
            raise UnclearTime("which is ambiguous: its day or its month may come first")
        day, month = parts.group("second", "first") if order == "mdy" else parts.group("first", "second")
    elif parts := next(filter(None, (form.fullmatch(text) for form in _DATE_FORMS)), None):
        day, month = parts.group("day", "month")
    else:
        return date.fromisoformat(text.upper())
    named = [number for number, name in enumerate(_MONTHS, 1) if name.startswith(month)]
    year = int(parts["year"]) + (2000 if len(parts["year"]) == 2 else 0)
    return date(year, named[0] if named else int(month), int(day))


def _micros_of_number(text: str) -> int:
    number = float(text)
    # Spreadsheets write a time as a count of days, such as 45123.5, and shorten a long number to 1.75E+12.
    is_day_count = number < _SMALLEST_EPOCH_SECONDS and not number.is_integer()
    if is_day_count or re.fullmatch(r"[\d.]{,8}[eE].*", text) or number > 9e18:
        raise ValueError("the unit is unknown")
    return round(number * float(micros_per_unit(np.array(number))))


def _micros_of_date(written: date | datetime, missing_offset: str) -> int:
    moment = written if isinstance(written, datetime) else datetime.combine(written, time())
    if moment.utcoffset() is None:
        if missing_offset == "refuse":
            raise ValueError("the offset is missing")
        moment = moment.replace(tzinfo=UTC)
    return (moment - _EPOCH) // timedelta(microseconds=1)

"""An ad's `schedule`: the parts of the week in which it may run, such as "mon-fri 09:00-17:00".

A time of the week is counted in minutes since Monday 00:00, as the clock on the wall shows it.
"""

import re
from functools import lru_cache

DAY_MINUTES = 24 * 60
WEEK_MINUTES = 7 * DAY_MINUTES

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_ENTRY = re.compile(r"(?P<days>[a-z][a-z,-]*)? ?(?:(?P<start>\d\d?:\d\d)-(?P<end>\d\d?:\d\d))?", re.ASCII)
_FORM = (
    'must be days, hours on a 24-hour clock, or both, such as "mon-fri 09:00-17:00", "sat,sun" or "22:00-06:00". '
    "Separate several with |. The time zone is the deployment's"
)


@lru_cache(maxsize=4096)
def spans_of(entry: str) -> tuple[tuple[int, int], ...]:
    """Return an entry's spans as minutes of the week, each from its start up to but not including its end.

    Hours that pass midnight belong to the day on which they start. Raises ValueError, naming the fault.
    """
    # Word processors and spreadsheets turn a hyphen between spaces into an en dash.
    text = re.sub(r" ?([,-]) ?", r"\1", " ".join(entry.lower().replace("\N{EN DASH}", "-").split()))
    if not text or not (parts := _ENTRY.fullmatch(text)):
        raise ValueError(f"{entry!r} {_FORM}")
    start, end = _hours(parts["start"], parts["end"]) if parts["start"] else (0, DAY_MINUTES)
    spans = []
    for day in _days(parts["days"]) if parts["days"] else range(7):
        first, last = day * DAY_MINUTES + start, day * DAY_MINUTES + end
        spans.append((first, min(last, WEEK_MINUTES)))
        if last > WEEK_MINUTES:
            spans.append((0, last - WEEK_MINUTES))
    return tuple(spans)


def _days(text: str) -> list[int]:
    days = set()
    for item in text.split(","):
        first_name, is_range, last_name = item.partition("-")
        first = _day(first_name)
        last = _day(last_name) if is_range else first
        if is_range and first == last:
            raise ValueError(f"{item!r} could be one day or the whole week: write {first_name} or mon-sun")
        days |= {(first + step) % 7 for step in range((last - first) % 7 + 1)}
    return sorted(days)


def _day(name: str) -> int:
    for number, day in enumerate(_DAYS):
        if len(name) >= 3 and day.startswith(name):
            return number
    raise ValueError(f"{name!r} is not a day: use mon, tue, wed, thu, fri, sat or sun, or a range such as mon-fri")


def _hours(start_text: str, end_text: str) -> tuple[int, int]:
    """Return minutes since the midnight before the start, so that an overnight span ends after 24:00."""
    start, end = _minute(start_text), _minute(end_text)
    if start == DAY_MINUTES:
        raise ValueError("hours cannot start at 24:00: write 00:00, on the next day")
    if start == end:
        raise ValueError(f"{start_text}-{end_text} could be no time or a whole day: for a whole day write 00:00-24:00")
    if 0 < end < start < 13 * 60 and len(end_text) < len("00:00"):
        afternoon = f"{end // 60 + 12}{end_text[-3:]}"
        raise ValueError(f"{end_text} could be {afternoon}, or 0{end_text} on the next day: write one of those")
    return start, end if end > start else end + DAY_MINUTES


def _minute(text: str) -> int:
    hour, minute = map(int, text.split(":"))
    if minute > 59 or hour * 60 + minute > DAY_MINUTES:
        raise ValueError(f"{text} is not a time of day: use 00:00 to 24:00")
    return hour * 60 + minute

"""How rule fields may be written. A spelling with more than one meaning is refused, not guessed at."""

import json
import re
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from stream_bandit.engine.rules.days import YEAR_9000

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_AMBIGUOUS = "is ambiguous: give a date, time and offset, such as 2025-07-01T00:00:00Z, or epoch milliseconds"


def _instant(value: Any) -> Any:
    if isinstance(value, str):
        text = value.strip()
        if text.isdecimal() and int(text) >= 10**11:
            return int(text)
        try:
            value = datetime.fromisoformat(text)
        except ValueError:
            raise ValueError(_AMBIGUOUS) from None
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return (value - _EPOCH) // timedelta(milliseconds=1)
    # As milliseconds these numbers fall before 1974. They are far likelier to be seconds.
    if isinstance(value, date | bool) or (isinstance(value, int | float) and 10**9 <= value < 10**11):
        raise ValueError(_AMBIGUOUS)
    return value


def _whole(value: Any) -> Any:
    # 400.000 may be four hundred thousand, and a spreadsheet's 4.12E+11 has lost digits.
    if isinstance(value, bool) or (isinstance(value, str) and not re.fullmatch(r"\s*[-+]?\d+(\.00?)?\s*", value)):
        raise ValueError("must be a whole number in plain digits, such as 400000")
    return value


def from_json(value: Any) -> Any:
    """A list or map that was written as JSON in one cell. Anything else is left as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError("is not valid JSON") from None
    return value


def as_list(value: Any) -> Any:
    value = from_json(value)
    if not isinstance(value, str):
        return value
    if "," in value or ";" in value:
        raise ValueError('is ambiguous: separate values with |, or write a JSON list such as ["a", "b"]')
    return [item.strip() for item in value.split("|")]


def lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Instant = Annotated[int, Field(ge=0, le=YEAR_9000), BeforeValidator(_instant)]
# A thousand times the most must fit in 64 bits, since prices are kept in thousandths of a micro.
Amount = Annotated[int, Field(ge=0, le=9 * 10**15), BeforeValidator(_whole)]

"""Reads a file of ads as edits: what each row says about one ad, checked as far as it can be without the catalog."""

import difflib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date, datetime
from functools import cache
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import ValidationError

from stream_bandit import limits
from stream_bandit.engine import Ad, parse_ad, parse_new_ad
from stream_bandit.errors import InvalidInput
from stream_bandit.tables import FileDateOrder, Note, Record, damage_to, ignore_note, naming_file, read_records
from stream_bandit.times import DateOrder, UnclearTime, local_time, parse_date, parse_time

MAP_FIELDS = ("features", "targeting", "targeting_not")
FLIGHT_FIELDS = ("starts_at", "ends_at")
ID_FIELDS = ("ad_id", "campaign_id", "advertiser_id")
_MATCHED_FIELDS = frozenset(("placements", "targeting", "targeting_not"))
# Programs write these for a missing value. As a campaign's id, one would join unrelated ads under one budget.
_NO_VALUE = frozenset(("null", "nan", "n/a", "\\n"))
_DAY_COUNT = re.compile(r"[3-7]\d{4}([.,]\d+)?")
_NOT_A_TIME = (
    "which is not a time. Write a date such as 2025-07-01, a time such as 2025-07-01T09:30Z, or epoch milliseconds"
)


@dataclass(frozen=True, slots=True)
class Edit:
    """One row of the file."""

    unit: str  # What `number` counts, such as "row".
    number: int
    ad_id: str
    # By field, or by one key of a map, as in targeting.geo. None clears. A whole map comes before any of its keys.
    values: dict[str, Any]
    alone: Ad | None  # The ad that this row describes, or None if it needs fields from the catalog to be valid.

    def applied_to(self, old: Ad | None) -> Ad:
        """Return the ad with this row's fields changed. Without an old ad, the others have their defaults."""
        if old is None and self.alone is not None:
            return self.alone
        record = _merged(old.record() if old else {}, self.values)
        # A value that the catalog has already is not a reason to refuse a change to the bid.
        is_matching_changed = any(name.partition(".")[0] in _MATCHED_FIELDS for name in self.values)
        try:
            return parse_new_ad(record) if is_matching_changed else parse_ad(record)
        except InvalidInput as error:
            kept = f"with the fields that {self.ad_id!r} keeps from the catalog: " if old else ""
            raise self.refusal(f"{kept}{error}") from None

    def refusal(self, cause: str) -> InvalidInput:
        return InvalidInput(f"{self.unit} {self.number}: {cause}")


def read_edits(path: Path, timezone: Callable[[], str], date_order: DateOrder | None, note: Note) -> list[Edit]:
    """Return a file's rows, or raise an error that names the first bad one. Call this within `naming_file(path)`.

    `timezone` is called once at most, if the file has a date or time with no offset.
    """
    records = read_records(path, ["ad_id"], limits.MAX_ADS, limits.MAX_ADS_FILE_BYTES, note)
    _check_columns(records)
    flights = _Flights(records, timezone, date_order)
    edits: dict[str, Edit] = {}
    for record in records:
        try:
            edit = _edit_in(record, flights)
            if edit and (first := edits.setdefault(edit.ad_id, edit)) is not edit:
                raise InvalidInput(f"the ad {edit.ad_id!r} is also in {first.unit} {first.number}. Keep one of them")
        except InvalidInput as error:
            raise InvalidInput(f"{record.unit} {record.number}: {error}") from None
    if not edits:
        raise InvalidInput("it holds no ads. It needs an ad_id column, and a row for each ad.")
    return list(edits.values())


def read_ads(
    path: Path, timezone: str = "UTC", date_order: DateOrder | None = None, note: Note = ignore_note
) -> list[Ad]:
    """Return the ads of a file in which each row is a whole ad."""
    with naming_file(path):
        return [edit.applied_to(None) for edit in read_edits(path, lambda: timezone, date_order, note)]


class _Flights:
    """Reads starts_at and ends_at. A date alone is a whole day, so the end date is included."""

    def __init__(self, records: list[Record], timezone: Callable[[], str], date_order: DateOrder | None) -> None:
        self._zone = cache(lambda: ZoneInfo(timezone()))
        self._order = FileDateOrder(
            lambda: (str(record.fields.get(name)).strip() for record in records for name in FLIGHT_FIELDS), date_order
        )
        self._of_text = cache(self._time)

    def time(self, name: str, value: Any) -> Any:
        """Return a cell in epoch milliseconds. One that is neither text, a date nor a number is left for `Ad`."""
        return self._of_text(name, value) if isinstance(value, str | date) or type(value) is int else value

    def _time(self, name: str, value: str | date | int) -> int:
        try:
            written = value if isinstance(value, date) else self._order.parse(str(value).strip(), parse_date)
            if written is None:
                return value if isinstance(value, int) else parse_time(str(value), "refuse")
            if isinstance(written, datetime) and written.tzinfo:
                return parse_time(written, "refuse")
        except ValueError as error:
            cause = str(error) if isinstance(error, InvalidInput) else _NOT_A_TIME
            if _DAY_COUNT.fullmatch(str(value)):
                cause = "which looks like a spreadsheet's count of days. Format the column as dates"
            raise InvalidInput(f"{name} is {str(value)[:60]!r}, {cause}") from None
        if written.year > 8000:
            raise InvalidInput(f"{name} is {str(value)!r}, which is too far ahead. For no limit, leave the cell empty")
        try:
            return local_time(written, self._zone(), end_of_day=name == "ends_at")
        except UnclearTime as error:
            raise InvalidInput(f"{name} is {str(value)!r}, {error}") from None


def _edit_in(record: Record, flights: _Flights) -> Edit | None:
    """Return a record as an edit, or None if it is empty."""
    if all(value is None for value in record.fields.values()):
        return None
    if record.fields.get("ad_id") is None:
        raise InvalidInput("ad_id is missing: the file needs a column of that name, filled in every row")
    values: dict[str, Any] = {}
    for column in sorted(record.fields, key=lambda name: "." in name):
        for name, value in _entries(column, record.fields[column]):
            if value is not None:
                _refuse_damage(name, value)
                if values.get(name) is not None:
                    raise InvalidInput(f"{name} clashes with the value given for {name.partition('.')[0]}")
                values[name] = flights.time(name, value) if name in FLIGHT_FIELDS else value
            else:
                values.setdefault(name, None)
    alone = _valid_alone(_merged({}, values))
    ad_id = (alone or parse_ad({"ad_id": values["ad_id"]})).ad_id
    return Edit(record.unit, record.number, ad_id, values, alone)


def _check_columns(records: list[Record]) -> None:
    """Refuse a column that is neither a field nor a key of a map, naming the first row that fills it."""
    names = dict.fromkeys(name for record in records for name in record.fields)
    for name in names if "ad_id" in names else ():  # A missing ad_id is the fault to report first.
        field, dot, key = name.partition(".")
        if not (field in MAP_FIELDS and key if dot else field in Ad.model_fields):
            where = next((f"{r.unit} {r.number}: " for r in records if r.fields.get(name) is not None), "")
            known = [*Ad.model_fields, *(f"{map_}.{key}" for map_ in MAP_FIELDS if key)]
            near = "".join(f"Did you mean {meant}? " for meant in difflib.get_close_matches(name, known, 1))
            raise InvalidInput(
                f"{where}{name[:60]!r} is not a field. {near}Name it features.{(key or field)[:60]} to keep it as a "
                f"feature, or use one of: {', '.join(Ad.model_fields)}"
            )


def _entries(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield a cell as entries of `Edit.values`.

    An object in a JSON, Avro or Parquet file changes only its keys, as columns such as targeting.geo do.
    JSON written in one cell is the value of that column, so it replaces the whole map.
    """
    if name in MAP_FIELDS and isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"{name} starts like JSON, but is not: {error}") from None
        yield name, None
    if name in MAP_FIELDS and isinstance(value, dict):
        yield from ((f"{name}.{key}", _or_none(name, item)) for key, item in value.items()) if value else [(name, None)]
    else:
        yield name, _or_none(name.partition(".")[0], value)


def _or_none(field: str, value: Any) -> Any:
    # An empty list is kept for `targeting`, where it would match nothing and is refused.
    return None if value == "" or (field == "targeting_not" and value == []) else value


def _refuse_damage(name: str, value: Any) -> None:
    is_id = name.lower().endswith(("_id", ".id")) or name.partition(".")[0] in _MATCHED_FIELDS
    for item in value if isinstance(value, list) else [value]:
        if damage := damage_to(str(item), is_id):
            raise InvalidInput(f"{name} is {str(item)!r}, {damage}")
    if (name in ID_FIELDS or isinstance(value, float)) and str(value).lower() in _NO_VALUE:
        raise InvalidInput(f"{name} is {value!r}, which programs write for a missing value. Fill it in, or empty it")


def _merged(record: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Apply an edit's values to an ad's record, in place."""
    for name, value in values.items():
        field, dot, key = name.partition(".")
        target = record.setdefault(field, {}) if dot else record
        if not isinstance(target, dict):
            raise InvalidInput(f"{name} clashes with the value given for {field}")
        if value is None:
            target.pop(key if dot else field, None)
        else:
            target[key if dot else field] = value
    return record


def _valid_alone(record: dict[str, Any]) -> Ad | None:
    """Return a row as an ad, or None if its only fault is that fields disagree, which the catalog's may mend."""
    try:
        return parse_new_ad(record)
    except InvalidInput:
        try:
            Ad.model_validate(record)
        except ValidationError as error:
            if not any(fault["loc"] for fault in error.errors()):
                return None
        raise

"""An ad: the fields of ad.avsc, checked. A spelling that has more than one meaning is refused, not guessed at."""

import json
import re
from collections.abc import Iterable, Mapping
from datetime import date, datetime
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from stream_bandit import limits
from stream_bandit.columns.convert import is_frame, records_of
from stream_bandit.engine.batches import Offer
from stream_bandit.engine.catalog.dayparts import spans_of
from stream_bandit.engine.periods import YEAR_9000
from stream_bandit.errors import InvalidInput, explain
from stream_bandit.times import looks_like_seconds, parse_time

# 400.000 may be four hundred thousand, and a spreadsheet's 4.12E+11 has lost digits. Log files follow this rule too.
AMBIGUOUS_AMOUNT = r"^\s*[-+]?(\d{1,3}\.\d{3}|\d\.\d+E\+\d+)\s*$"
_AMBIGUOUS_TIME = "is ambiguous: give a date, time and offset, such as 2025-07-01T00:00:00Z, or epoch milliseconds"
# A minus sign negates only a word, so that -5 and -05:00 stay values. So do not_set and notebook.
_NEGATION = re.compile(
    r"\s*(?:!=?|<>|\N{NOT EQUAL TO}|(?:not|except)(?=[\s:(])[\s:]*|[-~^\N{EN DASH}\N{MINUS SIGN}](?=\s*[^\W\d_]))"
    r"\s*(?P<value>\S.*)",
    re.IGNORECASE | re.DOTALL,
)


def _instant(value: Any) -> Any:
    if isinstance(value, str | datetime):
        try:
            return parse_time(value, missing_offset="refuse")
        except ValueError:
            raise ValueError(_AMBIGUOUS_TIME) from None
    if isinstance(value, date | bool) or (isinstance(value, int | float) and looks_like_seconds(value)):
        raise ValueError(_AMBIGUOUS_TIME)
    return value


def _whole(value: Any) -> Any:
    is_unclear = isinstance(value, str) and (
        re.match(AMBIGUOUS_AMOUNT, value) or not re.fullmatch(r"\s*[-+]?\d+(\.0+)?\s*", value)
    )
    if is_unclear or isinstance(value, bool):
        raise ValueError("must be a whole number in plain digits, such as 400000")
    return value


def _from_json(value: Any) -> Any:
    """Parse a list or map that was written as JSON in one cell. Anything else is left as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError("is not valid JSON") from None
    return value


def _as_list(value: Any) -> Any:
    value = _from_json(value)
    if not isinstance(value, str):
        return value
    if "," in value or ";" in value:
        raise ValueError('is ambiguous: separate values with |, or write a JSON list such as ["a", "b"]')
    return [item.strip() for item in value.split("|")]


def _as_entries(value: Any) -> Any:
    """Split a schedule that was written in one cell. Unlike other lists, its entries may hold commas."""
    value = _from_json(value)
    return [entry.strip() for entry in value.split("|")] if isinstance(value, str) else value


def _usable_entry(entry: str) -> str:
    spans_of(entry)
    return entry


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _usable_id(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty")
    if len(text.encode()) > limits.MAX_ID_BYTES:
        raise ValueError(f"must not be longer than {limits.MAX_ID_BYTES} bytes")
    return _storable(text)


def _storable(text: str) -> str:
    if "\0" in text:
        raise ValueError("must not hold a NUL character")  # Postgres text cannot store one.
    return text


def _none_if_blank(value: Any) -> Any:
    return None if isinstance(value, str) and not value.strip() else value


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.integer) else value


_Instant = Annotated[int, Field(ge=0, le=YEAR_9000), BeforeValidator(_instant)]
# Prices are kept in thousandths of a micro, so a thousand times the largest amount must fit in 64 bits.
Amount = Annotated[int, Field(ge=0, le=9 * 10**15), BeforeValidator(_whole)]
Id = Annotated[str, BeforeValidator(_plain), AfterValidator(_usable_id)]
_Values = Annotated[list[Id], Field(max_length=limits.MAX_TARGETING_VALUES), BeforeValidator(_as_list)]
_Targeting = Annotated[dict[Id, _Values], Field(max_length=limits.MAX_FEATURES), BeforeValidator(_from_json)]
_OptionalId = Annotated[Id | None, BeforeValidator(_none_if_blank)]
_Name = Annotated[str, Field(max_length=limits.MAX_NAME_CHARACTERS), AfterValidator(_storable)]
_Entry = Annotated[str, Field(max_length=limits.MAX_ID_BYTES), AfterValidator(_usable_entry)]
_Schedule = Annotated[list[_Entry], Field(max_length=limits.MAX_SCHEDULE_ENTRIES), BeforeValidator(_as_entries)]
FREQUENCY_SCOPES = ("ad", "campaign", "advertiser")
_NOT_RULES = {"ad_id", "name", "active", "features"}
_NULL_IS_DEFAULT = {"placements", "targeting", "targeting_not", "schedule", "priority", "frequency_scope"}


class Ad(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    ad_id: Id
    name: Annotated[_Name | None, BeforeValidator(_none_if_blank)] = None
    active: bool = True
    features: dict[str, str] = Field(default_factory=dict, max_length=limits.MAX_FEATURES)

    advertiser_id: _OptionalId = None
    campaign_id: _OptionalId = None
    placements: _Values = []
    targeting: _Targeting = {}
    targeting_not: _Targeting = {}
    starts_at: _Instant | None = None
    ends_at: _Instant | None = None
    schedule: _Schedule = []
    priority: Annotated[int, Field(gt=-(2**31), lt=2**31), BeforeValidator(_whole)] = 0
    pricing: Annotated[Literal["cpc", "cpm"] | None, BeforeValidator(_lower_case)] = None
    bid_micros: Amount | None = None
    daily_budget_micros: Amount | None = None
    total_budget_micros: Amount | None = None
    max_impressions: Amount | None = None
    impression_goal: Amount | None = Field(default=None, ge=1)
    frequency_cap: Amount | None = Field(default=None, ge=1)
    frequency_window_s: Amount | None = Field(default=None, ge=1, le=limits.MAX_FREQUENCY_WINDOW_S)
    frequency_scope: Annotated[Literal["ad", "campaign", "advertiser"], BeforeValidator(_lower_case)] = "ad"

    @model_validator(mode="before")
    @classmethod
    def _null_is_no_restriction(cls, record: Any) -> Any:
        if not isinstance(record, Mapping):
            return record
        return {name: v for name, v in record.items() if v is not None or name not in _NULL_IS_DEFAULT}

    @model_validator(mode="after")
    def _rules_agree(self) -> Self:
        if self.starts_at is not None and self.ends_at is not None and self.ends_at <= self.starts_at:
            raise ValueError("ends_at must be after starts_at")
        if self.bid_micros and not self.pricing:
            raise ValueError("bid_micros needs pricing: cpc (a click) or cpm (a thousand impressions)")
        for budget in ("daily_budget_micros", "total_budget_micros"):
            if getattr(self, budget) is not None and not self.bid_micros:
                raise ValueError(f"{budget} needs a bid_micros above 0, or nothing would ever be spent")
        if self.impression_goal is not None:
            if self.ends_at is None:
                raise ValueError("impression_goal needs ends_at, the time by which it is to be delivered")
            if self.max_impressions is not None and self.impression_goal > self.max_impressions:
                raise ValueError("impression_goal must not be above max_impressions, or it could never be met")
        return self

    @model_validator(mode="after")
    def _cap_is_complete(self) -> Self:
        if (self.frequency_cap is None) != (self.frequency_window_s is None):
            raise ValueError("frequency_cap and frequency_window_s must be given together")
        if (scope := self.frequency_scope) != "ad":
            if self.frequency_cap is None:
                raise ValueError(f"frequency_scope {scope} needs frequency_cap and frequency_window_s")
            if getattr(self, f"{scope}_id") is None:
                raise ValueError(f"frequency_scope {scope} needs {scope}_id")
        return self

    @model_validator(mode="after")
    def _targeting_can_match(self) -> Self:
        for name, values in self.targeting.items():
            if not values:
                raise ValueError(f"targeting for {name!r} lists no value, so no request could match")
            if set(values) <= set(self.targeting_not.get(name, ())):
                raise ValueError(f"targeting_not rules out every value that targeting lists for {name!r}")
        return self

    @property
    def has_rules(self) -> bool:
        return any(getattr(self, name) != _DEFAULTS[name] for name in self.model_fields_set - _NOT_RULES)

    @property
    def offer(self) -> Offer:
        return Offer(self.campaign_id, self.pricing, self.bid_micros, self.advertiser_id)

    @property
    def cap(self) -> tuple[int, int, int]:
        """The frequency cap, its window in seconds and its place in FREQUENCY_SCOPES, or zeros."""
        return self.frequency_cap or 0, self.frequency_window_s or 0, FREQUENCY_SCOPES.index(self.frequency_scope)

    def record(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, as JSON values."""
        return self.model_dump(mode="json", exclude_defaults=True)


_DEFAULTS = {name: field.default for name, field in Ad.model_fields.items()}


def parse_ad(record: Mapping[str, Any]) -> Ad:
    """Return the ad in a record that is already in the catalog. For one that is being entered, use `parse_new_ad`."""
    try:
        return Ad.model_validate(record)
    except ValidationError as error:
        unknown = any(item["type"] == "extra_forbidden" for item in error.errors())
        hint = f" (the fields are {', '.join(Ad.model_fields)})" if unknown else ""
        raise InvalidInput(explain(error) + hint) from None


def parse_new_ad(record: Mapping[str, Any]) -> Ad:
    """Do as `parse_ad` does, and also refuse values such as !de, which would be matched letter for letter.

    Ads that are already in the catalog are spared this check, since refusing one there would take it out of service.
    """
    ad = parse_ad(record)
    if fault := negation_in(ad):
        raise InvalidInput(fault)
    return ad


def negation_in(ad: Ad) -> str | None:
    """Return a message about the ad's first key or value that looks like a negation, with the right spelling."""
    lists = [("placements", "", ad.placements)]
    for field, by_key in (("targeting", ad.targeting), ("targeting_not", ad.targeting_not)):
        lists += [(f"{field}.{key}", key, values) for key, values in by_key.items()]
    for field, key, values in lists:
        if (plain_key := key.strip("!")) != key:
            return (
                f"{field}: the key looks like a negation, but keys are matched exactly. To rule these values out, "
                f"write targeting_not.{plain_key.strip()}={'|'.join(values[:3])}"
            )
        for negation in filter(None, map(_NEGATION.fullmatch, values)):
            value = negation["value"].strip("() ")
            fix = f"write targeting_not.{key}={value}" if key else "list the placements where the ad may run"
            return (
                f"{field}: {negation.string!r} looks like a negation, but values are matched exactly. To rule out "
                f"{value}, {fix}. If requests do send this very text, put a backslash first: \\{negation.string}"
            )
    return None


def literal(value: str) -> str:
    """Return the text that a listed value matches: itself, less any backslash that marks it as no negation."""
    return value[1:] if value[0] == "\\" and _NEGATION.fullmatch(value, 1) else value


def ads_from(given: Iterable[Mapping[str, Any]] | Any) -> list[Ad]:
    """Return the ads that a caller gave as dicts or as a frame. One bad ad refuses all."""
    ads = []
    for row, record in enumerate(records_of("ads", given) if is_frame(given) else given):
        try:
            ads.append(parse_new_ad(record))
        except InvalidInput as error:
            raise InvalidInput(f"Ad {row}: {error}") from None
    return ads

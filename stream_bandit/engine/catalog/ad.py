"""An ad: the fields of ad.avsc, checked. A spelling that has more than one meaning is refused, not guessed at."""

import json
import re
from collections.abc import Mapping
from datetime import date, datetime
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from stream_bandit import limits
from stream_bandit.engine.batches import Offer
from stream_bandit.engine.periods import YEAR_9000
from stream_bandit.errors import InvalidInput, explain
from stream_bandit.times import looks_like_seconds, parse_time

# 400.000 may be four hundred thousand, and a spreadsheet's 4.12E+11 has lost digits. Log files follow this rule too.
AMBIGUOUS_AMOUNT = r"^\s*[-+]?(\d{1,3}\.\d{3}|\d\.\d+E\+\d+)\s*$"
_AMBIGUOUS_TIME = "is ambiguous: give a date, time and offset, such as 2025-07-01T00:00:00Z, or epoch milliseconds"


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


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _usable_id(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty")
    if len(text.encode()) > limits.MAX_ID_BYTES:
        raise ValueError(f"must not be longer than {limits.MAX_ID_BYTES} bytes")
    if "\0" in text:
        raise ValueError("must not hold a NUL character")  # Postgres text cannot store one.
    return text


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.integer) else value


_Instant = Annotated[int, Field(ge=0, le=YEAR_9000), BeforeValidator(_instant)]
# Prices are kept in thousandths of a micro, so a thousand times the largest amount must fit in 64 bits.
Amount = Annotated[int, Field(ge=0, le=9 * 10**15), BeforeValidator(_whole)]
Id = Annotated[str, BeforeValidator(_plain), AfterValidator(_usable_id)]
_Values = Annotated[list[Id], Field(max_length=limits.MAX_TARGETING_VALUES), BeforeValidator(_as_list)]
_Targeting = Annotated[dict[Id, _Values], Field(max_length=limits.MAX_FEATURES), BeforeValidator(_from_json)]
_BASICS = {"ad_id", "active", "features"}


class Ad(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    ad_id: Id
    active: bool = True
    features: dict[str, str] = Field(default_factory=dict, max_length=limits.MAX_FEATURES)

    campaign_id: Id | None = None
    placements: _Values = []
    targeting: _Targeting = {}
    starts_at: _Instant | None = None
    ends_at: _Instant | None = None
    pricing: Annotated[Literal["cpc", "cpm"] | None, BeforeValidator(_lower_case)] = None
    bid_micros: Amount | None = None
    daily_budget_micros: Amount | None = None
    total_budget_micros: Amount | None = None
    max_impressions: Amount | None = None
    frequency_cap: Amount | None = Field(default=None, ge=1)
    frequency_window_s: Amount | None = Field(default=None, ge=1, le=limits.MAX_FREQUENCY_WINDOW_S)

    @model_validator(mode="before")
    @classmethod
    def _null_is_no_restriction(cls, record: Any) -> Any:
        if not isinstance(record, Mapping):
            return record
        return {name: v for name, v in record.items() if v is not None or name not in ("placements", "targeting")}

    @model_validator(mode="after")
    def _rules_agree(self) -> Self:
        if self.starts_at is not None and self.ends_at is not None and self.ends_at <= self.starts_at:
            raise ValueError("ends_at must be after starts_at")
        if self.bid_micros and not self.pricing:
            raise ValueError("bid_micros needs pricing: cpc (a click) or cpm (a thousand impressions)")
        for budget in ("daily_budget_micros", "total_budget_micros"):
            if getattr(self, budget) is not None and not self.bid_micros:
                raise ValueError(f"{budget} needs a bid_micros above 0, or nothing would ever be spent")
        if (self.frequency_cap is None) != (self.frequency_window_s is None):
            raise ValueError("frequency_cap and frequency_window_s must be given together")
        for name, values in self.targeting.items():
            if not values:
                raise ValueError(f"targeting for {name!r} lists no value, so no request could match")
        return self

    @property
    def has_rules(self) -> bool:
        return any(getattr(self, name) not in (None, [], {}) for name in self.model_fields_set - _BASICS)

    @property
    def offer(self) -> Offer:
        return Offer(self.campaign_id, self.pricing, self.bid_micros)

    def record(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, as JSON values."""
        return self.model_dump(mode="json", exclude_defaults=True)


def parse_ad(record: Mapping[str, Any]) -> Ad:
    try:
        return Ad.model_validate(record)
    except ValidationError as error:
        unknown = any(item["type"] == "extra_forbidden" for item in error.errors())
        hint = f" (the fields are {', '.join(Ad.model_fields)})" if unknown else ""
        raise InvalidInput(explain(error) + hint) from None

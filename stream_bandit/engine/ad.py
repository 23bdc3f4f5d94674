"""An ad: the fields of ad.avsc, checked."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from stream_bandit import limits
from stream_bandit.engine.rules.fields import Amount, Instant, as_list, from_json, lower_case
from stream_bandit.errors import InvalidInput, explain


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


Id = Annotated[str, BeforeValidator(_plain), AfterValidator(_usable_id)]
_Values = Annotated[list[Id], Field(max_length=limits.MAX_TARGETING_VALUES), BeforeValidator(as_list)]
_Targeting = Annotated[dict[Id, _Values], Field(max_length=limits.MAX_FEATURES), BeforeValidator(from_json)]
_BASICS = {"ad_id", "active", "features"}


class Ad(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    ad_id: Id
    active: bool = True
    features: dict[str, str] = Field(default_factory=dict, max_length=limits.MAX_FEATURES)

    campaign_id: Id | None = None
    placements: _Values = []
    targeting: _Targeting = {}
    starts_at: Instant | None = None
    ends_at: Instant | None = None
    pricing: Annotated[Literal["cpc", "cpm"] | None, BeforeValidator(lower_case)] = None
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

    def record(self) -> dict[str, Any]:
        """The fields that differ from their defaults, as JSON values."""
        return self.model_dump(mode="json", exclude_defaults=True)


def parse_ad(record: Mapping[str, Any]) -> Ad:
    try:
        return Ad.model_validate(record)
    except ValidationError as error:
        unknown = any(item["type"] == "extra_forbidden" for item in error.errors())
        hint = f" (the fields are {', '.join(Ad.model_fields)})" if unknown else ""
        raise InvalidInput(explain(error) + hint) from None

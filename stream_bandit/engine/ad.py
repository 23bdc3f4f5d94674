"""An ad: the fields of ad.avsc, checked."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from stream_bandit import limits
from stream_bandit.errors import InvalidInput, explain


def _usable_id(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty")
    if len(text.encode()) > limits.MAX_ID_BYTES:
        raise ValueError(f"must not be longer than {limits.MAX_ID_BYTES} bytes")
    if "\0" in text:
        raise ValueError("must not hold a NUL character")  # Postgres text cannot store one.
    return text


Id = Annotated[str, AfterValidator(_usable_id)]


class Ad(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    ad_id: Id
    active: bool = True
    features: dict[str, str] = Field(default_factory=dict, max_length=limits.MAX_FEATURES)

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

"""What the user says of a file's columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from stream_bandit.backtest.log import FIELDS
from stream_bandit.errors import InvalidInput
from stream_bandit.tables import plain_name

COLUMNS = (*FIELDS, "click")

# "uniform" is the user's word that every eligible ad had the same chance. "optional" is for learning, not estimating.
Propensities: TypeAlias = Literal["logged", "uniform", "optional"]


@dataclass(frozen=True)
class Layout:
    columns: Mapping[str, str] = field(default_factory=dict)  # from our name to the file's
    context: Sequence[str] = ()
    numbers: Sequence[str] = ()
    propensities: Propensities = "logged"

    def __post_init__(self) -> None:
        if unknown := [name for name in self.columns if name not in COLUMNS]:
            raise InvalidInput(
                f"--column cannot set {unknown[0]!r}. Write NAME=YOUR_COLUMN, NAME being one of {', '.join(COLUMNS)}."
            )
        for name in (*self.context, *self.numbers):
            if plain_name(name) in {plain_name(self.columns.get(own, own)) for own in ("click", "click_time")}:
                raise InvalidInput(f"{name} cannot be a feature: it is not known when the ad is chosen.")


AS_NAMED = Layout()

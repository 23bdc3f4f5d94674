"""Which of a file's columns is which: what the user has said, and what kind of table the file's titles show."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from stream_bandit.backtest.log import FIELDS
from stream_bandit.backtest.reading import listed
from stream_bandit.backtest.sources.cells import FLAGS
from stream_bandit.errors import InvalidInput
from stream_bandit.tables import Chunk, plain_name
from stream_bandit.times import DateOrder

ROLES = (*FIELDS, "click", "sample_weight", "pdrop", "impressions", "clicks")

# With "uniform", the user states that every eligible ad had the same chance. A warm start uses "optional".
Propensities: TypeAlias = Literal["logged", "uniform", "optional"]
# A row is one impression, has every ad's outcome in a column of its own, or counts impressions and clicks.
Kind: TypeAlias = Literal["impressions", "outcomes", "totals"]

# Other logs' names for the main columns. They are only ever suggested, since a wrong guess would go unnoticed.
_USUAL_NAMES = {
    "ad_id": "action action_id ad arm arm_id banner choice chosen creative creative_id group item item_id treated "
    "treatment variant variation version",
    "click": "clicked clicks conversion converted is_click is_clicked label outcome response result reward success "
    "target y",
    "propensity": "p prob probability propensity_score pscore",
}


@dataclass(frozen=True)
class Layout:
    """What the user has said about a file's columns."""

    columns: Mapping[str, str] = field(default_factory=dict)  # From a name in ROLES to the file's own name.
    context: Sequence[str] = ()
    numbers: Sequence[str] = ()
    propensities: Propensities = "logged"
    date_order: DateOrder | None = None
    by: Sequence[str] = ()
    policies: Sequence[str] = ()  # The columns that hold a policy's probabilities.

    def __post_init__(self) -> None:
        if unknown := [name for name in self.columns if name not in ROLES]:
            raise InvalidInput(
                f"--column cannot set {unknown[0]!r}. Write NAME=YOUR_COLUMN, NAME being one of {', '.join(ROLES)}."
            )
        if self.date_order not in (None, "dmy", "mdy"):
            raise InvalidInput("The date order must be dmy or mdy.")
        mapped = [self.columns[role] for role in ("context", "numbers", "tags") if role in self.columns]
        outcomes = {self.name_of(role) for role in ("click", "click_time", "clicks")}
        choices = {self.name_of(role) for role in ("ad_id", "propensity")}
        for use, names, barred in (
            ("a feature", (*self.context, *self.numbers, *mapped), outcomes | choices),
            ("used with --by", self.by, outcomes | choices),
            ("a policy", self.policies, outcomes),
        ):
            if late := [name for name in names if plain_name(name) in barred]:
                raise InvalidInput(f"{late[0]} cannot be {use}: it is not known before the ad is chosen.")

    def name_of(self, role: str) -> str:
        """Return the plain name of the column that has this role."""
        return plain_name(self.columns.get(role, role))

    def ad_id_parts(self, names: Collection[str]) -> list[str]:
        """Return the columns that name a row's ad: one, or several if the user wrote them as `test+arm`."""
        whole = self.name_of("ad_id")
        return [whole] if whole in names else [plain_name(part) for part in whole.strip("_").split("+")]

    def roles_in(self, chunk: Chunk) -> set[str]:
        """Return the roles for which the chunk has a column."""
        names = chunk.columns
        has_ad = all(part in names for part in self.ad_id_parts(names))
        return {role for role in ROLES if self.name_of(role) in names} | ({"ad_id"} if has_ad else set())

    def ad_columns(self, chunk: Chunk) -> list[str]:
        """Return the ads' titles if this is a table with one 0/1 column an ad, and otherwise an empty list."""
        if ({"ad_id", "click", "propensity", "clicks"} & {*self.roles_in(chunk), *self.columns}) or self.policies:
            return []
        others = {"", *map(self.name_of, ROLES), *map(plain_name, (*self.context, *self.numbers, *self.by))}
        titles = [title for title in chunk.batch.schema.names if plain_name(title) not in others]
        # A log of two ads may be all 0 and 1 too, with the ad in one column and the click in the other.
        looks_like_log = any(_suggestion(role, set(map(plain_name, titles))) for role in ("ad_id", "click"))
        if looks_like_log or len(titles) < (3 if self.propensities == "uniform" else 2):
            return []
        return titles if all(str(chunk.batch[title][0].as_py()).lower() in FLAGS for title in titles) else []

    def kind_of(self, chunk: Chunk) -> Kind:
        """Return what kind of table starts with this chunk, and refuse it if a needed column is missing."""
        has = self.roles_in(chunk)
        if self.ad_columns(chunk):
            return "outcomes"
        is_totals = "impressions" in has and "clicks" in has and not has & {"click", "click_time"}
        if is_totals and self.propensities != "optional":
            raise InvalidInput(
                "it counts impressions and clicks, and a backtest needs a row for each impression. "
                "`stream-bandit warm-start` can learn from it."
            )
        needed = ["ad_id", *([] if is_totals else ["time"] if "click_time" in has else ["click"])]
        needed += ["propensity"] * (self.propensities == "logged")
        if missing := [role for role in needed if role not in has]:
            names = chunk.columns.keys() - {self.name_of(role) for role in has}
            flags = " ".join(f"--column {role}=NAME" for role in missing)
            guesses = [f"{role}={name}" for role in missing if (name := _suggestion(role, names))]
            raise InvalidInput(
                f"it has no column {self.name_of(missing[0])!r}. It has {column_list(chunk.columns)}. "
                f"Name the right one with {flags}{f' (perhaps {listed(guesses)})' if guesses else ''}."
                + " If several columns name an ad together, join them with +." * is_totals
                + " If every ad had the same chance, pass --uniform." * ("propensity" in missing)
            )
        if self.propensities == "uniform" and "propensity" in has:
            raise InvalidInput("it has propensities, so leave out --uniform.")
        return "totals" if is_totals else "impressions"


AS_NAMED = Layout()


def _suggestion(role: str, names: Collection[str]) -> str | None:
    return next((name for name in _USUAL_NAMES.get(role, "").split() if name in names), None)


def column_list(names: Collection[str]) -> str:
    return listed([name[:40] for name in sorted(names)], 30)

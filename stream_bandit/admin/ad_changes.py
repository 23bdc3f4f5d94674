"""Works out what a file's edits would do to the catalog, and what looks like a mistake in the result."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from stream_bandit import limits
from stream_bandit.admin.ad_file import ID_FIELDS, MAP_FIELDS, Edit
from stream_bandit.engine import LIMIT_FIELDS, Ad
from stream_bandit.errors import InvalidInput
from stream_bandit.tables import SPREADSHEET_DIGITS, look_alikes, spreadsheet_form

_TOTALS = ("total", "totals", "grand total")
_SURE_ZEROS = 6  # Intact ids end in this many zeros between them once in a million files.
_IF_MEANT = "If it is what you meant, load it from a JSON file"
_MOST_CONFLICTS = 10


@dataclass(frozen=True, slots=True)
class AdChange:
    old: Ad | None
    new: Ad

    def fields(self) -> dict[str, tuple[Any, Any]]:
        """Return the old and new value of each field, or key of a map, that differs. None stands for no value."""
        old, new = _flat(self.old) if self.old else {"active": True}, _flat(self.new)
        pairs = ((name, (old.get(name), new.get(name))) for name in old | new if name != "ad_id")
        return {name: pair for name, pair in pairs if pair[0] != pair[1]}


@dataclass(frozen=True)
class LoadPlan:
    added: list[AdChange]
    changed: list[AdChange]
    unchanged: list[AdChange]
    warnings: list[str]


def plan_load(edits: Sequence[Edit], catalog: Mapping[str, Ad], replace: bool) -> LoadPlan:
    """Apply the edits to the catalog's ads or, with `replace`, to empty ones. Raises for the first bad result."""
    if edits[0].unit == "row":  # JSON and Avro files do not come from spreadsheets.
        _refuse_spreadsheet_faults(edits, catalog)
    ads = [edit.applied_to(None if replace else catalog.get(edit.ad_id)) for edit in edits]
    after = {**catalog, **{ad.ad_id: ad for ad in ads}}
    if len(after) > limits.MAX_ADS:
        raise InvalidInput(f"the catalog would hold {len(after):,} ads, and its limit is {limits.MAX_ADS:,}.")
    plan = LoadPlan([], [], [], [*_look_alikes(ads, catalog), *_conflicting_limits(ads, after.values())])
    for ad in ads:
        old = catalog.get(ad.ad_id)
        (plan.added if old is None else plan.unchanged if vars(old) == vars(ad) else plan.changed).append(
            AdChange(old, ad)
        )
    return plan


def _flat(ad: Ad) -> dict[str, Any]:
    record = {"active": ad.active, **ad.record()}
    for field in MAP_FIELDS:
        record |= {f"{field}.{key}": value for key, value in record.pop(field, {}).items()}
    return record


def _ids(ads: Iterable[Ad], field: str) -> dict[str, None]:
    return dict.fromkeys(filter(None, (getattr(ad, field) for ad in ads)))


def _refuse_spreadsheet_faults(edits: Sequence[Edit], catalog: Mapping[str, Ad]) -> None:
    """Refuse what would be a valid new id, but is most likely a line of sums or an id that has lost digits."""
    if (last := edits[-1]).ad_id.lower().rstrip(":") in _TOTALS and last.ad_id not in catalog:
        raise last.refusal(f"{last.ad_id!r} looks like a line of sums, and would become an ad. Delete the row")
    for field in ID_FIELDS:
        known = _ids(catalog.values(), field)
        given = {str(edit.values[field]): edit for edit in reversed(edits) if edit.values.get(field) is not None}
        originals = {spreadsheet_form(id_): id_ for id_ in known if id_.isdigit() and id_ not in given}
        long = [id_ for id_ in given if id_.isdigit() and len(id_) > SPREADSHEET_DIGITS]
        tails = "".join(id_[SPREADSHEET_DIGITS:] for id_ in long)
        rounded = set(long) if len(tails) >= _SURE_ZEROS and not tails.strip("0") else set()
        for id_, edit in sorted(given.items(), key=lambda item: item[1].number):
            if id_ in known:
                continue
            if original := originals.get(id_.removesuffix(".0")):
                raise edit.refusal(
                    f"{field} is {id_!r}, which is what a spreadsheet makes of the catalog's {original!r}. "
                    f"Format the column as text, and enter the id again. {_IF_MEANT}"
                )
            if id_ in rounded:
                raise edit.refusal(
                    f"{field} is {id_!r}, and every long id in the column has only zeros after {SPREADSHEET_DIGITS} "
                    f"digits, as a spreadsheet leaves them. Take the ids from their source again. {_IF_MEANT}"
                )


def _look_alikes(ads: Sequence[Ad], catalog: Mapping[str, Ad]) -> Iterator[str]:
    for field in ID_FIELDS:
        yield from look_alikes(_ids(ads, field), f"{field.removesuffix('_id')}s", _ids(catalog.values(), field))

    def keys(some: Iterable[Ad]) -> Iterator[str]:
        return (key for ad in some for key in chain(ad.targeting, ad.targeting_not))

    known = dict.fromkeys(keys(catalog.values()))
    yield from look_alikes(keys(ads), "targeting keys", known)
    # People capitalise a column's title without meaning to change the key in it.
    if key := next((key for key in keys(ads) if key.istitle() and key not in known), None):
        yield f"The targeting key {key!r} has a capital, and will not match a request that sends {key.lower()!r}."


def _conflicting_limits(loaded: Iterable[Ad], catalog: Iterable[Ad]) -> list[str]:
    """Return a sentence for each limit that the ads of one of the file's campaigns state differently."""
    campaigns = _ids(loaded, "campaign_id")
    stated: dict[tuple[str | None, str], set[int]] = {}
    for ad in catalog:
        for field in LIMIT_FIELDS if ad.campaign_id in campaigns else ():
            if (limit := getattr(ad, field)) is not None:
                stated.setdefault((ad.campaign_id, field), set()).add(limit)
    sentences = [
        f"The ads of campaign {campaign!r} share one {field} but state several. The lowest applies: {min(values):,}."
        for (campaign, field), values in stated.items()
        if len(values) > 1
    ]
    if len(sentences) > _MOST_CONFLICTS:
        sentences[_MOST_CONFLICTS:] = [
            f"Conflicts of this kind that are not shown: {len(sentences) - _MOST_CONFLICTS:,}."
        ]
    return sentences

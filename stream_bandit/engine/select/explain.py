"""Why not this ad? Every ad's standing for one request, read from the choice set that serving would draw from."""

from collections import defaultdict
from typing import Any

import numpy as np

from stream_bandit.columns.hashing import key_of, keys_of
from stream_bandit.columns.kernel import Array
from stream_bandit.engine.batches import Requests
from stream_bandit.engine.catalog.ad import Ad, literal
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.catalog.prices import NANOS
from stream_bandit.engine.catalog.rule_columns import PLACEMENT, conditions_of
from stream_bandit.engine.catalog.schedules import merged_spans
from stream_bandit.engine.rules.tiers import Tiers
from stream_bandit.engine.select.probabilities import ChoiceSet


def explain_choices(
    catalog: Catalog,
    request: Requests,
    choices: ChoiceSet,
    held_back: dict[int, str],
    capped: dict[int, str],
    tiers: Tiers | None,
    rates: Array,
) -> list[dict[str, Any]]:
    """Return a dict for each ad, likeliest first.

    `held_back` names the limit or cap that holds ads back, and `capped` the scope of each cap that is reached, both by
    active index. `rates` is in the order of `catalog.ads`.
    """
    [block] = choices.blocks
    chance = np.full(len(choices.ads.keys), block.even[0] / max(1, block.eligible[0]))
    chance[block.ads[0, : block.listed[0]]] += block.chance[0, : block.listed[0]]
    keys = keys_of(list(catalog.ads))
    active, price = choices.ads.find(keys), catalog.price[catalog.index.find(keys)]
    is_eligible = choices.are_eligible(np.zeros(len(keys), np.int64), active)
    if tiers and is_eligible.any():
        held_back = dict(enumerate(tiers.outranked_by(active[is_eligible][0]))) | held_back
    values = (rates * catalog.prices.per_click[price] + catalog.prices.per_impression[price]) / NANOS
    columns = (column.tolist() for column in (active, is_eligible, rates, values))
    given, minute = _values_by_name(request), int(catalog.rules.schedules.minutes_of_week(request.time)[0])
    rows = [
        {
            "ad_id": ad.ad_id,
            "name": ad.name,
            "advertiser_id": ad.advertiser_id,
            "excluded_by": None if eligible else _mismatch(ad, request, given, minute) or held_back[at],
            "frequency_scope": capped.get(at),
            "rate": rate,
            "value_micros": value if ad.bid_micros else None,
            "probability": float(chance[at]) if eligible else 0.0,
        }
        for ad, at, eligible, rate, value in zip(catalog.ads.values(), *columns, strict=True)
    ]
    return sorted(rows, key=lambda row: (-row["probability"], row["excluded_by"] or "", row["ad_id"]))


def _values_by_name(request: Requests) -> defaultdict[int, set[int]]:
    """Return the keys of one request's placement, context and tags."""
    context = zip(request.context_names.values.tolist(), request.context_values.values.tolist(), strict=True)
    given = defaultdict(set, {name: {value} for name, value in context})
    for name, value in zip(request.tag_names.values.tolist(), request.tag_values.values.tolist(), strict=True):
        given[name].add(value)
    given[int(key_of(PLACEMENT))] = {int(request.placement[0])}
    return given


def _mismatch(ad: Ad, request: Requests, given: defaultdict[int, set[int]], minute_of_week: int) -> str | None:
    """Return the field, of the ad or the request, that keeps the two apart."""

    def has_any(name: str, values: list[str]) -> bool:
        return not given[int(key_of(name))].isdisjoint(keys_of(list(map(literal, values))).tolist())

    key, time, spans = key_of(ad.ad_id), request.time[0], merged_spans(tuple(ad.schedule)).tolist()
    faults = {
        "paused": not ad.active,
        "candidates": request.restricted[0] and key not in request.candidates.values,
        "exclude": key in request.exclude.values,
        "starts_at": ad.starts_at is not None and time < ad.starts_at,
        "ends_at": ad.ends_at is not None and time >= ad.ends_at,
        "schedule": spans and not any(start <= minute_of_week < end for start, end in spans),
    }
    for name, values in conditions_of(ad).items():
        faults["placements" if name == PLACEMENT else f"targeting.{name}"] = not has_any(name, values)
    for name, values in ad.targeting_not.items():
        faults[f"targeting_not.{name}"] = has_any(name, values)
    return next((field for field, fault in faults.items() if fault), None)

"""Why not this ad? Every ad's standing for one request, read from the choice set that serving would draw from."""

from typing import Any

import numpy as np

from stream_bandit.columns.hashing import key_of, keys_of
from stream_bandit.columns.kernel import Array
from stream_bandit.engine.batches import Requests
from stream_bandit.engine.catalog.ad import Ad
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.catalog.prices import NANOS
from stream_bandit.engine.catalog.rule_columns import PLACEMENT, conditions_of
from stream_bandit.engine.select.probabilities import ChoiceSet


def explain_choices(
    catalog: Catalog, request: Requests, choices: ChoiceSet, held_back: dict[int, str], rates: Array
) -> list[dict[str, Any]]:
    """Return a dict for each ad, likeliest first.

    `held_back` names the limit or cap that holds ads back, by active index. `rates` is in the order of `catalog.ads`.
    """
    [block] = choices.blocks
    chance = np.full(len(choices.ads.keys), block.even[0] / max(1, block.eligible[0]))
    chance[block.ads[0, : block.listed[0]]] += block.chance[0, : block.listed[0]]
    keys = keys_of(list(catalog.ads))
    active, price = choices.ads.find(keys), catalog.price[catalog.index.find(keys)]
    is_eligible = choices.are_eligible(np.zeros(len(keys), np.int64), active)
    values = (rates * catalog.prices.per_click[price] + catalog.prices.per_impression[price]) / NANOS
    columns = (column.tolist() for column in (active, is_eligible, rates, values))
    rows = [
        {
            "ad_id": ad.ad_id,
            "excluded_by": None if eligible else _mismatch(ad, request) or held_back.get(at, "paid_ads_first"),
            "rate": rate,
            "value_micros": value if ad.bid_micros else None,
            "probability": float(chance[at]) if eligible else 0.0,
        }
        for ad, at, eligible, rate, value in zip(catalog.ads.values(), *columns, strict=True)
    ]
    return sorted(rows, key=lambda row: (-row["probability"], row["excluded_by"] or "", row["ad_id"]))


def _mismatch(ad: Ad, request: Requests) -> str | None:
    """Return the field, of the ad or the request, that keeps the two apart."""
    key, time = key_of(ad.ad_id), request.time[0]
    given = dict(zip(request.context_names.values, request.context_values.values, strict=True))
    given[key_of(PLACEMENT)] = request.placement[0]
    faults = {
        "paused": not ad.active,
        "candidates": request.restricted[0] and key not in request.candidates.values,
        "exclude": key in request.exclude.values,
        "starts_at": ad.starts_at is not None and time < ad.starts_at,
        "ends_at": ad.ends_at is not None and time >= ad.ends_at,
    }
    for name, values in conditions_of(ad).items():
        field = "placements" if name == PLACEMENT else f"targeting.{name}"
        faults[field] = given.get(key_of(name)) not in set(keys_of(values))
    return next((field for field, fault in faults.items() if fault), None)

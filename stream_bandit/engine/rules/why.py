"""Why not this ad? Every ad's standing for one request, from the same steps that decide."""

from typing import Any

import numpy as np

from stream_bandit.columns.hashing import key_of, keys_of
from stream_bandit.engine.ad import Ad
from stream_bandit.engine.bandit import Bandit
from stream_bandit.engine.batches import Requests
from stream_bandit.engine.eligibility import is_eligible
from stream_bandit.engine.report import rate_and_interval
from stream_bandit.engine.rules.stated import PLACEMENT, conditions_of
from stream_bandit.engine.rules.terms import NANOS
from stream_bandit.evidence import CLICKS, EXPOSURE


def explain_request(bandit: Bandit, request: Requests) -> list[dict[str, Any]]:
    """A dict for each ad, likeliest first. This fits the policy, so give it an engine that is not serving."""
    bandit.gate.treasury.recall()
    chooser, catalog, time = bandit.prepare(1), bandit.catalog, int(request.time[0])
    stopped: dict[int, str] = {}
    closed, held = np.zeros(len(chooser.slots), bool), None
    if rules := chooser.rules:
        allowance = bandit.gate.treasury.allowance(rules.budgets, bandit.gate.days.hour_at(time), time)
        closed, held = allowance.closed, bandit.gate.held_by_caps(chooser, rules, request)
        stopped = dict.fromkeys(held.values.tolist(), "frequency_cap") | allowance.reasons()
    eligibility = chooser.eligibility(request, closed, held)
    [odds] = chooser.odds(eligibility, bandit.encoder.encode(request))
    chance = np.full(len(closed), odds.even[0] / max(1, odds.eligible[0]))
    chance[odds.ads[0, : odds.contenders[0]]] += odds.chance[0, : odds.contenders[0]]

    slots = catalog.index.find(keys_of(list(catalog.ads)))
    learned = bandit.ledger.ads.get(catalog.index.keys[slots])
    rates = rate_and_interval(learned[:, CLICKS], learned[:, EXPOSURE])[0]
    terms = catalog.terms_of[slots]
    values = (rates * catalog.terms.click_price[terms] + catalog.terms.impression_price[terms]) / NANOS
    rows = []
    for ad, position, rate, value in zip(
        catalog.ads.values(), chooser.position_of_slot[slots].tolist(), rates.tolist(), values.tolist(), strict=True
    ):
        eligible = is_eligible(eligibility, 0, position)
        rule = None if eligible else _mismatch(ad, request) or stopped.get(position, "paid_ads_first")
        rows.append(
            {
                "ad_id": ad.ad_id,
                "excluded_by": rule,
                "rate": rate,
                "value_micros": value if ad.bid_micros else None,
                "probability": float(chance[position]) if eligible else 0.0,
            }
        )
    return sorted(rows, key=lambda row: (-row["probability"], row["excluded_by"] or "", row["ad_id"]))


def _mismatch(ad: Ad, request: Requests) -> str | None:
    """The field, of the ad or the request, that keeps the two apart."""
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

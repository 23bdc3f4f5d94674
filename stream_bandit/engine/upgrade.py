"""Reads snapshots, checkpoints and segments of state format 2 as today's state."""

from typing import Any

import numpy as np

from stream_bandit.columns.bundle import nest, section
from stream_bandit.columns.hashing import keys_of
from stream_bandit.columns.kernel import Arrays
from stream_bandit.engine.catalog.prices import price_keys
from stream_bandit.engine.join.impressions import AWAITS_RENDER, RENDERED
from stream_bandit.engine.state import State, Table

_COLUMN_NAMES = {"marks": "flags", "terms": "price", "click_price": "per_click", "impression_price": "per_impression"}
_TABLE_PATHS = {
    "terms": "catalog/prices",
    "impressions": "join/impressions",
    "marks": "join/flags",
    "unserved": "requests/unserved",
    "sightings": "frequency_log/rows",
}


def from_version_2(arrays: Arrays, notes: dict[str, Any] | None) -> State:
    if notes is None:
        return _tables(arrays)
    if "rng" in notes:
        return _snapshot(arrays, notes)
    if "horizon" in notes:
        return _checkpoint(arrays, notes)
    return {}


def _tables(arrays: Arrays) -> State:
    state: State = {}
    for old, path in _TABLE_PATHS.items():
        if batch := {_COLUMN_NAMES.get(name, name): column for name, column in section(arrays, old).items()}:
            if "flags" in batch:
                batch["flags"] |= np.where(batch["flags"] & AWAITS_RENDER, 0, RENDERED).astype(np.uint8)
                batch["slot"] = np.zeros(len(batch["key"]), np.uint8)
            if old == "sightings":
                batch["owner"] = batch.pop("ad")
            if "campaign" in batch:
                batch["advertiser"] = np.zeros_like(batch["campaign"])
            state[path] = Table([batch])
    return state


def _worker_state(arrays: Arrays, notes: dict[str, Any], follows_requests: bool) -> State:
    (now, samples), watermark = notes["clock"], int(arrays["join/clicks_through"])
    return nest(
        time={"now": now, "samples": samples, "watermark": watermark, "follows_requests": follows_requests},
        encoder={name.replace("sightings", "times_seen"): array for name, array in section(arrays, "encoder").items()},
        schedule={name: value for name, value in notes["schedule"].items() if name != "window_ms"},
        pacing=section(arrays, "restarts"),
        delays={path.replace("haste/", "skew/"): array for path, array in section(arrays, "join/delays").items()},
        learner={
            "policy": notes["policy"],
            "buffered_tries": np.empty(0, np.int64),
            **nest(memory=section(arrays, "memory")),
        },
        join={"cutoffs": arrays["join/cutoffs"], "outages": arrays["join/gaps"]},
    )


def _checkpoint(arrays: Arrays, notes: dict[str, Any]) -> State:
    state = _worker_state(arrays, notes, follows_requests=False)
    handover = {"watermark": state["time/watermark"], "horizon": notes["horizon"], "windows": notes["windows"]}
    return {**state, "options": notes["options"], "join/handover": handover}


def _snapshot(arrays: Arrays, notes: dict[str, Any]) -> State:
    state = _worker_state(section(arrays, "ordered"), notes["ordered"], notes["follows_requests"]) | _tables(arrays)
    # Unlike a segment, a snapshot held catalog numbers in place of keys.
    [impressions], [capped], [prices] = (state[_TABLE_PATHS[old]] for old in ("impressions", "sightings", "terms"))
    ad_keys = keys_of(notes["ad_ids"])
    impressions["ad"], capped["owner"] = ad_keys[impressions["ad"]], ad_keys[capped["owner"]]
    impressions["price"] = price_keys(prices)[impressions["price"]]
    newest = np.arange(len(impressions["key"]) - notes["untaught"], len(impressions["key"]))
    if not notes["model_is_current"]:
        state["schedule/requests_since_change"] = 0
    campaign_ids = [name for _, name in notes["campaign_ids"]]
    return {
        **state,
        "options": notes["options"],
        "learner/buffered_tries": newest[impressions["flags"][newest] & AWAITS_RENDER == 0],
        "frequency_log/sweeps": notes["sweeps"],
        **nest(
            catalog={"ad_ids": notes["ad_ids"], "ads": notes["ads"], "owner_ids": campaign_ids},
            ledger=section(arrays, "ledger"),
            counts=notes["counts"],
            selector={"rng": notes["rng"], **nest(model=section(arrays, "model") if notes["model_is_current"] else {})},
            pending_clicks=section(arrays, "held"),
            pending_renders=section(arrays, "held_renders"),
        ),
    }

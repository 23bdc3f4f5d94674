"""Explains a sample request from the database alone. It claims nothing and writes nothing."""

from typing import Any

from stream_bandit.columns.bundle import section, unpack
from stream_bandit.columns.fifo import take
from stream_bandit.columns.hashing import MISSING
from stream_bandit.engine.ad import parse_ad
from stream_bandit.engine.bandit import Bandit, Options
from stream_bandit.engine.batches import Requests
from stream_bandit.engine.rules.why import explain_request
from stream_bandit.engine.snapshot import load_ordered_state
from stream_bandit.errors import StreamBanditError
from stream_bandit.store import Store


def explain_sample(store: Store, request: Requests) -> tuple[list[dict[str, Any]], Options]:
    """Explain it as of the last checkpoints. Also return the settings used: those of the newest one's worker."""
    if (state := store.newest_state()) is None:
        raise StreamBanditError("No worker has stored a checkpoint yet. Start one with `stream-bandit run`.")
    arrays, notes = unpack(state)
    options = Options(**notes.get("options", {"policy": notes["policy"]}))
    bandit = Bandit(options)
    catalog = bandit.catalog
    catalog.upsert([parse_ad(record) for record in store.catalog()[0].values()])
    load_ordered_state(bandit, arrays, notes)
    for part in store.news(None).parts:
        bandit.ledger.merge(part)
    if request.user[0] != MISSING and catalog.caps.any():
        for segment in store.segments([row["shard"] for row in store.status()["shards"]]):
            if sightings := section(unpack(segment)[0], "sightings"):
                own = take(sightings, sightings["key"] == request.user[0])
                bandit.gate.sightings.append({**own, "ad": catalog.slots_of_keys(own["ad"])})
    return explain_request(bandit, request), options

"""An engine as bytes, and back. The restored engine goes on exactly as the original would have."""

from dataclasses import asdict
from typing import Any

import numpy as np

from stream_bandit.columns.bundle import nest, pack, section, unpack
from stream_bandit.columns.kernel import Arrays
from stream_bandit.engine.ad import parse_ad
from stream_bandit.engine.bandit import Bandit, Options
from stream_bandit.engine.chooser import Chooser
from stream_bandit.engine.schedule import FitSchedule
from stream_bandit.errors import DamagedState


def ordered_state(bandit: Bandit) -> tuple[Arrays, dict[str, Any]]:
    """The state that depends on the order of events, and so cannot be added up across workers."""
    arrays = nest(join=bandit.join.progress(), encoder=bandit.encoder.state, memory=bandit.memory)
    restarts = bandit.gate.treasury.pacing.restarts
    arrays |= nest(restarts={"keys": restarts.keys, "sums": restarts.sums})
    notes = {
        "policy": bandit.options.policy,
        "clock": [bandit.clock.now, bandit.clock.recent],
        "schedule": asdict(bandit.schedule),
    }
    return arrays, notes


def load_ordered_state(bandit: Bandit, arrays: Arrays, notes: dict[str, Any]) -> None:
    bandit.join.resume(section(arrays, "join"))
    bandit.encoder.state = section(arrays, "encoder")
    if restarts := section(arrays, "restarts"):
        bandit.gate.treasury.pacing.restarts.merge(restarts["keys"], restarts["sums"], shared=False)
    if notes["policy"] == bandit.options.policy:
        bandit.memory = section(arrays, "memory")
    bandit.clock.now, bandit.clock.recent = notes["clock"]
    bandit.schedule = FitSchedule(**{**notes["schedule"], "window_ms": bandit.join.window.ms})


def to_bytes(bandit: Bandit) -> bytes:
    catalog = bandit.catalog
    is_current = bandit.chooser.catalog_version == catalog.version
    rules = bandit.chooser.rules if is_current else None
    ordered, ordered_notes = ordered_state(bandit)
    arrays = nest(
        ordered=ordered,
        ledger=bandit.ledger.contents(),
        impressions=bandit.join.impressions.contents(),
        held=bandit.join.held.contents(),
        model=bandit.chooser.model,
        terms=catalog.terms.export(np.arange(len(catalog.terms))),
        held_renders=bandit.join.held_renders.contents(),
        sightings=bandit.gate.sightings.contents(),
        unserved=bandit.unserved.contents(),
        allowance=bandit.gate.treasury.state(rules.budgets) if rules else {},
    )
    notes = {
        "options": bandit.options.model_dump(),
        "ordered": ordered_notes,
        "ad_ids": catalog.ids[: len(catalog.index)].tolist(),
        "ads": [ad.record() for ad in catalog.ads.values()],
        "campaign_ids": list(catalog.terms.campaign_ids.items()),
        "model_is_current": is_current,
        "counts": dict(sorted(bandit.counts.items())),
        "follows_requests": bandit.follows_requests,
        "untaught": bandit.join.teacher.untaught,
        "sweeps": [bandit.gate.sightings.sweep_at, bandit.gate.sightings.swept],
        "rng": bandit.rng.bit_generator.state,
    }
    return pack(arrays, notes)


def from_bytes(data: bytes) -> Bandit:
    arrays, notes = unpack(data)
    if not isinstance(notes, dict) or "rng" not in notes:
        raise DamagedState("These bytes are part of a checkpoint, not an engine snapshot.")
    bandit = Bandit(Options(**notes["options"]))
    bandit.catalog.slots_of(notes["ad_ids"])
    if "campaign_ids" in notes:  # Format 1 has no rules.
        bandit.catalog.terms.numbers(section(arrays, "terms"))
        bandit.catalog.terms.campaign_ids.update(notes["campaign_ids"])
        bandit.join.held_renders.hold(section(arrays, "held_renders"))
        bandit.gate.sightings.append(section(arrays, "sightings"))
        bandit.gate.sightings.sweep_at, bandit.gate.sightings.swept = notes["sweeps"]
        bandit.unserved.add(section(arrays, "unserved"))
    bandit.catalog.upsert([parse_ad(record) for record in notes["ads"]])
    load_ordered_state(bandit, section(arrays, "ordered"), notes["ordered"])
    bandit.ledger.merge(section(arrays, "ledger"))
    bandit.join.adopt(section(arrays, "impressions"), bandit.join.cutoffs)
    bandit.join.teacher.untaught = notes.get("untaught", 0)
    bandit.join.held.hold(section(arrays, "held"))
    bandit.chooser = Chooser(bandit.policy, bandit.options.floor, bandit.catalog, bandit.ledger)
    bandit.chooser.model = section(arrays, "model")
    if bandit.chooser.rules and (allowance := section(arrays, "allowance")):
        bandit.gate.treasury.load(bandit.chooser.rules.budgets, allowance)
    if not notes["model_is_current"]:
        bandit.catalog.version += 1
    bandit.counts.update(notes["counts"])
    bandit.follows_requests = notes["follows_requests"]
    if bandit.follows_requests:
        bandit.join.confirmed = bandit.clock.confirmed
    bandit.rng.bit_generator.state = notes["rng"]
    return bandit

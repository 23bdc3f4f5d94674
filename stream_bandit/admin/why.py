"""Explains a sample request from the database alone. It claims nothing and writes nothing."""

from typing import Any

from stream_bandit.columns.hashing import MISSING
from stream_bandit.engine import Core, Options, Requests, parse_ad, read_checkpoint
from stream_bandit.errors import StreamBanditError
from stream_bandit.policies import Policy, describes, is_built_in, parse_policy
from stream_bandit.store import Store


def explain_sample(store: Store, request: Requests, named: Policy) -> tuple[list[dict[str, Any]], Options]:
    """Explain a request as of the last checkpoints, and also return the options of the newest one's worker.

    The database never names code to load. So if the workers run a user's own policy, and it is not the one that the
    user has `named` here, the probabilities are None.
    """
    if (worker_state := store.newest_state()) is None:
        raise StreamBanditError("No worker has stored a checkpoint yet. Start one with `stream-bandit run`.")
    ads, user = {ad_id: parse_ad(record) for ad_id, record in store.catalog()[0].items()}, request.user[0]
    needs_caps = user != MISSING and any(ad.frequency_cap for ad in ads.values())
    segments = store.segments([row["shard"] for row in store.status()["shards"]]) if needs_caps else ()
    state = read_checkpoint(worker_state, segments, only_key=user)
    options = Options(**state["options"])
    policy = parse_policy(options.policy) if is_built_in(options.policy) else named
    is_known = describes(options.policy, policy)
    core = Core.from_state(state, policy if is_known else parse_policy("random"))
    core.update_catalog(ads)
    core.add_evidence(store.read_evidence().parts)
    return [ad if is_known else {**ad, "probability": None} for ad in core.explain(request)], options

"""Compiles the kernels before a worker takes shards: on a first start that takes longer than requests can wait."""

from typing import Any

import pyarrow as pa

from stream_bandit import Engine
from stream_bandit.service.partitioners import partitions_for
from stream_bandit.settings import Settings

_PLAIN_AD = {"features": {"kind": "a"}}
_RULED_AD = {
    "targeting": {"round": ["0", "1", "2"]},
    "pricing": "cpc",
    "bid_micros": 1,
    "daily_budget_micros": 10**9,
    "max_impressions": 20,
    "frequency_cap": 2,
    "frequency_window_s": 60,
}


def warm_up(settings: Settings, rules: bool = True) -> None:
    partitions_for("murmur2", pa.array([b"someone"]), 2)
    _play(settings, _PLAIN_AD)
    if rules:
        _play(settings, _RULED_AD, user_id="someone", numbers={"age": 1.0}, exclude=["c"])


def _play(settings: Settings, ad: dict[str, Any], **request: Any) -> None:
    engine = Engine(settings.policy, window_s=1, seed=0)
    engine.upsert_ads({**ad, "ad_id": ad_id} for ad_id in "abc")
    for round_ in range(3):
        ids = [f"{round_}-{number}" for number in range(8)]
        engine.observe_clicks(ids[:1], round_ * 2000)
        engine.decide(ids, round_ * 2000, context={"round": str(round_)}, **request)
        engine.observe_clicks(ids[1:], round_ * 2000)

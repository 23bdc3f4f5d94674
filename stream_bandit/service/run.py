"""Starts a worker against real services, after compiling the numeric loops that it needs."""

import gc
import sys
import threading
from contextlib import ExitStack, closing
from typing import Any

import pyarrow as pa

from stream_bandit.engine import Engine
from stream_bandit.kafka.client import KafkaBroker
from stream_bandit.kafka.topics import check_topics
from stream_bandit.logs import log
from stream_bandit.policies import Policy
from stream_bandit.service.monitoring.endpoints import Endpoints
from stream_bandit.service.partitioners import partitions_for
from stream_bandit.service.worker import Worker
from stream_bandit.settings import Settings
from stream_bandit.store import Store

_TRIAL_TIMES = range(1_750_000_000_000, 1_750_000_600_000, 200_000)  # In this long, a goal becomes overdue.
_PLAIN_AD = {"features": {"kind": "a"}}
_RULED_AD = {
    "targeting": {"round": ["0", "1", "2"]},
    "pricing": "cpc",
    "bid_micros": 1,
    "daily_budget_micros": 10**9,
    "frequency_cap": 6,
    "frequency_window_s": 60,
    "frequency_scope": "advertiser",
    "advertiser_id": "acme",
    "schedule": ["mon-sun"],
    "impression_goal": 10**6,
    "ends_at": _TRIAL_TIMES[-1] + 1,
}


def serve(settings: Settings, stop: threading.Event) -> None:
    """Serve until `stop` is set, then checkpoint and leave the group."""
    settings.require("brokers", "database")
    with closing(Store(settings.database, settings.prefix)) as store, ExitStack() as stack:
        store.check()
        check_topics(settings)
        worker = Worker(settings, KafkaBroker(settings, stop), store)
        if settings.metrics_port:
            stack.enter_context(closing(Endpoints(settings.metrics_host, settings.metrics_port, worker.monitor)))
        log.info("starting", note="The first start on a machine compiles the numeric loops.")
        warm_up(settings)
        log.info("started", worker=worker.name, policy=settings.policy, window_s=settings.window_s)
        # Start-up objects live for ever, and scanning them again would stall a batch for tens of milliseconds.
        gc.freeze()
        # A batch's messages would otherwise set off a dozen collections, none of which can free them.
        gc.set_threshold(5 * settings.batch_size + 1000)
        # While a checkpoint is written, the serving thread would wait 5 ms for the GIL after each call into Kafka.
        sys.setswitchinterval(0.0002)
        with worker.monitor.watching_the_loop():
            worker.run(stop)
        log.info("stopped", worker=worker.name)


def warm_up(settings: Settings, rules: bool = True) -> None:
    """Compile the numeric loops before taking shards. On a first start that takes longer than requests can wait."""
    partitions_for("murmur2", pa.array([b"someone"]), 2)
    policy = settings.load_policy()
    try:
        _exercise(policy, _PLAIN_AD, user_id="someone")
        if rules:
            _exercise(policy, _RULED_AD, user_id="someone", numbers={"age": 1.0}, exclude=["c"])
    except Exception as error:
        error.add_note("This was a trial on made-up ads and requests, which any policy must be able to serve.")
        raise


def _exercise(policy: Policy, ad: dict[str, Any], **request: Any) -> None:
    engine = Engine(policy, window_s=1, seed=0, renders=ad is _RULED_AD)
    engine.upsert_ads({**ad, "ad_id": ad_id} for ad_id in "abc")
    for round_, time in enumerate(_TRIAL_TIMES):
        ids = [f"{round_}-{number}" for number in range(8)]
        engine.observe_clicks(ids[:1], time)
        engine.decide(ids, time, context={"round": str(round_)}, **request)
        engine.observe_clicks(ids[1:], time)

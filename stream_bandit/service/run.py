"""Runs a worker against real services."""

import gc
import sys
import threading
from contextlib import ExitStack, closing

import structlog

from stream_bandit.kafka.client import KafkaBroker
from stream_bandit.kafka.topics import check_topics
from stream_bandit.service.monitoring.endpoints import Endpoints
from stream_bandit.service.warm_up import warm_up
from stream_bandit.service.worker import Worker
from stream_bandit.settings import Settings
from stream_bandit.store import Store

log = structlog.get_logger()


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

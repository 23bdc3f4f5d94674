"""What a worker's open impressions cost: memory, database bytes, CPU as the window fills, and recovery."""

import time
import tracemalloc

import numpy as np
import pyarrow as pa

from benchmarks.speed import report
from benchmarks.speed.backlog import waiting
from benchmarks.speed.traffic import Shape
from stream_bandit import Engine

_FEATURE_BYTES = 4 * (1 + Shape().features)  # The placement is a feature too.
_CHECKPOINT_WAIT_S = 6


def _advance(process, follow, count):
    process.wait_until(lambda: follow() >= count, every_s=0.1)
    return follow(), process.cpu_s(), process.resident_bytes()


def _microseconds_each(start, end):
    return report.number((end[1] - start[1]) / (end[0] - start[0]) * 1e6)


def _first_new_decision(deployment, policy):
    """Seconds and CPU seconds from starting a worker until it has answered. A new group spares it the wait for
    the killed worker's session to end."""
    before, began = sum(deployment.answered()), time.perf_counter()
    deployment.given["group"] = f"{deployment.settings.group}-{began}"
    deployment.send_fresh_requests()
    with deployment.running(policy) as process:
        process.wait_until(lambda: sum(deployment.answered()) > before)
        return f"{report.number(time.perf_counter() - began)} s, {report.number(process.cpu_s())} s of CPU"


def memory(_services, options):
    """The engine alone, where every array can be counted."""
    columns = "Bytes in memory", "Bytes in a snapshot", "CPU seconds to restore"
    report.table(
        f"Open impressions in an Engine; bytes are for each, less {_FEATURE_BYTES} of features", "Open", *columns
    )
    context = {f"f{at}": "v" for at in range(Shape().features)}

    def filled(count):
        engine = Engine("random", seed=1)
        engine.upsert_ads(Shape().catalog())
        for first in range(0, count, 50_000):
            request_ids = pa.array(np.arange(first, min(count, first + 50_000)))
            engine.decide(request_ids, 1_750_000_000_000 + 600_000 * first // count, context=context)
        return engine

    Engine.restore(filled(1000).snapshot())  # Loads the kernels.
    for count in options.open:
        tracemalloc.start()
        engine = filled(count)
        allocated, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        snapshot, began = engine.snapshot(), time.process_time()
        Engine.restore(snapshot)
        sizes = (report.number(size / count - _FEATURE_BYTES) for size in (allocated, len(snapshot)))
        report.row(f"{count:,}", *sizes, report.number(time.process_time() - began))


def window(services, options):
    policy = (options.policy or ["auto"])[0]
    columns = "µs a request, early", "µs a request, late", "Bytes in memory", "Bytes in Postgres", "Restart"
    report.table(f"Open impressions; bytes are for each, less {_FEATURE_BYTES} of features", "Open", *columns)
    for count in options.open:
        with waiting(services, Shape(), count) as (backlog, new_deployment), new_deployment() as deployment:
            with deployment.running(policy) as process:
                follow = backlog.follower(deployment)
                marks = [_advance(process, follow, share * count) for share in (0.1, 0.35, 0.65, 0.9, 1)]
                time.sleep(_CHECKPOINT_WAIT_S)
            memory = (marks[3][2] - marks[0][2]) / (marks[3][0] - marks[0][0])
            sizes = (report.number(size - _FEATURE_BYTES) for size in (memory, deployment.stored_bytes() / count))
            costs = _microseconds_each(*marks[:2]), _microseconds_each(*marks[2:4])
            report.row(f"{count:,}", *costs, *sizes, _first_new_decision(deployment, policy))


def steady(services, options):
    """A 60 s window, and so 180 s with its grace, over 1,800 s of traffic."""
    policy, shape = (options.policy or ["auto"])[0], Shape(settings={"window_s": 60, "checkpoint_s": 0.5})
    report.table("A window that fills after a tenth of the traffic", "Requests answered", "Memory, MB", "Postgres, MB")
    with (
        waiting(services, shape, options.requests, span_s=1800) as (backlog, new_deployment),
        new_deployment() as deployment,
        deployment.running(policy) as process,
    ):
        follow = backlog.follower(deployment)
        for share in (0.3, 0.5, 0.7, 0.9):
            answered, _, resident = _advance(process, follow, share * backlog.count)
            report.row(f"{answered:,}", report.number(resident / 1e6), report.number(deployment.stored_bytes() / 1e6))

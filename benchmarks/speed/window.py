"""What a worker's open impressions cost: memory, database bytes, CPU as the window fills, and recovery."""

import time

import numpy as np
import psutil
import pyarrow as pa

from benchmarks.speed import report, traffic
from benchmarks.speed.backlog import waiting
from benchmarks.speed.deployment import Deployment
from benchmarks.speed.traffic import Shape
from stream_bandit import Engine

_FEATURE_BYTES = 4 * (1 + Shape().features)  # The placement is a feature too.
_CHECKPOINT_WAIT_S = 6
_STEADY_RATE = 5000
_BATCH = 10_000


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
    """The engine alone, by the growth of this process's resident memory."""
    columns = "Bytes in memory", "Bytes in a snapshot", "CPU seconds to restore", "Longest call, CPU ms"
    report.table(
        f"Open impressions in an Engine; bytes are for each, less {_FEATURE_BYTES} of features", "Open", *columns
    )
    context = {f"f{at}": "v" for at in range(Shape().features)}

    def filled(count):
        engine = Engine("random", seed=1)
        engine.upsert_ads(Shape().catalog())
        longest_s = 0
        for first in range(0, count, _BATCH):
            request_ids, began = pa.array(np.arange(first, min(count, first + _BATCH))), time.process_time()
            engine.decide(request_ids, 1_750_000_000_000 + 600_000 * first // count, context=context)
            longest_s = max(longest_s, time.process_time() - began)
        return engine, longest_s

    Engine.restore(filled(_BATCH)[0].snapshot())  # Loads the kernels, and makes room for one batch's temporary arrays.
    for count in options.open:
        before = psutil.Process().memory_info().rss
        engine, longest_s = filled(count)
        allocated = psutil.Process().memory_info().rss - before
        snapshot, began = engine.snapshot(), time.process_time()
        Engine.restore(snapshot)
        sizes = (report.number(size / count - _FEATURE_BYTES) for size in (allocated, len(snapshot)))
        report.row(f"{count:,}", *sizes, *map(report.number, (time.process_time() - began, longest_s * 1000)))
        del engine, snapshot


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
    """In real time, since a worker forgets impressions only once the clock agrees that their window has passed."""
    policy, shape, rng = (options.policy or ["auto"])[0], Shape(), np.random.default_rng(1)
    title = f"{_STEADY_RATE:,} requests a second with a 5 s window"
    report.table(title, "Seconds", "Memory, MB", "Postgres, MB", "µs a request")
    with Deployment(services, shape, window_s=5) as deployment, deployment.running(policy) as process:
        deployment.send_fresh_requests()
        process.wait_until(lambda: all(deployment.answered()))
        began, last, clicks = time.time(), (0, process.cpu_s()), []
        for second in range(1, 301):
            records = traffic.requests(shape, rng, np.full(_STEADY_RATE, int(time.time() * 1000)))
            deployment.send_requests(records)
            deployment.send("clicks", clicks)
            _, clicks = traffic.clicks(rng, records, mean_delay_ms=200)
            time.sleep(max(0, began + second - time.time()))
            if second % 30 == 0:
                mark = sum(deployment.answered()), process.cpu_s()
                sizes = (report.number(size / 1e6) for size in (process.resident_bytes(), deployment.stored_bytes()))
                report.row(second, *sizes, _microseconds_each(last, mark))
                last = mark

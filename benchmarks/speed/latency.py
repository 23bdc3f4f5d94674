"""The time from producing a request to consuming its decision, beside a loop that only echoes."""

import gc
import time

import numpy as np
import pyarrow as pa
from confluent_kafka import OFFSET_END, Consumer, TopicPartition

from benchmarks.speed import report, traffic
from benchmarks.speed.deployment import Deployment
from stream_bandit.kafka.config import consumer_config
from stream_bandit.wire import Codec

_WARM_UP_S, _TIMED_S = 3, 10  # five checkpoints


def timed(services, contender, per_s):
    """The p50 and p99 in milliseconds, and the share of a core that the contender used.

    Requests go out on a fixed schedule, whether or not the earlier ones have been answered.
    """
    shape, rng = traffic.Shape(), np.random.default_rng(1)
    with Deployment(services, shape) as deployment, deployment.running(contender) as process:
        settings, produce = deployment.settings, deployment.producer.produce
        deployment.send_fresh_requests()
        process.wait_until(lambda: all(deployment.answered()))
        consumer = Consumer(consumer_config(settings))
        consumer.assign([TopicPartition(settings.topic("decisions"), p, OFFSET_END) for p in range(shape.partitions)])
        deployment.callback(consumer.close)
        consumer.poll(1)

        due = np.arange((_WARM_UP_S + _TIMED_S) * per_s) / per_s
        start_ms = int(time.time() * 1000)
        records = traffic.requests(shape, rng, start_ms + (due * 1000).astype(np.int64))
        keys, values = records["request_id"].cast(pa.binary()).to_pylist(), Codec().encode("request", records)
        click_times, clicks = traffic.clicks(rng, records, mean_delay_ms=1000)
        sent_at, answered_at, clicked = [], {}, 0
        gc.disable()  # A collection here would count as the contender's delay.
        deployment.callback(gc.enable)
        began, cpu_s = time.perf_counter(), process.cpu_s()
        while len(answered_at) < len(keys):
            elapsed = time.perf_counter() - began
            if elapsed > due[-1] + 60:
                raise RuntimeError(f"{contender} left {len(keys) - len(answered_at)} requests unanswered")
            for row in range(len(sent_at), np.searchsorted(due, elapsed, "right")):
                sent_at.append(time.perf_counter())
                produce(settings.topic("requests"), values[row], keys[row])
            while clicked < len(clicks) and click_times[clicked] <= start_ms + elapsed * 1000:
                produce(settings.topic("clicks"), clicks[clicked])
                clicked += 1
            deployment.producer.poll(0)
            if (message := consumer.poll(0.001)) is not None:
                answers = [message, *consumer.consume(1000, 0)]
                answered_at.update(dict.fromkeys((answer.key() for answer in answers), time.perf_counter()))
        cores = (process.cpu_s() - cpu_s) / elapsed
    delays_ms = (np.array([answered_at[key] for key in keys]) - sent_at)[_WARM_UP_S * per_s :] * 1000
    return *np.percentile(delays_ms, [50, 99]), cores


def latency(services, options):
    policy = (options.policy or ["auto"])[0]
    columns = "Echo p50", "Echo p99", f"{policy} p50", f"{policy} p99", "Ratio of p99", "Cores"
    report.table("Latency, in milliseconds", "Requests a second", *columns)
    for per_s in (200, 10_000):
        rounds = [[timed(services, contender, per_s) for contender in ("bare", policy)] for _ in range(options.rounds)]
        (echo_p50, echo_p99, _), (p50, p99, cores) = np.moveaxis(rounds, 0, -1)
        delays = map(report.spread, (echo_p50, echo_p99, p50, p99))
        report.row(f"{per_s:,}", *delays, report.ratios(p99, echo_p99), report.spread(cores))

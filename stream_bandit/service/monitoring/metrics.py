"""Prometheus metrics. Every label has a fixed set of values, so the number of series is bounded."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from stream_bandit.service.monitoring.alarms import ADVICE
from stream_bandit.service.monitoring.vitals import CLICK_OUTCOMES, LATENCY_BOUNDS_MS, REASONS, MetricsSnapshot

_PREFIX = "stream_bandit_"
_Family = CounterMetricFamily | GaugeMetricFamily


def metrics_of(vitals: MetricsSnapshot, raised: Collection[str], times_raised: Mapping[str, int]) -> Iterator[Metric]:
    counts = vitals.counts
    yield _by(CounterMetricFamily, "decisions", "Decisions written.", "reason", {r: counts[r] for r in REASONS})
    yield _by(CounterMetricFamily, "clicks", "Clicks joined.", "outcome", {o: counts[o] for o in CLICK_OUTCOMES})
    yield CounterMetricFamily(f"{_PREFIX}dead_letters", "Messages that could not be used.", counts["dead_letters"])
    yield CounterMetricFamily(f"{_PREFIX}checkpoint_failures", "Failed checkpoints.", counts["database_failures"])
    refused = {part: counts[f"{part}_failures"] for part in ("decisions", "replies", "dead-letters")}
    yield _by(CounterMetricFamily, "refused_writes", "Writes that Kafka refused.", "topic", refused)
    yield HistogramMetricFamily(
        f"{_PREFIX}decision_latency_seconds",
        "From a request's Kafka timestamp until its decision is handed to the producer.",
        list(zip(map(floatToGoString, LATENCY_BOUNDS_MS / 1000), vitals.latencies.cumsum().tolist(), strict=True)),
        counts["latency_ms"] / 1000,
    )
    yield _by(GaugeMetricFamily, "lag_messages", "Messages not yet read.", "topic", vitals.lag)
    yield _by(GaugeMetricFamily, "click_delay_seconds", "How long clicks take.", "quantile", vitals.click_delays_s)
    yield _by(GaugeMetricFamily, "alarm", "1 while an alarm is raised.", "name", {a: a in raised for a in ADVICE})
    yield _by(CounterMetricFamily, "alarms_raised", "Times that an alarm was raised.", "name", times_raised)
    for name, meaning, value in (
        ("open_impressions", "Impressions kept for their clicks.", vitals.open_impressions),
        ("checkpoint_age_seconds", "Since the last checkpoint.", vitals.checkpoint_age_s),
        ("shards", "Partitions of the requests topic that this worker owns.", vitals.shards),
        ("active_ads", "Ads in the catalog that are not paused.", vitals.active_ads),
        ("learning_paused", "1 while clicks are evidently broken.", vitals.learning_paused),
    ):
        yield GaugeMetricFamily(_PREFIX + name, meaning, value)


def _by(
    kind: type[_Family],
    name: str,
    meaning: str,
    label: str,
    values: Mapping[Any, float],
) -> Metric:
    family = kind(_PREFIX + name, meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([str(key)], value)
    return family

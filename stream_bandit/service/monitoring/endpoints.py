"""Serves /metrics, /healthz and /readyz from a thread of its own."""

import socket
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Protocol

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from stream_bandit.errors import StreamBanditError
from stream_bandit.service.monitoring.snapshot import CLICK_RESULTS, LATENCY_BOUNDS_MS, REASONS, MetricsSnapshot

_PREFIX = "stream_bandit_"
_Family = CounterMetricFamily | GaugeMetricFamily


class Watched(Protocol):
    def collect(self) -> Iterable[Metric]: ...

    def why_not_alive(self) -> str | None: ...

    def why_not_ready(self) -> str | None: ...


class Endpoints(ThreadingHTTPServer):
    def __init__(self, host: str, port: int, watched: Watched) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(watched)
        ProcessCollector(registry=self.registry)
        self.probes: dict[str, Callable[[], str | None]] = {
            "/healthz": watched.why_not_alive,
            "/readyz": watched.why_not_ready,
        }
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise StreamBanditError(
                f"Cannot listen on {host}:{port}: {error.strerror}. Change --metrics-port or --metrics-host."
            ) from None
        threading.Thread(target=self.serve_forever, args=(0.1,), name="endpoints", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Endpoints
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self._answer(HTTPStatus.OK, generate_latest(self.server.registry), CONTENT_TYPE_LATEST)
        elif probe := self.server.probes.get(path):
            trouble = probe()
            self._answer(HTTPStatus.SERVICE_UNAVAILABLE if trouble else HTTPStatus.OK, f"{trouble or 'ok'}\n".encode())
        else:
            self._answer(HTTPStatus.NOT_FOUND, b"Try /metrics, /healthz or /readyz.\n")

    def _answer(self, status: HTTPStatus, body: bytes, content_type: str = "text/plain; charset=utf-8") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """Log nothing, since health checks come every few seconds."""


def prometheus_metrics(
    snapshot: MetricsSnapshot, raised: Collection[str], times_raised: Mapping[str, int]
) -> Iterator[Metric]:
    """Yield the metrics. Every label has a fixed set of values, so the number of series is bounded."""
    counts = snapshot.counts
    yield _by(CounterMetricFamily, "decisions", "Decisions written.", "reason", {r: counts[r] for r in REASONS})
    yield _by(CounterMetricFamily, "clicks", "Clicks joined.", "outcome", {o: counts[o] for o in CLICK_RESULTS})
    yield CounterMetricFamily(f"{_PREFIX}dead_letters", "Messages that could not be used.", counts["dead_letters"])
    yield CounterMetricFamily(f"{_PREFIX}checkpoint_failures", "Failed checkpoints.", counts["database_failures"])
    refused = {part: counts[f"{part}_failures"] for part in ("decisions", "replies", "dead-letters")}
    yield _by(CounterMetricFamily, "refused_writes", "Writes that Kafka refused.", "topic", refused)
    yield HistogramMetricFamily(
        f"{_PREFIX}decision_latency_seconds",
        "From a request's Kafka timestamp until its decision is handed to the producer.",
        list(zip(map(floatToGoString, LATENCY_BOUNDS_MS / 1000), snapshot.latencies.cumsum().tolist(), strict=True)),
        counts["latency_ms"] / 1000,
    )
    yield _by(GaugeMetricFamily, "lag_messages", "Messages not yet read.", "topic", snapshot.lag)
    yield _by(GaugeMetricFamily, "click_delay_seconds", "How long clicks take.", "quantile", snapshot.click_delays_s)
    yield _by(GaugeMetricFamily, "alarm", "1 while an alarm is raised.", "name", {a: a in raised for a in times_raised})
    yield _by(CounterMetricFamily, "alarms_raised", "Times that an alarm was raised.", "name", times_raised)
    for name, meaning, value in (
        ("open_impressions", "Impressions kept for their clicks.", snapshot.open_impressions),
        ("checkpoint_age_seconds", "Since the last checkpoint.", snapshot.checkpoint_age_s),
        ("shards", "Partitions of the requests topic that this worker owns.", snapshot.shards),
        ("active_ads", "Ads in the catalog that are not paused.", snapshot.active_ads),
        ("learning_paused", "1 while clicks are evidently broken.", snapshot.learning_paused),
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

"""Requests that wait in Kafka, and whose clicks follow as they are answered."""

import json
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import pyarrow as pa

from benchmarks.speed import traffic
from benchmarks.speed.deployment import Deployment
from stream_bandit.wire import Codec
from stream_bandit.wire.avro import bodies
from stream_bandit.wire.avro.schemas import own_schema
from tests.wire.registry_server import RegistryServer

_CHUNK = 200_000
_SPAN_S = 600


class Backlog:
    def __init__(self, source, count, registry=None):
        """Writes `count` requests to the source deployment, dated over the last ten minutes."""
        self.count, self._shape = count, source.shape
        self._start_ms, self._ms_each = int(time.time() - _SPAN_S) * 1000, _SPAN_S * 1000 / count
        rng = np.random.default_rng(1)
        self._events = {"clicks": ([], []), "renders": ([], [])}
        for first in range(0, count, _CHUNK):
            times = self._start_ms + (np.arange(first, min(count, first + _CHUNK)) * self._ms_each).astype(np.int64)
            records = traffic.requests(source.shape, rng, times)
            values = _in_three_versions(records, registry) if registry else Codec().encode("request", records)
            for row in np.flatnonzero(rng.random(len(values)) < source.shape.bad_share).tolist():
                values[row] = damaged(values[row], rng)
            source.send_requests(records, values)
            self._add("clicks", *traffic.clicks(rng, records))
            if source.shape.settings.get("renders"):
                self._add("renders", times + 200, traffic.events("render", records["request_id"], times + 200))
        for role, (times, messages) in self._events.items():
            order = np.argsort(times)
            self._events[role] = np.array(times)[order], np.array(messages, object)[order]

    def _add(self, role, times, messages):
        self._events[role][0].extend(times.tolist())
        self._events[role][1].extend(messages)

    def follower(self, deployment):
        """A function that sends the events now due, and returns how many requests have been answered."""
        sent, changed_at = dict.fromkeys(self._events, 0), 0

        def follow():
            nonlocal changed_at
            answered = deployment.answered()
            reached_ms = self._start_ms + min(answered) * len(answered) * self._ms_each
            for role, (times, messages) in self._events.items():
                due = np.searchsorted(times, reached_ms)
                deployment.send(role, messages[sent[role] : due])
                sent[role] = due
            if self._shape.changing_catalog and int(time.time()) > changed_at:
                changed_at = int(time.time())
                paused = self._shape.ad_ids[changed_at % self._shape.ads]
                deployment.publish_ads([{"ad_id": f"new-{changed_at}"}, {"ad_id": paused, "active": False}])
            return sum(answered)

        return follow


def damaged(value, rng):
    cut = rng.integers(11, len(value))
    kinds = (value[:cut], value + b"junk", b'{"request_id": "r"}', value[:10] + rng.bytes(len(value)))
    return kinds[rng.integers(len(kinds))]


def _in_three_versions(records, registry):
    """Our schema, an older one of the producer's, and a newer one with a field of its own, taking turns."""
    ours = own_schema("request").schema
    older = [field for field in ours["fields"] if field["name"] in ("request_id", "time", "context")]
    newer = [*older, {"name": "page", "type": "string"}]
    records = records.append_column(pa.field("page", pa.string(), nullable=False), records["placement"])
    values = [None] * len(records)
    for turn, fields in enumerate((ours["fields"], older, newer)):
        schema = {"type": "record", "name": "AdCall", "fields": fields}
        part = records.select([field["name"] for field in fields]).take(np.arange(turn, len(records), 3))
        values[turn::3] = bodies.write_batch(part, json.dumps(schema), registry.add("requests-value", schema))
    return values


@contextmanager
def waiting(services, shape, count):
    """A backlog, and a function that makes a new deployment to answer it."""
    with ExitStack() as stack:
        source = stack.enter_context(Deployment(services, shape))
        registry = stack.enter_context(RegistryServer()) if shape.registry else None
        settings = {"deadline_s": 0, "topics": {"requests": source.settings.topic("requests")}}
        settings |= {"registry": registry.url} if registry else {}
        yield Backlog(source, count, registry), lambda: Deployment(services, shape, **settings)

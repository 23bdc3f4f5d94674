"""An ad server and its users, written from the schemas alone. It imports nothing of the product.

It keeps its own books, by the documented rules, for tests to compare with `status`.
"""

import heapq
import io
import json
import random
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import fastavro
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec
from fastavro.schema import fingerprint, to_parsing_canonical_form

SCHEMAS = Path(__file__).parents[1] / "schemas"
TOTALS = ("requests", "clicks", "duplicate_clicks", "late_clicks", "orphan_clicks", "mismatched_clicks", "dead_letters")
PATIENCE_S = 120
# The client must not be what delays a failover.
_QUICK_RECONNECTION = {
    "reconnect.backoff.max.ms": 500,
    "topic.metadata.refresh.interval.ms": 1000,
    "metadata.max.age.ms": 900_000,
    "socket.timeout.ms": 5000,
    "socket.connection.setup.timeout.ms": 5000,
}


def now_ms():
    return time.time_ns() // 1_000_000


def wait(condition, what, between=lambda: time.sleep(0.05)):
    """Return the condition's first true value. `what` names it, and may be a function that does."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what() if callable(what) else what}"
        between()
    return value


class Schema:
    """Avro's single-object encoding, unless a registry's `header` is given."""

    def __init__(self, definition, header=None):
        canonical = to_parsing_canonical_form(definition)
        self._header = header or b"\xc3\x01" + bytes.fromhex(fingerprint(canonical, "CRC-64-AVRO"))
        self._writer = fastavro.parse_schema(definition)
        self._reader = fastavro.parse_schema(json.loads(canonical))  # Without logical types, times stay numbers.

    def encode(self, **record):
        body = io.BytesIO()
        fastavro.schemaless_writer(body, self._writer, record)
        return self._header + body.getvalue()

    def decode(self, value):
        assert value.startswith(self._header)
        return fastavro.schemaless_reader(io.BytesIO(value[len(self._header) :]), self._reader)


AD, REQUEST, DECISION, CLICK = (
    Schema(json.loads((SCHEMAS / f"{kind}.avsc").read_text())) for kind in ("ad", "request", "decision", "click")
)


class Decision(NamedTuple):
    request_id: str
    time: int
    placement: str
    user_id: str | None
    context: dict
    ad_id: str | None
    propensity: float
    reason: str
    policy: str


class Users(NamedTuple):
    chance: object  # of a click, given the decision
    delay_s: float = 0.1  # the mean; none takes over six times as long
    sloppy: float = 0.0  # the share of clicks that come with a duplicate, a mismatch or an orphan


class Client:
    def __init__(self, brokers, prefix, window_s):
        self.prefix, self._window_ms, self.luck = prefix, window_s * 1000, random.Random(0)
        self.config = {"bootstrap.servers": brokers, "log_level": 0, **_QUICK_RECONNECTION}
        self._producer = self._new_producer()
        self._consumer = self._new_consumer()
        self.admin = AdminClient(self.config)
        self._due = []
        self.on_wait = lambda: None
        self.decision_schema = DECISION
        self.users = None
        self.sent = 0
        self.unanswered = set()
        self.decisions = {}  # the first for each request, in the order they were read
        self.worst_wait_ms = 0  # from a request's time until its first decision was read
        self.overruled = 0  # later decisions that name another ad than the first
        self.totals, self.impressions, self.clicks, self._clicked = Counter(), Counter(), Counter(), set()

    def _new_producer(self):
        return Producer({**self.config, "enable.idempotence": True, "message.timeout.ms": 0, "linger.ms": 2})

    def refresh(self):
        """Forget what is known of the topics, after they have changed."""
        self.flush()
        self._producer = self._new_producer()

    def _new_consumer(self):
        eager = {"fetch.wait.max.ms": 20, "fetch.queue.backoff.ms": 10}
        return Consumer({**self.config, **eager, "group.id": f"{self.prefix}client", "enable.auto.commit": False})

    def close(self):
        self._producer.purge()
        self._consumer.close()

    def follow_decisions(self, partitions):
        topic = self.prefix + "decisions"
        self._consumer.incremental_assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in partitions])

    def send(self, role, value, key=None, **options):
        while True:
            try:
                return self._producer.produce(self.prefix + role, value, key, **options)
            except BufferError:
                self._producer.poll(0.05)

    def flush(self):
        assert self._producer.flush(PATIENCE_S) == 0

    def add_ads(self, ad_ids, **fields):
        for ad_id in ad_ids:
            self.send("catalog", AD.encode(ad_id=ad_id, **fields), ad_id)
        self.flush()

    def expect_request(self):
        request_id = f"r{self.sent}"
        self.sent += 1
        self.unanswered.add(request_id)
        self.totals["requests"] += 1
        return request_id

    def give_up_on(self, request_ids):
        self.unanswered.difference_update(request_ids)
        self.totals["requests"] -= len(request_ids)

    def request(self, count=1, schema=REQUEST, timestamp=0, partition=-1, keyed=True, **fields):
        """Send requests and return their ids. `timestamp` is Kafka's, and by default the request's time too."""
        request_ids = [self.expect_request() for _ in range(count)]
        for request_id in request_ids:
            value = schema.encode(**{"request_id": request_id, "time": timestamp or now_ms(), **fields})
            key = fields.get("user_id", request_id) if keyed else None
            self.send("requests", value, key, timestamp=timestamp, partition=partition)
        return request_ids

    def click(self, request_id, at=None, ad_id=None, **options):
        """Send an unkeyed click, and book it as what it must turn out to be."""
        at = at or now_ms()
        self.send_click(request_id, at, ad_id, **options)
        self.book_click(request_id, at, ad_id)

    def send_click(self, request_id, at=None, ad_id=None, **options):
        self.send("clicks", CLICK.encode(request_id=request_id, time=at or now_ms(), ad_id=ad_id), **options)

    def book_click(self, request_id, at, ad_id=None):
        decision = self.decisions.get(request_id)
        if decision is None or decision.ad_id is None:
            self.totals["orphan_clicks"] += 1
        elif ad_id not in (None, decision.ad_id):
            self.totals["mismatched_clicks"] += 1
        elif at - decision.time > self._window_ms:
            self.totals["late_clicks"] += 1
        elif request_id in self._clicked:
            self.totals["duplicate_clicks"] += 1
        else:
            self._clicked.add(request_id)
            self.totals["clicks"] += 1
            self.clicks[decision.ad_id] += 1

    def poll(self, timeout_s):
        """Read decisions, and send the clicks that are due."""
        for message in self._consumer.consume(5000, timeout_s):
            if not message.error():
                record = self.decision_schema.decode(message.value())
                assert message.key().decode() == record["request_id"]
                self._take(Decision(*map(record.get, Decision._fields)))
        while self._due and self._due[0][0] <= time.monotonic():
            _, request_id, ad_id = heapq.heappop(self._due)
            self.click(request_id, ad_id=ad_id or None)
        self._producer.poll(0)

    def _take(self, decision):
        first = self.decisions.setdefault(decision.request_id, decision)
        if first is not decision:
            self.overruled += first.ad_id != decision.ad_id
            return
        self.unanswered.remove(decision.request_id)
        self.worst_wait_ms = max(self.worst_wait_ms, now_ms() - decision.time)
        if decision.ad_id is None:
            return
        self.impressions[decision.ad_id] += 1
        if self.users and self.luck.random() < self.users.chance(decision):
            request_id, ad_id = decision.request_id, decision.ad_id
            clicks = [(request_id, self.luck.choice(["", ad_id]))]
            if self.luck.random() < self.users.sloppy:
                clicks.append(self.luck.choice([(request_id, ""), (request_id, "other"), (f"no-{request_id}", "")]))
            for click in clicks:
                delay_s = self.users.delay_s * min(6, self.luck.expovariate(1))
                heapq.heappush(self._due, (time.monotonic() + delay_s, *click))

    def wait(self, condition, what, poll_s=0.005):
        wait(lambda: self.on_wait() or condition(), what, lambda: self.poll(poll_s))

    def await_answers(self):
        self.wait(lambda: not self.unanswered, lambda: f"{len(self.unanswered)} of {self.sent} decisions")

    def ask(self, count=1, **fields):
        """Send requests, and return their decisions."""
        request_ids = self.request(count, **fields)
        self.await_answers()
        return [self.decisions[request_id] for request_id in request_ids]

    def finish(self):
        """Wait until every request is answered and every click is sent."""
        self.await_answers()
        self.wait(lambda: not self._due, "the last clicks")
        self.flush()

    def books(self):
        return {
            "totals": {name: self.totals[name] for name in TOTALS},
            "ads": {ad_id: (shown, self.clicks[ad_id]) for ad_id, shown in self.impressions.items()},
        }

    def size_of(self, role, partition=0):
        [end] = self.admin.list_offsets({TopicPartition(self.prefix + role, partition): OffsetSpec.latest()}).values()
        return end.result().offset

    def dead_letters(self):
        consumer, messages, count = self._new_consumer(), [], self.size_of("dead-letters")
        consumer.assign([TopicPartition(self.prefix + "dead-letters", 0, OFFSET_BEGINNING)])
        self.wait(lambda: messages.extend(consumer.consume(1000, 0.05)) or len(messages) >= count, "dead letters")
        consumer.close()
        return [
            {"key": message.key(), "value": message.value(), **{n: v.decode() for n, v in message.headers()}}
            for message in messages
        ]

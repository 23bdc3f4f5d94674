"""Two things that answer the market's requests. `events` holds the times and request ids of clicks and renders."""

import random
import zlib

import pyarrow as pa

from benchmarks.rules.market import WINDOW_S
from stream_bandit import Engine, wire
from stream_bandit.policies import DEFAULT_POLICY
from stream_bandit.wire.avro.schemas import own_schema
from tests.simulated.deployment import Deployment
from tests.simulated.process import Crash

SHARDS = 4


class Workers:
    """Two workers. Now and then one dies in the middle of a step, and a new one takes its place."""

    def __init__(self, ads, seed, start, crash_every_ms, renders=False):
        settings = {"policy": DEFAULT_POLICY, "window_s": WINDOW_S, "seed": seed, "renders": renders}
        self.deployment = Deployment(shards=SHARDS, ads="", **settings)
        self._set_time(start)
        for ad in ads:
            self.deployment.put_ad(**ad)
        self.crashes = 0
        self._luck, self._crash_every_ms = random.Random(seed), crash_every_ms
        self._codec, self._read, self._unanswered = wire.Codec(), [0] * SHARDS, {}

    def _set_time(self, now):
        self.deployment.clock.elapsed += max(0, now - self.deployment.clock.now_ms())

    def _encoded(self, kind, records):
        own = own_schema(kind)
        defaults = {name: field["default"] for name, field in own.fields.items() if "default" in field}
        return self._codec.encode(kind, pa.RecordBatch.from_pylist([defaults | r for r in records], own.arrow))

    def exchange(self, requests, events, start, end):
        deployment = self.deployment
        self._set_time(end)
        for request, value in zip(requests, self._encoded("request", requests), strict=True):
            key = request["user_id"].encode()
            deployment.cluster.append("requests", zlib.crc32(key) % SHARDS, value, key)
            self._unanswered[request["request_id"]] = request
        for kind, happened in events.items():
            for value in self._encoded(kind, [{"request_id": id_, "time": time} for time, id_ in happened]):
                deployment.cluster.append(f"{kind}s", zlib.crc32(value) % 2 if kind == "click" else 0, value)
        while len(deployment.processes) < 2:
            deployment.start()
        if self._luck.random() < (end - start) / self._crash_every_ms:
            self._luck.choice(deployment.processes).crash_after(self._luck.randrange(20))
        for _ in range(4):
            deployment.clock.elapsed += 20
            for process in list(deployment.processes):
                try:
                    process.step()
                except Crash:
                    process.broker.deliver(self._luck.randrange(len(process.broker.outgoing) + 1))
                    deployment.kill(process)
                    self.crashes += 1
        return list(self._new_decisions())

    def _new_decisions(self):
        """Raises KeyError if a request is answered twice."""
        for shard, log in enumerate(self.deployment.cluster.topics["decisions"].logs):
            values, self._read[shard] = [entry[1] for entry in log[self._read[shard] :]], len(log)
            records = self._codec.decode("decision", values).records
            for ad_id, request_id in zip(records["ad_id"].to_pylist(), records["request_id"].to_pylist(), strict=True):
                yield ad_id, self._unanswered.pop(request_id)


class OneEngine:
    def __init__(self, ads, seed, policy, renders=False):
        self._engine = Engine(policy, window_s=WINDOW_S, seed=seed, renders=renders)
        self._engine.upsert_ads(ads)

    def exchange(self, requests, events, start, end):
        for kind, observe in (("render", self._engine.observe_renders), ("click", self._engine.observe_clicks)):
            if events[kind]:
                times, request_ids = zip(*events[kind], strict=True)
                observe(list(request_ids), list(times))
        if not requests:
            return []
        out = self._engine.decide(**{name: [request[name] for request in requests] for name in requests[0]})
        return zip(out.ad_id.tolist(), requests, strict=True)

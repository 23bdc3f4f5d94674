"""Users and a click tracker for the in-memory deployment, a second at a time."""

import heapq
from collections import Counter

import numpy as np

import stream_bandit
from tests.alarms import alarms
from tests.simulated.deployment import Deployment

__all__ = ["Site", "alarms", "events"]


class Site(Deployment):
    def __init__(self, workers=1, rates=None, **settings):
        self.rates = rates or {"a": 0.05, "b": 0.3, "c": 0.1}
        super().__init__(ads=self.rates, **{"window_s": 60, "checkpoint_s": 2, "deadline_s": 10, **settings})
        self.mean_delay_s = 3
        self.track = self.click  # Replace it to break the tracker.
        self.display = self.render if self.settings.renders else lambda request_id: None
        self._rng, self._due, self._seen = np.random.default_rng(5), [], Counter()
        for _ in range(workers):
            self.start()
        self.run()

    def play(self, seconds, per_s=10, **fields):
        """Returns each ad's share of the decisions."""
        shown = Counter()
        for _ in range(seconds):
            for shard in self._rng.integers(2, size=self._rng.poisson(per_s)).tolist():
                self.request(shard, **fields)
            self.run(1, step_ms=1000)
            for decision in self._new_decisions():
                shown[decision["ad_id"]] += 1
                self.display(decision["request_id"])
                if self._rng.random() < self.rates.get(decision["ad_id"], 0):
                    delay_ms = int(1000 * self._rng.exponential(self.mean_delay_s))
                    heapq.heappush(self._due, (self.clock.now_ms() + delay_ms, decision["request_id"]))
            while self._due and self._due[0][0] <= self.clock.now_ms():
                time, request_id = heapq.heappop(self._due)
                self.track(request_id, time=time)
        return Counter({ad_id: count / shown.total() for ad_id, count in shown.items()})

    def render(self, request_id):
        render = {"request_id": request_id, "time": self.clock.now_ms()}
        self.cluster.append("renders", 0, stream_bandit.encode("render", render))

    def _new_decisions(self):
        for shard, log in enumerate(self.cluster.topics["decisions"].logs):
            yield from (stream_bandit.decode("decision", value) for _, value, *_ in log[self._seen[shard] :])
            self._seen[shard] = len(log)

    def ad(self, ad_id):
        return next(ad for ad in self.store.status()["ads"] if ad["ad_id"] == ad_id)


def events(logs, name):
    return [entry for entry in logs if entry["event"] == name]

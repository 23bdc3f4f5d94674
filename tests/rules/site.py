"""Traffic for one engine, with clicks that come late."""

from collections import Counter, defaultdict

import numpy as np

from stream_bandit import Engine
from tests.rules.helpers import HOUR, MIDNIGHT, MINUTE


def two_minutes(luck, count):
    return np.full(count, 2 * MINUTE)


def long_tailed(luck, count):
    return np.minimum(luck.lognormal(np.log(MINUTE), 1.2, count), 29 * MINUTE).astype(int)


class Site:
    """Times count from midnight."""

    def __init__(self, *ads, policy="thompson", seed=0, delay=two_minutes, **options):
        self.engine = Engine(policy, seed=seed, **options)
        self.engine.upsert_ads(ads)
        self.luck, self._delay, self._sent = np.random.default_rng(seed), delay, 0
        self._clicked, self._due = np.empty(0, int), np.empty(0, int)
        self._by_hour = defaultdict(Counter)

    def serve(self, now, count, rate=0, **request):
        """`rate` is the click rate, or a function that gives it for the ads chosen. Returns the ids and decisions."""
        self.report_clicks(now)
        ids, self._sent = np.arange(self._sent, self._sent + count), self._sent + count
        out = self.engine.decide(ids, MIDNIGHT + now, **request)
        clicked = ids[(self.luck.random(count) < (rate(out.ad_id) if callable(rate) else rate)) & (out.propensity > 0)]
        self._clicked = np.append(self._clicked, clicked)
        self._due = np.append(self._due, now + self._delay(self.luck, len(clicked)))
        self._by_hour[now // HOUR].update(out.ad_id.tolist())
        return ids, out

    def report_clicks(self, until):
        if (is_due := self._due <= until).any():
            self.engine.observe_clicks(self._clicked[is_due], MIDNIGHT + self._due[is_due])
            self._clicked, self._due = self._clicked[~is_due], self._due[~is_due]

    def restart(self):
        self.engine = Engine.restore(self.engine.snapshot())

    def arm(self, ad_id):
        return next(arm for arm in self.engine.arms() if arm["ad_id"] == ad_id)

    def hourly(self, ad_id, hours):
        return np.array([self._by_hour[hour][ad_id] for hour in range(hours)])

    def geos(self, count, german_share):
        return {"geo": np.where(self.luck.random(count) < german_share, "de", "us")}

"""The ads and the traffic of a fault run, and the check that every limit, cap and bill is exact at its end."""

import random
from collections import Counter

from tests.client import AD, Users
from tests.deployment import USER_ID

_RATES = {"A": 0.02, "B": 0.05, "C": 0.1, "D": 0.08}
_CAP = 3
_TOP_SHARE, _FEED_SHARE, _UNKEYED_SHARE = 0.25, 0.15, 0.1


class Market:
    """Four ads run everywhere. Limited ads outbid them at the top of the page, and one with a cap fills the feed."""

    def __init__(self, client, per_second, seed):
        self._client, self._per_second, self._luck = client, per_second, random.Random(seed)
        self._prices, self._limits = {}, {}
        for ad_id, pricing, bid in [("A", "cpm", 60_000), ("B", "cpc", 1300), ("C", "cpc", 700), ("D", "cpc", 900)]:
            self._publish(ad_id, pricing, bid)
        self._publish("capped", "cpc", 500, placements=["feed"], frequency_cap=_CAP, frequency_window_s=86_400)
        client.flush()
        client.users = Users(lambda decision: _RATES.get(decision.ad_id, 0.05), delay_s=0.5, sloppy=0.2)

    def _publish(self, ad_id, pricing, bid, **rules):
        self._prices[ad_id] = pricing, bid
        self._client.send("catalog", AD.encode(ad_id=ad_id, pricing=pricing, bid_micros=bid, **rules), ad_id)

    def add_limited_ad(self, seconds):
        """Its limit is reached after about this long, so it is at stake during the fault that follows."""
        ad_id, impressions = f"limited-{len(self._limits)}", round(seconds * self._per_second * _TOP_SHARE)
        limit = (
            {"max_impressions": impressions} if len(self._limits) % 2 else {"total_budget_micros": 5000 * impressions}
        )
        self._limits[ad_id] = impressions
        self._publish(ad_id, "cpm", 5_000_000, placements=["top"], **limit)

    def send(self, count):
        """Each user is seen for a few seconds, in requests both with and without a key."""
        for _ in range(count):
            draw, fields = self._luck.random(), {"context": {"geo": "de"}}
            if draw < _TOP_SHARE:
                fields["placement"] = "top"
            elif draw < _TOP_SHARE + _FEED_SHARE:
                user = self._client.sent // 50 + self._luck.randrange(100)
                fields |= {"placement": "feed", "candidates": ["capped"], "user_id": f"{USER_ID}-{user}"}
            self._client.request(keyed=self._luck.random() >= _UNKEYED_SHARE, **fields)

    def unfilled(self):
        """The limited ads that have impressions left."""
        return [ad_id for ad_id, limit in self._limits.items() if self._client.impressions[ad_id] < limit]

    def check_limits(self):
        shown = self._client.impressions
        passed = {ad_id: (shown[ad_id], limit) for ad_id, limit in self._limits.items() if shown[ad_id] > limit}
        assert not passed, f"Ads were shown more often than their limits allow: {passed}"

    def audit(self, status):
        client = self._client
        assert {ad_id: client.impressions[ad_id] for ad_id in self._limits} == self._limits
        feed = [decision for decision in client.decisions.values() if decision.user_id]
        asked = Counter(decision.user_id for decision in feed)
        shown = Counter(decision.user_id for decision in feed if decision.ad_id)
        wrong = {user: shown[user] for user, count in asked.items() if shown[user] != min(count, _CAP)}
        assert not wrong, f"With a cap of {_CAP}, these users were shown the wrong number: {wrong}"
        owed = {
            ad_id: client.clicks[ad_id] * bid if pricing == "cpc" else client.impressions[ad_id] * bid // 1000
            for ad_id, (pricing, bid) in self._prices.items()
        }
        billed = {ad["ad_id"]: ad["spend_micros"] for ad in status["ads"]}
        assert billed == owed, f"{billed} was billed, but {owed} is owed"
        assert status["totals"]["forwarded_requests"] > 0

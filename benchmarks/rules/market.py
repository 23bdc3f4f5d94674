"""A made-up ad market with known click rates: 200 ads under every kind of rule, and a day's curve of traffic."""

from itertools import compress

import numpy as np

MIDNIGHT = 1_751_328_000_000  # 2025-07-01T00:00:00Z
HOUR, DAY = 3_600_000, 86_400_000
WINDOW_S = 1800
PLACEMENTS = {"top": 1.6, "feed": 1.0, "side": 0.4}  # with how much each lifts click rates
GEOS, DEVICES = ["us", "de", "fr", "jp", "br"], ["phone", "desktop"]
TOPICS = ["golf", "cars", "news", "food", "travel", "crime"]
SCHEDULES = [["mon-fri 09:00-17:00"], ["22:30-01:15"], ["tue 06:00-12:00", "sat,sun"], ["00:20-23:40"]]


def traffic_share(start, end):
    """The part of a day's requests between two times. The evening peak is four times the morning's trough."""
    start, end = (time / DAY - 0.6 * np.sin(2 * np.pi * (time / DAY - 0.2)) / (2 * np.pi) for time in (start, end))
    return end - start


class Market:
    def __init__(self, seed, daily_requests, start=MIDNIGHT):
        self.rng, self.daily_requests = np.random.default_rng(seed), daily_requests
        self.rates, self._sent = {}, 0
        self.ads = [self._ad(number, start) for number in range(200)]

    def _ad(self, number, start):
        rng, ad_id, scale = self.rng, f"ad{number:03}", self.daily_requests / 1_000_000
        rate = self.rates[ad_id] = float(np.clip(rng.lognormal(np.log(0.04), 0.5), 0.01, 0.2))
        bid = int(rng.lognormal(np.log(300_000), 0.4))
        ad = {"ad_id": ad_id}
        if number < 24:  # Bids high enough that the traffic can fill these budgets. Some pairs share one.
            bid = int(rng.uniform(60_000, 90_000) / rate)
            ad |= {"pricing": "cpc", "bid_micros": bid, "campaign_id": f"big{number // 2 if number < 12 else number}"}
            budget = int(bid * scale * rng.integers(1000, 1500))
            return ad | {"daily_budget_micros" if number < 20 else "total_budget_micros": budget}
        if number < 110:
            ad |= {"pricing": "cpc", "bid_micros": bid}
        elif number < 190:
            ad |= {"pricing": "cpm", "bid_micros": bid * 60}
            spend = int(ad["bid_micros"] * scale * rng.uniform(2, 8))
            limits = [{"daily_budget_micros": spend}, {"total_budget_micros": spend}]
            ad |= [*limits, {"max_impressions": int(5000 * scale)}][number % 3]
            if number % 4 == 0:
                ad["campaign_id"] = f"flat{number % 24}"
        if rng.random() < 0.4:
            ad["placements"] = rng.choice(list(PLACEMENTS), 2, replace=False).tolist()
        if rng.random() < 0.5:
            ad["targeting"] = {"geo": rng.choice(GEOS, 3, replace=False).tolist(), "device": [DEVICES[number % 2]]}
        if rng.random() < 0.3:
            ad["starts_at"] = start + int(rng.integers(-DAY, DAY))
            ad["ends_at"] = ad["starts_at"] + int(rng.integers(HOUR, 2 * DAY))
        if rng.random() < 0.4:
            ad |= {"frequency_cap": int(rng.integers(1, 4)), "frequency_window_s": int(rng.choice([3600, 86_400]))}
            if number % 2 and number >= 110:
                ad["frequency_scope"] = "advertiser"
            elif "campaign_id" in ad:
                ad["frequency_scope"] = "campaign"
        if rng.random() < 0.2:
            ad["targeting"] = {**ad.get("targeting", {}), "topic": rng.choice(TOPICS[:-1], 2, replace=False).tolist()}
        if rng.random() < 0.3:
            ad["targeting_not"] = {"topic": TOPICS[-1:]} if number % 2 else {"geo": [GEOS[number % 5]]}
        if rng.random() < 0.25:
            ad["schedule"] = SCHEDULES[rng.integers(len(SCHEDULES))]
        return ad | {"advertiser_id": f"brand{number // 4}"}

    def requests(self, start, end, count=None):
        rng = self.rng
        count = rng.poisson(self.daily_requests * traffic_share(start, end)) if count is None else count
        self._sent += count
        columns = zip(
            range(self._sent - count, self._sent),
            np.sort(rng.integers(start, end, count)).tolist(),
            rng.choice(list(PLACEMENTS), count).tolist(),
            (rng.random(count) ** 2 * self.daily_requests / 20).astype(int).tolist(),
            rng.choice(GEOS, count).tolist(),
            rng.choice(DEVICES, count).tolist(),
            (rng.random((count, len(TOPICS))) < 0.25).tolist(),
            strict=True,
        )
        return [
            {
                "request_id": f"r{number}",
                "time": time,
                "placement": placement,
                "user_id": f"u{user}",
                "context": {"geo": geo, "device": device},
                "tags": {"topic": list(compress(TOPICS, topics))},
            }
            for number, time, placement, user, geo, device, topics in columns
        ]

    def render_delay(self):
        """None for an ad that is never displayed, as one in five is not. The median is two seconds."""
        return min(int(self.rng.lognormal(np.log(2000), 1)), 60_000) if self.rng.random() < 0.8 else None

    def click_delay(self, ad_id, request):
        """None for no click. The median is a minute, and about one click in a hundred misses the window."""
        if self.rng.random() < self.rates[ad_id] * PLACEMENTS[request["placement"]]:
            return int(self.rng.lognormal(np.log(60_000), 1.5))
        return None

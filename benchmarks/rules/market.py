"""A made-up ad market with known click rates: 200 ads under every kind of rule, and a day's curve of traffic.

It also has a bot, an ad whose click rate jumps, and an audience that sleeps from 14:00 until midnight.
"""

from itertools import compress

import numpy as np

MIDNIGHT = 1_751_328_000_000  # 2025-07-01T00:00:00Z
HOUR, DAY = 3_600_000, 86_400_000
WINDOW_S = 1800
PLACEMENTS = {"top": 1.6, "feed": 1.0, "side": 0.4}  # with how much each lifts click rates
GEOS, DEVICES = ["us", "de", "fr", "jp", "br"], ["phone", "desktop"]
TOPICS = ["golf", "cars", "news", "food", "travel", "crime"]
SCHEDULES = [["mon-fri 09:00-17:00"], ["22:30-01:15"], ["tue 06:00-12:00", "sat,sun"], ["00:20-23:40"]]

BOT, BOT_SHARE, BOT_AD = "bot", 0.02, "drained"  # This user clicks that ad whenever it is shown.
JUMP_AT = DAY + 12 * HOUR  # The rate of the ad "jumps" rises tenfold so long after the start.
SLEEPERS, SLEEPERS_SHARE, ASLEEP_FROM = "nz", 0.1, 14 * HOUR


def traffic_share(start, end):
    """The part of a day's requests between two times. The evening peak is four times the morning's trough."""
    start, end = (time / DAY - 0.6 * np.sin(2 * np.pi * (time / DAY - 0.2)) / (2 * np.pi) for time in (start, end))
    return end - start


class Market:
    def __init__(self, seed, daily_requests, start=MIDNIGHT):
        self.rng, self.daily_requests = np.random.default_rng(seed), daily_requests
        self.rates, self._sent, self._start = {}, 0, start
        self.ads = [self._ad(number, start) for number in range(192)] + self._special_ads(start)

    def _special_ads(self, start):
        scale, end = self.daily_requests / 1_000_000, start + 2 * DAY
        flat, sleepers = {"pricing": "cpm", "bid_micros": 1_000_000}, {"targeting": {"geo": [SLEEPERS]}}

        def clicks(bid, budget, count):
            return {"pricing": "cpc", "bid_micros": bid, budget: int(bid * count * scale)}

        ads = {
            "goal": {**flat, "impression_goal": int(60_000 * scale), "ends_at": end},
            "narrow_goal": {"impression_goal": int(8000 * scale), "ends_at": end, **sleepers, "placements": ["top"]},
            "hopeless_goal": {"impression_goal": int(40_000 * scale), "ends_at": end, "placements": ["side"]}
            | {"targeting": {"geo": ["jp"], "device": ["phone"], "topic": ["golf"]}},
            "sponsor": {**flat, "priority": 1, "targeting": {"geo": ["br"]}, "schedule": ["12:00-13:00"]},
            "sleeps": clicks(3_000_000, "daily_budget_micros", 400) | sleepers,
            "flight": clicks(3_000_000, "total_budget_micros", 1500) | {"ends_at": end},
            "jumps": clicks(12_000_000, "daily_budget_micros", 500),
            BOT_AD: clicks(3_000_000, "daily_budget_micros", 500),
        }
        self.rates |= dict.fromkeys(ads, 0.04) | {"jumps": 0.01}
        return [{"ad_id": ad_id, **fields} for ad_id, fields in ads.items()]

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
        times, users = np.sort(rng.integers(start, end, count)), rng.random(count) ** 2 * self.daily_requests / 20
        is_sleeper = (rng.random(count) < SLEEPERS_SHARE) & (times % DAY < ASLEEP_FROM)
        columns = zip(
            range(self._sent - count, self._sent),
            times.tolist(),
            rng.choice(list(PLACEMENTS), count).tolist(),
            np.where(rng.random(count) < BOT_SHARE, -1, users).astype(int).tolist(),
            np.where(is_sleeper, SLEEPERS, rng.choice(GEOS, count)).tolist(),
            rng.choice(DEVICES, count).tolist(),
            (rng.random((count, len(TOPICS))) < 0.25).tolist(),
            strict=True,
        )
        return [
            {
                "request_id": f"r{number}",
                "time": time,
                "placement": placement,
                "user_id": BOT if user < 0 else f"u{user}",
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
        rate = self.rates[ad_id] * PLACEMENTS[request["placement"]]
        if request["user_id"] == BOT:
            rate = ad_id == BOT_AD
        elif ad_id == "jumps" and request["time"] >= self._start + JUMP_AT:
            rate *= 10
        if self.rng.random() < rate:
            return int(self.rng.lognormal(np.log(60_000), 1.5))
        return None

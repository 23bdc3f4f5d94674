"""Simulated traffic with known click rates and late clicks, served by the public engine."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from stream_bandit import Engine

START = 1_750_000_000_000
WINDOW_S = 600


@dataclass(frozen=True)
class World:
    rates: list[list[float]]  # by audience, then ad; the audiences are equally large
    gap_ms: int = 1000
    mean_delay_ms: int = 60_000
    bids: tuple[tuple[str, int], ...] = ()  # by ad: its pricing and bid_micros

    @property
    def ad_ids(self):
        return [f"ad{at}" for at in range(len(self.rates[0]))]

    def revenue(self, rates):
        """Micros an impression, at these click rates by ad."""
        return np.transpose(
            [
                rate * bid if kind == "cpc" else 0 * rate + bid / 1000
                for rate, (kind, bid) in zip(np.transpose(rates), self.bids, strict=True)
            ]
        )

    def truth(self, policy, revenue=False):
        """The click rate, or the revenue, of `random` or of `fixed:ad=...`."""
        by_ad = np.mean(self.revenue(self.rates) if revenue else self.rates, axis=0)
        return by_ad.mean() if policy == "random" else by_ad[self.ad_ids.index(policy.removeprefix("fixed:ad="))]

    def serve(self, policy, rows, seed, floor=0.01, batch=100):
        """The joined log, with each impression's true click rate in `rate` and, with bids, its worth in `revenue`."""
        rng = np.random.default_rng([seed, 1])
        engine = Engine(policy, window_s=WINDOW_S, floor=floor, seed=seed)
        prices = [{"pricing": kind, "bid_micros": bid} for kind, bid in self.bids] or [{}] * len(self.ad_ids)
        engine.upsert_ads({"ad_id": ad_id, **price} for ad_id, price in zip(self.ad_ids, prices, strict=True))
        ids, time = np.arange(rows).astype(str), START + self.gap_ms * np.arange(rows)
        audience, luck = rng.integers(len(self.rates), size=rows), rng.random(rows)
        click_time = time + np.minimum(rng.exponential(self.mean_delay_ms, rows), 1000 * WINDOW_S).astype(int)
        ad_id, (propensity, rate), due = np.empty(rows, object), np.zeros((2, rows)), np.empty(0, int)
        rates, place = np.array(self.rates), {name: at for at, name in enumerate(self.ad_ids)}
        for start in range(0, rows, batch):
            now = slice(start, start + batch)
            arrived = click_time[due] <= time[start]
            engine.observe_clicks(ids[due[arrived]], click_time[due[arrived]])
            engine.advance(int(time[start]))
            out = engine.decide(ids[now], time[now], context={"audience": audience[now]})
            ad_id[now], propensity[now] = out.ad_id, out.propensity
            rate[now] = rates[audience[now], [place[name] for name in out.ad_id]]
            due = np.append(due[~arrived], start + np.flatnonzero(luck[now] < rate[now]))
        click = luck < rate
        columns = {"time": time, "audience": audience, "ad_id": ad_id, "propensity": propensity, "rate": rate}
        if self.bids:
            ad = np.array([place[name] for name in ad_id])
            columns |= {name: [prices[at][name] for at in ad] for name in prices[0]}
            columns["revenue"] = self.revenue(self.rates)[audience, ad]
        return pa.table({**columns, "click": click, "click_time": pa.array(click_time, mask=~click)})


FIVE_ADS = World([[0.02, 0.03, 0.04, 0.05, 0.06]])
TWO_AUDIENCES = World([[0.08, 0.02, 0.04], [0.02, 0.08, 0.04]])
# The ad that is clicked most earns least.
PRICED = World(
    [[0.02, 0.03, 0.04, 0.05, 0.1]],
    bids=(("cpc", 1_500_000), ("cpc", 500_000), ("cpm", 12_000_000), ("cpc", 400_000), ("cpc", 50_000)),
)
RARE_CLICKS = World([list(np.linspace(0.005, 0.015, 10))])

"""Simulated days under every rule: python -m benchmarks.rules.day limits | revenue.

`limits` runs real workers on four shards, with Kafka in memory, SQLite and crashes. `revenue` runs one engine
for each way of choosing. The referee judges every ad served in both.
"""

import argparse
import heapq
import random
import zlib
from collections import Counter, defaultdict
from unittest.mock import patch

import numpy as np
import structlog

from benchmarks.rules.market import DAY, HOUR, MIDNIGHT, WINDOW_S, Market, traffic_share
from benchmarks.rules.referee import Referee
from stream_bandit import Engine, encode, wire
from stream_bandit.policies import DEFAULT_POLICY, POLICIES, Policy
from tests.simulated.deployment import Deployment
from tests.simulated.process import Crash

SHARDS = 4


class Workers:
    """Two workers. Now and then one dies in the middle of a step, and a new one takes its place."""

    def __init__(self, ads, seed, start, crash_every_ms):
        self.deployment = Deployment(shards=SHARDS, ads="", policy=DEFAULT_POLICY, window_s=WINDOW_S, seed=seed)
        self._set_time(start)
        for ad in ads:
            self.deployment.put_ad(**ad)
        self.crashes = 0
        self._luck, self._crash_every_ms = random.Random(seed), crash_every_ms
        self._codec, self._read, self._answered = wire.Codec(), [0] * SHARDS, set()

    def _set_time(self, now):
        self.deployment.clock.elapsed += max(0, now - self.deployment.clock.now_ms())

    def exchange(self, requests, clicks, start, end):
        deployment = self.deployment
        self._set_time(end)
        for request in requests:
            key = request["user_id"].encode()
            deployment.cluster.append("requests", zlib.crc32(key) % SHARDS, encode("request", request), key)
        for time, request_id in clicks:
            deployment.cluster.append("clicks", time % 2, encode("click", {"request_id": request_id, "time": time}))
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
        for shard, log in enumerate(self.deployment.cluster.topics["decisions"].logs):
            values, self._read[shard] = [entry[1] for entry in log[self._read[shard] :]], len(log)
            for decision in wire.to_dicts(self._codec.decode("decision", values).records):
                assert decision["request_id"] not in self._answered
                self._answered.add(decision["request_id"])
                yield decision["ad_id"], decision


class OneEngine:
    def __init__(self, ads, seed, policy):
        self._engine = Engine(policy, window_s=WINDOW_S, seed=seed)
        self._engine.upsert_ads(ads)

    def exchange(self, requests, clicks, start, end):
        self._engine.observe_clicks([click[1] for click in clicks], [click[0] for click in clicks])
        if not requests:
            return []
        out = self._engine.decide(**{name: [request[name] for request in requests] for name in requests[0]})
        return zip(out.ad_id.tolist(), requests, strict=True)


def play(market, server, start, end, tick_ms):
    """Returns the micros that each account spent, by the hour of the request, and those of each ad."""
    referee, due = Referee(market.ads), []
    by_hour, by_ad = defaultdict(Counter), Counter()
    for now in range(start, end + 2000 * WINDOW_S, tick_ms):
        clicks = []
        while due and due[0][0] < now + tick_ms:
            clicks.append(heapq.heappop(due))
        requests = market.requests(now, now + tick_ms) if now < end else []
        for ad_id, request in server.exchange(requests, clicks, now, now + tick_ms):
            if ad_id is None:
                continue
            referee.serve(ad_id, request)
            ad, delay = referee.ads[ad_id], market.click_delay(ad_id, request)
            if delay is not None:
                heapq.heappush(due, (request["time"] + delay, request["request_id"]))
            paid = {"cpm": 0.001, "cpc": delay is not None and delay <= 1000 * WINDOW_S}.get(ad.get("pricing"), 0)
            by_hour[referee.account(ad)][(request["time"] - start) // HOUR] += paid * ad.get("bid_micros", 0)
            by_ad[ad_id] += paid * ad.get("bid_micros", 0)
    return by_hour, by_ad


def big_budgets(market, name):
    referee = Referee(market.ads)
    return {referee.account(ad): referee.limit(ad, name) for ad in market.ads[:24] if name in ad}


def measure_limits(options):
    market = Market(options.seed, options.requests)
    workers = Workers(market.ads, options.seed, MIDNIGHT, crash_every_ms=HOUR)
    by_hour, by_ad = play(market, workers, MIDNIGHT, MIDNIGHT + options.days * DAY, 60_000)
    stored = {ad["ad_id"]: ad["spend_micros"] for ad in workers.deployment.store.status()["ads"]}
    print(f"No rule broken, through {workers.crashes} crashes.")
    gap = max(abs(spend - by_ad[ad_id]) for ad_id, spend in stored.items())
    print(f"Stored spend differs from the referee's by at most {gap:.2f} micros.")
    used = [
        by_hour[account].total() / budget - 1 for account, budget in big_budgets(market, "total_budget_micros").items()
    ]
    print(f"{len(used)} total cpc budgets: spend {min(used):+.2%} to {max(used):+.2%}.")
    for day in range(options.days):
        budgets = big_budgets(market, "daily_budget_micros")
        shares = np.array([[by_hour[a][24 * day + hour] / budgets[a] for hour in range(24)] for a in budgets])
        hours = np.arange(24) * HOUR
        plan = traffic_share(hours, hours + HOUR) if day else np.full(24, 1 / 24)
        used, off = shares.sum(axis=1) - 1, np.abs(shares / plan - 1)
        print(
            f"Day {day + 1}, {len(used)} daily cpc budgets: spend {used.min():+.2%} to {used.max():+.2%}. "
            f"Hours within 10% of plan: {(off <= 0.1).mean():.0%} "
            f"(median {np.median(off):.1%}, worst {off.max():.0%}); "
            f"all budgets together, worst hour {np.abs(shares.mean(axis=0) / plan - 1).max():.1%}."
        )


class Rotation(Policy):
    """Each ad in proportion to what its bid is worth at a typical click rate."""

    name = "rotation"

    def fit(self, evidence, memory, horizon, rng):
        return {"priority": evidence.worth(np.full(evidence.ads, 0.04))}

    def probabilities(self, model, evidence, groups):
        weights = model["priority"][groups.ads] * groups.eligible
        return weights / weights.sum(axis=1, keepdims=True)


def measure_revenue(options):
    def revenue(policy):
        market = Market(options.seed, options.requests)
        engine = OneEngine(market.ads, options.seed, policy)
        return play(market, engine, MIDNIGHT, MIDNIGHT + options.days * DAY, 30_000)[1].total() / 1e6

    ours = revenue(DEFAULT_POLICY)
    with patch.dict(POLICIES, rotation=Rotation):
        rotation = revenue("rotation")
    with patch("stream_bandit.engine.chooser.worth_of", lambda cpc, cpm: (np.ones(len(cpc)), np.zeros(len(cpm)))):
        by_rate = revenue(DEFAULT_POLICY)
    print(f"Revenue {ours:,.0f}: {ours / rotation - 1:+.1%} on rotation, {ours / by_rate - 1:+.1%} on click rate.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["limits", "revenue"])
    parser.add_argument("--requests", type=int, default=1_000_000, help="a day")
    parser.add_argument("--days", type=int, default=2)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("critical"))
    {"limits": measure_limits, "revenue": measure_revenue}[arguments.what](arguments)

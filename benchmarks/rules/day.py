"""Simulated days under every rule: python -m benchmarks.rules.day limits | revenue.

`limits` runs real workers on four shards, with Kafka in memory, SQLite and crashes. `revenue` runs one engine
for each way of choosing. The referee judges every ad served in both.
"""

import argparse
import heapq
from collections import Counter, defaultdict
from unittest.mock import patch

import numpy as np
import structlog

from benchmarks.rules import pace
from benchmarks.rules.market import DAY, HOUR, MIDNIGHT, WINDOW_S, Market
from benchmarks.rules.referee import Referee
from benchmarks.rules.servers import OneEngine, Workers
from stream_bandit.engine.select import selector
from stream_bandit.policies import DEFAULT_POLICY, POLICIES, Policy


def play(market, server, start, end, tick_ms, renders=False):
    """Returns the micros that each account spent, by the hour of the request, and those of each ad."""
    referee, due = Referee(market.ads), {"click": [], "render": []}
    by_hour, by_ad = defaultdict(Counter), Counter()
    for now in range(start, end + 2000 * WINDOW_S, tick_ms):
        events = {kind: [] for kind in due}
        for kind, waiting in due.items():
            while waiting and waiting[0][0] < now + tick_ms:
                events[kind].append(heapq.heappop(waiting))
        requests = market.requests(now, now + tick_ms) if now < end else []
        for ad_id, request in server.exchange(requests, events, now, now + tick_ms):
            if ad_id is None:
                continue
            shown_after = market.render_delay() if renders else 0
            referee.serve(ad_id, request, rendered=shown_after is not None)
            if shown_after is None:
                continue
            ad, delay = referee.ads[ad_id], market.click_delay(ad_id, request)
            if renders:
                heapq.heappush(due["render"], (request["time"] + shown_after, request["request_id"]))
            if delay is not None:
                heapq.heappush(due["click"], (request["time"] + delay, request["request_id"]))
            paid = {"cpm": 0.001, "cpc": delay is not None and delay <= 1000 * WINDOW_S}.get(ad.get("pricing"), 0)
            if paid:
                by_hour[referee.account(ad)][(request["time"] - start) // HOUR] += paid * ad["bid_micros"]
                by_ad[ad_id] += paid * ad["bid_micros"]
    return by_hour, by_ad


def big_budgets(market, name):
    referee = Referee(market.ads)
    return {referee.account(ad): referee.limit(ad, name) for ad in market.ads[:24] if name in ad}


def measure_limits(options):
    market = Market(options.seed, options.requests)
    workers = Workers(market.ads, options.seed, MIDNIGHT, crash_every_ms=HOUR, renders=options.renders)
    by_hour, by_ad = play(market, workers, MIDNIGHT, MIDNIGHT + options.days * DAY, 60_000, options.renders)
    stored = {ad["ad_id"]: ad["spend_micros"] for ad in workers.deployment.store.status()["ads"]}
    print(f"No rule broken, through {workers.crashes} crashes.")
    gap = max(abs(spend - by_ad[ad_id]) for ad_id, spend in stored.items())
    print(f"Stored spend differs from the referee's by at most {gap:.2f} micros.")
    totals = big_budgets(market, "total_budget_micros")
    used = [by_hour[account].total() / budget - 1 for account, budget in totals.items()]
    print(f"{len(used)} total cpc budgets: spend {min(used):+.2%} to {max(used):+.2%}.")
    contested = 1 + max(_hour_when_used(by_hour[account], budget) for account, budget in totals.items())
    pace.report(by_hour, big_budgets(market, "daily_budget_micros"), options.days, contested)


def _hour_when_used(by_hour, budget):
    return int(np.searchsorted(np.cumsum([by_hour[hour] for hour in range(24)]), 0.99 * budget))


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
    with patch.object(selector, "_relative_values", lambda cpc, cpm: (np.ones(len(cpc)), np.zeros(len(cpm)))):
        by_rate = revenue(DEFAULT_POLICY)
    print(f"Revenue {ours:,.0f}: {ours / rotation - 1:+.1%} on rotation, {ours / by_rate - 1:+.1%} on click rate.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["limits", "revenue"])
    parser.add_argument("--requests", type=int, default=1_000_000, help="a day")
    parser.add_argument("--days", type=int, default=2)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--renders", action="store_true", help="for `limits`: bill only the ads that are displayed")
    arguments = parser.parse_args()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("critical"))
    {"limits": measure_limits, "revenue": measure_revenue}[arguments.what](arguments)

"""Simulated days under every rule: python -m benchmarks.rules.day limits | revenue.

`limits` runs real workers on four shards, with Kafka in memory, SQLite and crashes. `revenue` runs one engine
for each way of choosing. The referee judges every ad served in both.
"""

import argparse
import heapq
from collections import Counter, defaultdict
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import structlog
from structlog.testing import capture_logs

from benchmarks.rules import pace
from benchmarks.rules.market import BOT, BOT_AD, DAY, HOUR, MIDNIGHT, WINDOW_S, Market
from benchmarks.rules.referee import Referee
from benchmarks.rules.servers import OneEngine, Workers
from stream_bandit.engine.select import selector
from stream_bandit.policies import DEFAULT_POLICY, POLICIES, Policy


class Result(NamedTuple):
    referee: Referee
    spend: dict  # The micros that each account was charged for people's impressions and clicks, by the request's hour.
    shown: dict  # Each ad's impressions, by hour.
    clicks: Counter  # People's clicks within the window, by ad, and the bot's under its own name.


def play(market, server, start, end, tick_ms, renders=False):
    # Workers cannot know of the renders that are on their way, so with renders a goal is not exact.
    referee, due = Referee(market.ads, goal_tolerance=0.01 * renders), {"click": [], "render": []}
    result = Result(referee, defaultdict(Counter), defaultdict(Counter), Counter())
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
            ad, delay, hour = referee.ads[ad_id], market.click_delay(ad_id, request), (request["time"] - start) // HOUR
            result.shown[ad_id][hour] += 1
            if renders:
                heapq.heappush(due["render"], (request["time"] + shown_after, request["request_id"]))
            if delay is not None:
                heapq.heappush(due["click"], (request["time"] + delay, request["request_id"]))
            is_click, is_bot = delay is not None and delay <= 1000 * WINDOW_S, request["user_id"] == BOT
            result.clicks[BOT if is_bot else ad_id] += is_click
            if is_click and not is_bot:
                referee.click(ad_id, request)
            paid = {"cpm": 0.001, "cpc": is_click and not is_bot}.get(ad.get("pricing"), 0)
            result.spend[referee.account(ad)][hour] += paid * ad.get("bid_micros", 0)
    return result


def check_books(result, status):
    """Fail unless every account's stored spend and overdelivery are the referee's. Returns the bot's billed clicks."""
    referee, stored = result.referee, defaultdict(Counter)
    for arm in status["ads"]:
        assert arm["impressions"] == result.shown[arm["ad_id"]].total(), arm
        assert arm["clicks"] == result.clicks[arm["ad_id"]] or arm["ad_id"] == BOT_AD, arm
        figures = {name: arm[name] for name in ("spend_micros", "overdelivery_micros", "clicks")}
        stored[referee.account(referee.ads[arm["ad_id"]])].update(figures, ads=1)
    for ad in referee.ads.values():
        own = stored[referee.account(ad)]
        if ad["ad_id"] != BOT_AD:  # Each ad's figures are rounded down to a micro.
            gaps = np.subtract(referee.bill(ad), (own["spend_micros"], own["overdelivery_micros"]))
            assert gaps.min() >= 0 and gaps.max() < own["ads"], (ad, own, referee.bill(ad))
    assert status["totals"]["clicks"] + status["totals"]["invalid_clicks"] == result.clicks.total()
    return stored["ad", BOT_AD]["clicks"] - result.clicks[BOT_AD]


def big_budgets(market, name):
    referee = Referee(market.ads)
    return {referee.account(ad): referee.limit(ad, name) for ad in market.ads[:24] if name in ad}


def measure_limits(options):
    market = Market(options.seed, options.requests)
    workers = Workers(market.ads, options.seed, MIDNIGHT, crash_every_ms=HOUR, renders=options.renders)
    with capture_logs() as logs:
        result = play(market, workers, MIDNIGHT, MIDNIGHT + options.days * DAY, 60_000, options.renders)
    bots_billed = check_books(result, workers.deployment.store.status())
    print(f"No rule was broken and the books are exact, through {workers.crashes} crashes.")
    print(f"Of the bot's {result.clicks[BOT]:,} clicks, {bots_billed} were billed. No other click was filtered.")
    alarms = [entry for entry in logs if entry["event"] == "alarm_raised"]
    at_risk = Counter(goal["ad_id"] for entry in alarms for goal in entry.get("goals", ()))
    print(f"Alarms: {dict(Counter(entry['alarm'] for entry in alarms))}. Goals at risk: {dict(at_risk)}.")
    for ad in market.ads[192:]:
        _describe_delivery(ad, result, options.days)

    totals = big_budgets(market, "total_budget_micros")
    used = [result.spend[account].total() / budget - 1 for account, budget in totals.items()]
    print(f"{len(used)} total cpc budgets: charges {min(used):+.2%} to {max(used):+.2%}.")
    pace.report(result.spend, big_budgets(market, "daily_budget_micros"), options.days)


def _describe_delivery(ad, result, days):
    spend = result.spend[result.referee.account(ad)]
    for name, by_hour in (
        ("impression_goal", result.shown[ad["ad_id"]]),
        ("total_budget_micros", spend),
        ("daily_budget_micros", spend),
    ):
        if name in ad:
            by_day = [sum(by_hour[24 * day + hour] for hour in range(24)) / ad[name] for day in range(days)]
            print(f"  {ad['ad_id']}: {' and '.join(f'{share:.1%}' for share in by_day)} of its {name}, by day.")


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
        result = play(market, engine, MIDNIGHT, MIDNIGHT + options.days * DAY, 30_000)
        one_of_each = {result.referee.account(ad): ad for ad in market.ads}
        return sum(result.referee.bill(ad)[0] for ad in one_of_each.values()) / 1e6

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
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("error"))
    {"limits": measure_limits, "revenue": measure_revenue}[arguments.what](arguments)

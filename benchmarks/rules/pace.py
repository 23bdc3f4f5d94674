"""Compares each hour's spend on daily budgets with the plan."""

import numpy as np

from benchmarks.rules.market import HOUR, traffic_share
from stream_bandit.engine.rules.traffic import forecast


def report(by_hour, budgets, days, contested_hours):
    """In the first `contested_hours`, budgets that are not paced were bidding for the same requests."""
    for day in range(days):
        shares = np.array([[by_hour[a][24 * day + hour] / budgets[a] for hour in range(24)] for a in budgets])
        used = shares.sum(axis=1) - 1
        print(f"Day {day + 1}, {len(used)} daily cpc budgets: spend {used.min():+.2%} to {used.max():+.2%}.")
        _compare("the true traffic", shares, _true_shares(24))
        if not day:
            plan = _first_day_plan(shares)
            _compare("the forecast", shares, plan)
            if contested_hours < 24:
                _compare(f"the same from hour {contested_hours}", *(x[:, contested_hours:] for x in (shares, plan)))


def _true_shares(parts):
    edges = np.linspace(0, 24 * HOUR, parts + 1)
    return traffic_share(edges[:-1], edges[1:])


def _first_day_plan(shares):
    """Each hour's part of what the earlier ones left, by the traffic that could be forecast when it began."""
    counts = 1e6 * _true_shares(48)
    ahead = [forecast(counts[: 2 * hour])[2 * hour :] for hour in range(24)]
    left = 1 - np.cumsum(shares, axis=1) + shares
    return left.clip(1e-9) * [rest[:2].sum() / rest.sum() for rest in ahead]


def _compare(name, shares, plan):
    off = shares / plan - 1
    together = shares.mean(axis=0) / np.broadcast_to(plan, shares.shape).mean(axis=0) - 1
    print(
        f"  Against {name}: {(abs(off) <= 0.1).mean():.1%} of hours within 10%, {(off > 0.1).mean():.1%} over, "
        f"median {np.median(abs(off)):.1%} off, worst {abs(off).max():.0%}; all together, {abs(together).max():.1%}."
    )

"""Compares each hour's spend on daily budgets with that hour's share of the traffic."""

import numpy as np

from benchmarks.rules.market import HOUR, traffic_share


def report(by_hour, budgets, days):
    edges = np.arange(25) * HOUR
    traffic = traffic_share(edges[:-1], edges[1:])
    for day in range(days):
        shares = np.array([[by_hour[a][24 * day + hour] / budgets[a] for hour in range(24)] for a in budgets])
        used, off, together = shares.sum(axis=1) - 1, shares / traffic - 1, shares.mean(axis=0) / traffic - 1
        print(
            f"Day {day + 1}, {len(used)} daily cpc budgets: charges {used.min():+.2%} to {used.max():+.2%}. "
            f"{(abs(off) <= 0.1).mean():.1%} of hours are within 10% of the traffic's share: the median is "
            f"{np.median(abs(off)):.1%} off, the worst {abs(off).max():.0%}, and together {abs(together).max():.1%}."
        )

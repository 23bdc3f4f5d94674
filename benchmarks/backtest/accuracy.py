"""How often the intervals hold the truth, and how far a learning policy's backtest is from its live run.

python -m benchmarks.backtest.accuracy coverage|gap [RUNS]
"""

import sys
from collections import defaultdict

import numpy as np

from stream_bandit import run_backtest
from stream_bandit.backtest.measures import CLICK_RATE, REVENUE
from stream_bandit.backtest.report.finding import TITLES
from tests.backtest.traffic import FIVE_ADS, PRICED, RARE_CLICKS, TWO_AUDIENCES, WINDOW_S

ROWS = 20_000
COVERAGE = {
    "5 ads, thompson, floor 0.1": (FIVE_ADS, "thompson", 0.1, ["random", "fixed:ad=ad0", "fixed:ad=ad4"]),
    "5 ads, thompson, floor 0.01": (FIVE_ADS, "thompson", 0.01, ["random", "fixed:ad=ad0", "fixed:ad=ad4"]),
    "2 audiences, con-cname, floor 0.1": (TWO_AUDIENCES, "con-cname", 0.1, ["random", "fixed:ad=ad0", "fixed:ad=ad2"]),
    "10 ads near 1%, thompson, floor 0.1": (RARE_CLICKS, "thompson", 0.1, ["random", "fixed:ad=ad0", "fixed:ad=ad9"]),
    "Revenue of 5 ads, thompson, floor 0.1": (PRICED, "thompson", 0.1, ["random", "fixed:ad=ad0", "fixed:ad=ad3"]),
}
GAP = {
    "5 ads": (FIVE_ADS, ["auto", "thompson", "ucb1", "con-cname"]),
    "2 audiences": (TWO_AUDIENCES, ["auto", "thompson", "con-cname", "linucb"]),
}


def backtest(table, policies, seed):
    return run_backtest(table, policies, context="audience", window_s=WINDOW_S, seed=seed).findings


def coverage(runs=200):
    print("| World and logger | Policy | Median ESS | IPS | SNIPS | DR | Replay | Difference |")
    for name, (world, logger, floor, policies) in COVERAGE.items():
        covered, sizes = defaultdict(list), defaultdict(list)
        measure, column = (REVENUE, "revenue") if world.bids else (CLICK_RATE, "rate")
        for seed in range(runs):
            table = world.serve(logger, ROWS, seed, floor, batch=200)
            for finding in backtest(table, policies, seed):
                truth = world.truth(finding.policy, revenue=measure is REVENUE)
                gain = truth - table[column].to_numpy().mean()
                estimates = finding.estimates[measure]
                pairs = [(estimates.get(key), gain if key == "difference" else truth) for key in TITLES]
                covered[finding.policy].append(
                    [found.low <= true <= found.high if found else np.nan for found, true in pairs]
                )
                sizes[finding.policy].append(finding.ess)
        for policy in policies:
            shares = " | ".join("" if np.isnan(share) else f"{share:.1%}" for share in np.mean(covered[policy], axis=0))
            print(f"| {name} | `{policy}` | {np.median(sizes[policy]):,.0f} | {shares} |", flush=True)


def gap(runs=20):
    print("| World | Policy | Live | From a `random` log | From a `thompson` log |")
    for name, (world, policies) in GAP.items():
        found = defaultdict(list)
        for seed in range(runs):
            for logger in ("random", "thompson"):
                for finding in backtest(world.serve(logger, ROWS, seed, 0.1), policies, seed):
                    found[finding.policy, logger].append(finding.estimates[CLICK_RATE]["snips"].value)
            for policy in policies:
                found[policy, "live"].append(world.serve(policy, ROWS, runs + seed)["rate"].to_numpy().mean())
        for policy in policies:
            live = np.array(found[policy, "live"])
            gaps = (np.array(found[policy, logger]) - live for logger in ("random", "thompson"))
            cells = (f"{g.mean() / live.mean():+.1%} ± {1.96 * g.std() / live.mean() / runs**0.5:.1%}" for g in gaps)
            print(f"| {name} | `{policy}` | {live.mean():.2%} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    {"coverage": coverage, "gap": gap}[sys.argv[1]](*map(int, sys.argv[2:]))

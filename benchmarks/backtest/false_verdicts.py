"""How often a backtest finds a difference in flawed logs that have none, and how often it finds a real one.

python -m benchmarks.backtest.false_verdicts [RUNS [power | LOG...]]

Each run tries one policy, which is the hardest case: with more, every interval is widened.
"""

import sys
from itertools import cycle

import numpy as np

from stream_bandit import run_backtest
from tests.backtest import flawed_logs
from tests.backtest.flawed_logs import FAINT, HANDLED, WITHHELD, claims

ROWS = 10_000
# The flaws favour ad0, so always showing it is the likeliest false winner.
POLICIES = ["fixed:ad=ad0"] * 12 + ["random", "fixed:ad=ad3"] * 3 + ["thompson", "auto"]


def results(make, rows, policies, runs):
    for seed, policy in zip(range(runs), cycle(policies)):
        table, options = make(np.random.default_rng([seed, *make.__name__.encode()]), rows)
        yield run_backtest(table, [policy], seed=seed, **options)


def false_verdicts(logs, runs):
    print("| Log | False winner | False winner or loser | Verdict withheld |")
    for make in logs:
        found = [
            ("better" in claims(result), bool(claims(result)), not result.findings[0].trusted)
            for result in results(make, ROWS, POLICIES, runs)
        ]
        shares = " | ".join(f"{share:.1%}" for share in np.mean(found, axis=0))
        print(f"| {make.__name__.replace('_', ' ').capitalize()} | {shares} |", flush=True)


def power(runs):
    print("| Rows | A true lift of 10% is found | Its interval holds 10% |")
    for rows in (10_000, 30_000, 60_000):
        found = [
            (bool(result.winners), result.findings[0].lift.low <= 0.1 <= result.findings[0].lift.high)
            for result in results(flawed_logs.sound_with_a_lift, rows, ["fixed:ad=ad0"], runs)
        ]
        print(f"| {rows:,} | {' | '.join(f'{share:.1%}' for share in np.mean(found, axis=0))} |", flush=True)


if __name__ == "__main__":
    count, names = int(sys.argv[1]) if sys.argv[1:] else 200, sys.argv[2:]
    if names == ["power"]:
        power(count)
    else:
        false_verdicts([getattr(flawed_logs, name) for name in names] or HANDLED + FAINT + WITHHELD, count)

"""Prints the tables of docs/performance.md, and draws its plot."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.regret.published import published_table
from benchmarks.regret.tuning import CURVE_POINTS, Runs, report_seeds
from benchmarks.regret.worlds import SIMULATED
from stream_bandit.policies import POLICIES


def print_table(rows):
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("|", " | ".join(row), "|")
    print(flush=True)


def comparison(family, ours, unhindered, peer):
    name, parameters, curves = peer
    ours, theirs = ours[:, -1], curves[:, -1]
    resamples = np.random.default_rng(0).integers(len(ours), size=(2000, len(ours)))
    low, high = np.percentile(ours[resamples].mean(axis=1) / theirs[resamples].mean(axis=1), [5, 95])
    settings = ", ".join(f"{key} {value}" for key, value in parameters.items())
    ratio = f"{ours.mean() / theirs.mean():.2f} ({low:.2f} to {high:.2f})"
    at_best = f"{unhindered[:, -1].mean() / theirs.mean():.2f}"
    return [family, f"{ours.mean():.3f}", f"{theirs.mean():.3f}", ratio, at_best, f"{name}: {settings}"]


def plot(path, auto, peers):
    figure = Figure(figsize=(11, 6), layout="constrained")
    progress = np.linspace(0, 1, CURVE_POINTS + 1)
    for at, (family, (peer, _, peer_curves)) in enumerate(peers.items()):
        axes = figure.add_subplot(2, 3, at + 1, title=family)
        lines = {"auto": auto[family], f"{peer}, tuned": peer_curves}
        for label, values in lines.items():
            axes.plot(progress, [0, *values.mean(axis=0)], label=label)
        axes.legend(fontsize="small", frameon=False)
    figure.supxlabel("Share of the run")
    figure.supylabel("Regret so far / uniform choice's final regret")
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regret", description=__doc__)
    parser.add_argument("--policy", action="append", help="beside auto; repeatable (default: every one that learns)")
    parser.add_argument("--family", action="append", choices=[*SIMULATED, "headlines"], help="(default: all)")
    parser.add_argument("--worlds", type=int, default=8, help="for each family, in the table of all policies")
    parser.add_argument("--upworthy", type=Path, help="CSV of test,arm,impressions,clicks, for the headlines family")
    parser.add_argument("--cache", type=Path, default=Path(".regret-peers.jsonl"), help="keeps the peers' runs")
    parser.add_argument("--plot", type=Path, help="where to write the plot")
    parser.add_argument("--published", action="store_true", help="run only the published experiments")
    options = parser.parse_args()
    if options.published:
        print_table(published_table())
        return
    families = options.family or [*SIMULATED, *["headlines"] * bool(options.upworthy)]
    if "headlines" in families and not (options.upworthy and options.upworthy.is_file()):
        parser.error("the headlines family needs an existing file as --upworthy")
    policies = dict.fromkeys(
        ["auto", *(options.policy or [name for name in POLICIES if name not in ("fixed", "random")])]
    )

    runs = Runs(options.cache, options.upworthy)
    rows = [["Policy", *families]]
    for policy in policies:
        curves = (runs.ours(family, policy, report_seeds(family, options.worlds)) for family in families)
        rows.append([f"`{policy}`", *(f"{curve[:, -1].mean():.2f}" for curve in curves)])
    print_table(rows)
    auto = {family: runs.ours(family, "auto", report_seeds(family)) for family in families}
    peers = {family: runs.best_peer(family) for family in families}
    rows = [["Family", "`auto`", "Best peer", "Ratio (90% interval)", "With no delay or floor", "That peer"]]
    for family in families:
        rows.append(comparison(family, auto[family], runs.unhindered(family, report_seeds(family)), peers[family]))
    print_table(rows)
    if options.plot:
        plot(options.plot, auto, peers)


if __name__ == "__main__":
    main()

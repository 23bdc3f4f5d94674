"""Replay speed beside Open Bandit Pipeline and Vowpal Wabbit, and peak memory as the log grows.

python -m benchmarks.backtest.speed peers OBP_PYTHON | memory

OBP_PYTHON is an interpreter that has obp and pyarrow. Speeds are CPU time, after imports and compilation.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from stream_bandit import run_backtest

ADS = 34  # as in the Open Bandit Dataset
FEATURES = ["f0", "f1", "f2", "f3"]
ROWS, PEER_ROWS = 1_000_000, 100_000  # A peer's cost is the same for every row, so a tenth is enough.


def uniform_log(rows, first=0):
    rng = np.random.default_rng(first)
    ad, time = rng.integers(ADS, size=rows), 1_750_000_000_000 + 10 * np.arange(first, first + rows)
    click = rng.random(rows) < 0.01 + 0.04 * ad / ADS
    columns = {"time": time, "ad_id": ad, "propensity": np.full(rows, 1 / ADS), "click": click * 1}
    columns["click_time"] = pa.array(time + rng.exponential(60_000, rows).astype(int), mask=~click)
    return pa.table(columns | {name: rng.integers(4, size=rows) for name in FEATURES})


def ours(log, policy, context):
    run_backtest(log, [policy], context=context)


def vw(path, flags):
    from vowpalwabbit import Workspace

    # With a data file, the native parser and learner run it all: no Python for each row.
    Workspace(f"-d {path} {flags} --quiet").finish()


def vw_files(table, folder, context):
    actions = [f"|a ad{ad}" for ad in range(ADS)]
    with (folder / "adf").open("w") as adf, (folder / "plain").open("w") as plain:
        for row in table.to_pylist():
            features = " ".join(f"{name}={row[name]}" for name in context)
            label, lines = f"{-row['click']}:{row['propensity']:.6f}", list(actions)
            lines[row["ad_id"]] = f"0:{label} {lines[row['ad_id']]}"
            adf.write(f"shared |u {features}\n" + "\n".join(lines) + "\n\n")
            plain.write(f"{row['ad_id'] + 1}:{label} | {features}\n")


def rate(rows, run, *arguments):
    """The better of two runs."""
    seconds = []
    for _ in range(2):
        start = time.process_time()
        run(*arguments)
        seconds.append(time.process_time() - start)
    return rows / min(seconds)


def peers(folder, obp_python):
    table = uniform_log(ROWS)
    parquet.write_table(table, folder / "log.parquet")
    csv.write_csv(table, folder / "log.csv")
    parquet.write_table(table[:PEER_ROWS], folder / "short.parquet")
    for policy, context in (("thompson", []), ("linucb", FEATURES)):
        vw_files(table[:PEER_ROWS], folder, context)
        obp = [obp_python, Path(__file__).with_name("obp_peer.py"), "speed", folder / "short.parquet", policy]
        evaluation = "--cb_explore_adf --explore_eval --epsilon 0.05" + " -q ua" * bool(context)
        rates = {
            "ours, Parquet": rate(ROWS, ours, folder / "log.parquet", policy, context),
            "ours, CSV": rate(ROWS, ours, folder / "log.csv", policy, context),
            "ours, pandas": rate(ROWS, ours, table.to_pandas(), policy, context),
            "obp simulator": float(subprocess.check_output(obp, stderr=subprocess.DEVNULL)),
            "vw --explore_eval": rate(PEER_ROWS, vw, folder / "adf", evaluation),
            "vw --explore_eval, cached": rate(
                PEER_ROWS, vw, folder / "adf", f"{evaluation} --cache_file {folder / policy}"
            ),
            "vw --cb_explore (training only)": rate(PEER_ROWS, vw, folder / "plain", f"--cb_explore {ADS}"),
        }
        for name, rows_a_second in rates.items():
            print(f"{policy}, {len(context)} features: {name}: {rows_a_second:,.0f} rows/s", flush=True)


def memory(folder):
    path = folder / "log.csv"
    for millions in (1, 1, 10):  # The first run may have to compile.
        with csv.CSVWriter(path, uniform_log(1).schema) as writer:
            for first in range(0, millions * 1_000_000, 100_000):
                writer.write(uniform_log(100_000, first))
        command = [sys.executable, "-m", "stream_bandit", "backtest", path, "--policy", "thompson"]
        child = subprocess.Popen([*command, "--context", ",".join(FEATURES)], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0
        print(f"{millions} million rows: {usage.ru_maxrss / 1024:.0f} MB, {usage.ru_utime + usage.ru_stime:.1f} CPU s")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        {"peers": peers, "memory": memory}[sys.argv[1]](Path(scratch), *sys.argv[2:])

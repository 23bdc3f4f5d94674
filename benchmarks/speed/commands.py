"""The CPU time of whole commands, start-up included, each at two sizes, and of a worker with nothing to do."""

import resource
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.speed import report, traffic
from benchmarks.speed.backlog import waiting
from benchmarks.speed.deployment import ROOT, Deployment

_IDLE_S = 10


def _cpu_s(command):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return report.number(sum(after[:2]) - sum(before[:2]))


def _catalog(services, folder, ads):
    path = folder / "ads.csv"
    path.write_text("\n".join(["ad_id", *traffic.Shape(ads=ads).ad_ids]))
    with Deployment(services, traffic.Shape(ads=0)) as deployment:
        report.row(f"`ads load`, {ads:,} ads", _cpu_s(deployment.command("ads", "load", path)))
        deployment.send_fresh_requests()
        with deployment.running("auto") as process:
            process.wait_until(lambda: all(deployment.answered()))
            report.row(f"`run`, to its first decision, {ads:,} ads", report.number(process.cpu_s()))
            time.sleep(_IDLE_S)
            began = process.cpu_s()
            time.sleep(_IDLE_S)
            report.row(f"`run`, idle for {_IDLE_S} s, {ads:,} ads", report.number(process.cpu_s() - began))
        report.row(f"`status --json`, {ads:,} ads", _cpu_s(deployment.command("status", "--json")))


def _backtests(services, folder, rows):
    rng, path = np.random.default_rng(1), folder / "log.csv"
    log = np.column_stack([rng.integers(100, size=rows), rng.random(rows) < traffic.CLICK_RATE])
    np.savetxt(path, log, "ad-%d,%d,0.01", header="ad_id,click,propensity", comments="")
    with waiting(services, traffic.Shape(), rows) as (backlog, new_deployment), new_deployment() as deployment:
        with deployment.running("random") as process:
            follow = backlog.follower(deployment)
            process.wait_until(lambda: follow() == rows)
        for name, source in (("a CSV file", [path]), ("the topics", [])):
            command = deployment.command("backtest", *source, "--policy", "auto", "--json")
            report.row(f"`backtest` of {name}, {rows:,} rows", _cpu_s(command))


def commands(services, _options):
    report.table("Commands", "Command", "CPU seconds")
    with tempfile.TemporaryDirectory() as folder:
        for ads in (10_000, 100_000):
            _catalog(services, Path(folder), ads)
        for rows in (100_000, 1_000_000):
            _backtests(services, Path(folder), rows)

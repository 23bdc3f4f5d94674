"""What four workers cost beside one, in regret and in CPU, on real Kafka and Postgres.

python -m benchmarks.scale_out [--runs 8]
"""

import argparse
import statistics
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests.client import Users, wait
from tests.deployment import Deployment
from tests.services import Kafka, Postgres

RATES = {f"ad{number}": 0.005 + 0.045 * (number / 49) ** 3 for number in range(50)}
CONTEXT = {"geo": "de", "device": "phone", "page": "home", "hour": "12"}
PACED_REQUESTS, PER_SECOND, CLICK_DELAY_S = 60_000, 2_000, 0.5
BACKLOG_REQUESTS, BACKLOG_REQUESTS_PER_CLICK = 1_000_000, 33


def cpu_seconds(site):
    return sum(sum(psutil.Process(worker.pid).cpu_times()[:2]) for worker in site.processes)


@contextmanager
def running(servers, workers, seed):
    with (
        tempfile.TemporaryDirectory() as logs,
        Deployment(*servers, f"{uuid.uuid4().hex}.", Path(logs), RATES, 4, checkpoint_s=2, policy="thompson") as site,
    ):
        site.client.luck.seed(seed)
        for _ in range(workers):
            # The session outlasts the pause in which a backlog is built.
            site.worker(seed=seed, kafka={"session.timeout.ms": 200_000})
        site.wait(lambda: len(site.owners()) == workers, "the workers to share the shards")
        site.client.ask(40)  # enough to reach every shard
        yield site


def paced(site):
    """Expected clicks lost to the best ad, and CPU microseconds a request, under steady traffic."""
    client = site.client
    client.users = Users(lambda decision: RATES[decision.ad_id], CLICK_DELAY_S)
    before, start = cpu_seconds(site), time.monotonic()
    while client.sent < PACED_REQUESTS:
        client.request(min(PACED_REQUESTS, int((time.monotonic() - start) * PER_SECOND)) - client.sent, context=CONTEXT)
        client.poll(0.01)
    spent = cpu_seconds(site) - before
    site.reconcile()
    best = max(RATES.values())
    regret = sum(shown * (best - RATES[ad_id]) for ad_id, shown in client.impressions.items())
    return regret, 1e6 * spent / PACED_REQUESTS


def saturated(site):
    """CPU microseconds a request, on a backlog."""
    client = site.client
    with ExitStack() as pauses:
        for worker in site.processes:
            pauses.enter_context(worker.frozen())
        for request_id in client.request(BACKLOG_REQUESTS, context=CONTEXT)[::BACKLOG_REQUESTS_PER_CLICK]:
            client.send_click(request_id)
        client.flush()
        before = cpu_seconds(site)
    wait(lambda: site.status()["totals"]["requests"] == client.sent, "the backlog")
    return (1e6 * (cpu_seconds(site) - before) / BACKLOG_REQUESTS,)


def compare(servers, measure, names, runs):
    results = {1: [], 4: []}
    for seed in range(runs):
        for workers, figures in results.items():
            with running(servers, workers, seed) as site:
                figures.append(measure(site))
    for column, name in enumerate(names):
        one, four = ([figures[column] for figures in results[workers]] for workers in (1, 4))
        cells = (f"{statistics.mean(row):.1f} ± {statistics.stdev(row) / runs**0.5:.1f}" for row in (one, four))
        print(f"| {name} | {' | '.join(cells)} | {sum(four) / sum(one):.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=8, help="of each kind, at least 2")
    runs = parser.parse_args().runs
    print("| Mean ± standard error | 1 worker | 4 workers | Ratio |\n| --- | --- | --- | --- |")
    with Kafka() as kafka, Postgres() as postgres:
        servers = kafka.brokers, postgres.url
        compare(servers, saturated, ["CPU µs a request, on a backlog"], max(2, runs // 2))
        compare(servers, paced, ["Regret in clicks", f"CPU µs a request, at {PER_SECOND:,} a second"], runs)


if __name__ == "__main__":
    main()

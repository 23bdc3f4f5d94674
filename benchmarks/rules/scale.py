"""What rules cost as the catalog grows: python -m benchmarks.rules.scale [ADS ...].

One worker with Kafka in memory and SQLite. Each size runs in a new process, once without rules and once with all.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import structlog

from benchmarks.speed import traffic
from stream_bandit import wire
from stream_bandit.service.run import warm_up
from tests.simulated.deployment import Deployment

_SECONDS, _RATE = 20, 10_000


def _catalog(ads, rules):
    """With rules, one ad in ten has a small limit of its own, so that limits fill throughout."""
    catalog = traffic.Shape(ads=ads, rules=rules).catalog()
    for ad in catalog[::10] if rules else ():
        ad.update(campaign_id=None, max_impressions=20)
    return catalog


def _cpu_s(action):
    began = time.process_time()
    action()
    return time.process_time() - began


def measure(ads, rules):
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("critical"))
    deployment, catalog = Deployment(shards=1, ads="", policy="auto", checkpoint_s=2), _catalog(ads, rules)
    warm_up(deployment.settings)
    for ad in catalog:
        deployment.put_ad(**ad)
    deployment.start()
    start_s = _cpu_s(deployment.run)

    rng, codec, serving_s = np.random.default_rng(0), wire.Codec(), 0
    times = deployment.clock.now_ms() + np.arange(_SECONDS * _RATE) * 1000 // _RATE
    requests = traffic.requests(traffic.Shape(rules=True), rng, times)
    decisions, sizes = deployment.cluster.topics["decisions"].logs[0], []
    for second in range(_SECONDS):
        records = requests.slice(second * _RATE, _RATE)
        for value in codec.encode("request", records):
            deployment.cluster.append("requests", 0, value)
        for value in traffic.clicks(rng, records, mean_delay_ms=100)[1]:
            deployment.cluster.append("clicks", 0, value)
        serving_s += _cpu_s(lambda: deployment.run(1))
        sizes += [len(entry[1]) for entry in decisions[len(sizes) :]]
        decisions[:] = [None] * len(decisions)
    assert len(sizes) == _SECONDS * _RATE

    deployment.put_ad(**{**catalog[1], "active": False})
    change_s = _cpu_s(deployment.processes[0].step)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return (
        f"{start_s:.1f} | {len(sizes) / serving_s:,.0f} | {1000 * change_s:.1f} | {np.mean(sizes):.0f} | {peak_mb:.0f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ads", type=int, nargs="*", default=[1000, 10_000, 100_000])
    print("| Ads | Rules | Start, s | Requests per CPU second | A change, ms | Bytes a decision | Peak MB |")
    for size in parser.parse_args().ads:
        for with_rules in (False, True):
            with ProcessPoolExecutor(1) as process:
                figures = process.submit(measure, size, with_rules).result()
            print(f"| {size:,} | {'all' if with_rules else 'none'} | {figures} |", flush=True)

"""Requests per CPU second of whole processes on real Kafka and Postgres."""

import subprocess
import sys
from pathlib import Path

from benchmarks.speed import report
from benchmarks.speed.backlog import waiting
from benchmarks.speed.deployment import QUIX_PYTHON
from benchmarks.speed.traffic import Shape

_WARM_UP_S, _LONGEST_S = 1.0, 3.0  # of CPU, for contenders that would take long over the whole backlog
_POLICIES = ("auto", "thompson", "ucb1", "con-cname")
SHAPES = {
    "standard": Shape(),
    "20 different candidates a request": Shape(candidates=20),
    "every context unique": Shape(unique_contexts=True),
    "30 features": Shape(features=30),
    "4 numbers too": Shape(numbers=4),
    "2 tags too": Shape(tags=2),
    "all ad rules": Shape(rules=True, tags=2),
    "renders on": Shape(settings={"renders": True}),
    "all ad rules, with renders": Shape(rules=True, tags=2, settings={"renders": True}),
    "Confluent framing, 3 versions mixed": Shape(registry=True),
    "1% bad messages": Shape(bad_share=0.01),
    "requests with no key": Shape(keyed=False),
    "forwarding switched off": Shape(settings={"partitioner": "off"}),
    "64 partitions": Shape(partitions=64),
    "catalog changes every second": Shape(changing_catalog=True),
}


def rate(backlog, new_deployment, contender):
    """Timed in mid-backlog, so that neither start-up nor the client's read-ahead counts for or against anyone."""
    with new_deployment() as deployment, deployment.running(contender) as process:
        follow = backlog.follower(deployment)

        def advance(share, most_s):
            began, answered = process.cpu_s(), 0

            def is_there():
                nonlocal answered
                answered = follow()
                return answered >= share * backlog.count or process.cpu_s() - began >= most_s

            process.wait_until(is_there)
            return sum(deployment.answered()), process.cpu_s()

        process.wait_until(follow)
        (first, began), (last, ended) = advance(0.1, _WARM_UP_S), advance(0.85, _LONGEST_S)
        return (last - first) / (ended - began)


def _rounds(services, options, shape, contenders):
    rates = {contender: [] for contender in contenders}
    with waiting(services, shape, options.requests) as (backlog, new_deployment):
        for _ in range(options.rounds):
            for contender in contenders:
                rates[contender].append(rate(backlog, new_deployment, contender))
    return rates


def worker(services, options):
    contenders = ["mabwiser", *(options.policy or _POLICIES), "bare"]
    if options.quix:
        requirements = Path(__file__).with_name("peers") / "quix-requirements.txt"
        subprocess.run([sys.executable, "-m", "venv", QUIX_PYTHON.parents[1]], check=True)
        subprocess.run([QUIX_PYTHON, "-m", "pip", "install", "--quiet", "-r", requirements], check=True)
        contenders += ["quix-river", "quix-vowpal"]
    rates = _rounds(services, options, Shape(), contenders)
    report.table("The worker", "Contender", "Requests per CPU second", "Times the MABWiser loop")
    for contender, values in rates.items():
        report.row(contender, report.spread(values), report.ratios(values, rates["mabwiser"]))


def catalog(services, options):
    policy, rounds = (options.policy or _POLICIES)[0], []
    with (
        waiting(services, Shape(ads=1000), options.requests) as small,
        waiting(services, Shape(ads=100_000), options.requests) as large,
    ):
        for _ in range(options.rounds):
            rounds.append((rate(*small, policy), rate(*large, policy)))
    at_small, at_large = zip(*rounds, strict=True)
    report.table("A large catalog, in requests per CPU second", "Policy", "1,000 ads", "100,000 ads", "Ratio")
    report.row(policy, report.spread(at_small), report.spread(at_large), report.ratios(at_large, at_small))


def shapes(services, options):
    policies = options.policy or _POLICIES[:2]
    report.table("Other shapes, in requests per CPU second", "Shape", *policies)
    for name, shape in SHAPES.items():
        if not options.shape or any(word in name for word in options.shape):
            report.row(name, *map(report.spread, _rounds(services, options, shape, policies).values()))

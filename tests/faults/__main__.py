"""The long fault run: `make faults`."""

import argparse
import json
import random
import tempfile
from collections import Counter
from pathlib import Path

from tests.deployment import Deployment
from tests.faults.chaos import SITE, Chaos
from tests.services import KafkaCluster, Postgres

parser = argparse.ArgumentParser(description="Inject faults under load, then compare status with the client's books.")
parser.add_argument("--faults", type=int, default=100)
parser.add_argument("--kinds", nargs="+", choices=Chaos.WORKER_FAULTS + Chaos.SERVER_FAULTS, help="by default, all")
parser.add_argument("--requests", type=int, default=0, help="at least this many")
parser.add_argument("--rate", type=int, default=600, help="requests a second")
parser.add_argument("--database-outage-s", type=int, default=60, help="how long the first crash of Postgres lasts")
parser.add_argument("--seed", type=int, default=random.randrange(10_000))
options = parser.parse_args()

# Every kind comes once by itself, so that its wait is known. After that, about half of the faults come in pairs.
luck, kinds = random.Random(options.seed), options.kinds or Chaos.WORKER_FAULTS + Chaos.SERVER_FAULTS
faults = [kinds[number % len(kinds)] for number in range(options.faults)]
rounds, rest = [[fault] for fault in faults[: len(kinds)]], faults[len(kinds) :]
luck.shuffle(rest)
while rest:
    rounds.append([rest.pop() for _ in range(min(len(rest), luck.choice([1, 1, 2])))])
luck.shuffle(rounds)
logs = Path(tempfile.mkdtemp(prefix="stream-bandit-faults-"))
print(f"Seed {options.seed}. The workers' logs are in {logs}.", flush=True)

with (
    KafkaCluster() as kafka,
    Postgres() as postgres,
    Deployment(kafka.brokers, postgres.url, "ads.", logs, **SITE) as site,
):
    chaos = Chaos(site, kafka, postgres, options.seed, options.rate, options.database_outage_s)
    try:
        chaos.run(rounds, options.requests, lambda line: print(line, flush=True))
    finally:
        print("The worst wait for an answer:")
        for kind, wait_s in sorted(chaos.worst_waits_s.items()):
            print(f"{wait_s:8.1f} s  {kind}")
    summary = {"faults": Counter(faults), "totals": site.status()["totals"], "overruled": site.client.overruled}
    print(json.dumps(summary, indent=2))
print("Every request was answered, every limit and cap was met exactly, and status equals the client's books.")

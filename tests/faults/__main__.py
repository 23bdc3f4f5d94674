"""The long fault run: `make faults`."""

import argparse
import json
import random
import tempfile
from collections import Counter
from pathlib import Path

from tests.deployment import Deployment
from tests.faults.chaos import SITE, Chaos
from tests.services import Kafka, Postgres

parser = argparse.ArgumentParser(description="Inject faults under load, then compare status with the client's books.")
parser.add_argument("--faults", type=int, default=100)
parser.add_argument("--requests", type=int, default=1_000_000, help="at least this many")
parser.add_argument("--rate", type=int, default=1200, help="requests a second")
parser.add_argument("--seed", type=int, default=random.randrange(10_000))
options = parser.parse_args()

kinds = Chaos.WORKER_FAULTS * 3 + Chaos.SERVER_FAULTS
faults = [kinds[number % len(kinds)] for number in range(options.faults)]
random.Random(options.seed).shuffle(faults)
logs = Path(tempfile.mkdtemp(prefix="stream-bandit-faults-"))
print(f"Seed {options.seed}. The workers' logs are in {logs}.", flush=True)

with Kafka() as kafka, Postgres() as postgres, Deployment(kafka.brokers, postgres.url, "ads.", logs, **SITE) as site:
    chaos = Chaos(site, kafka, postgres, options.seed, database_outage_s=60)
    chaos.run(faults, options.requests, options.rate, lambda line: print(line, flush=True))
    print(json.dumps({"faults": Counter(faults), **site.client.books(), "overruled": site.client.overruled}, indent=2))
print("Every request was answered, and status equals the client's books.")

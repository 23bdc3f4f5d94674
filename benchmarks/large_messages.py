"""A worker's peak memory while it reads a backlog of small batches that expand hugely.

python -m benchmarks.large_messages
"""

import re
import tempfile
import time
from pathlib import Path

from tests.deployment import Deployment
from tests.faults.test_large_messages import MB, send_batch
from tests.services import Kafka, Postgres

# The codec, the number of values, and the size of each.
BACKLOGS = [("zstd", 0, 0), ("zstd", 60, 40 * MB), ("gzip", 60, 40 * MB), ("zstd", 60, 4 * MB), ("zstd", 600, 4 * MB)]


def peak_mb(process):
    return int(re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 // MB


def main():
    with Kafka() as kafka, Postgres() as postgres, tempfile.TemporaryDirectory() as logs:
        for number, (codec, count, size) in enumerate(BACKLOGS):
            with Deployment(kafka.brokers, postgres.url, f"run{number}.", Path(logs), shards=1) as site:
                for _ in range(count):
                    send_batch(kafka.brokers, f"{site.prefix}requests", [bytes(size)], codec)
                site.client.totals["dead_letters"] += count
                began, worker = time.monotonic(), site.worker()
                site.client.ask(100)
                site.reconcile()
                seconds = time.monotonic() - began
                print(f"{count} values of {size // MB} MB, {codec}: {peak_mb(worker)} MB, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()

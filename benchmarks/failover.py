"""How long requests wait when one of three brokers is lost, with the worker's default settings.

python -m benchmarks.failover [--rounds 3]
"""

import argparse
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tests.client import wait
from tests.deployment import Deployment
from tests.services import KafkaCluster, Postgres

SHARDS, PER_SECOND = 3, 50
DEFAULT_SESSION = {"session.timeout.ms": 6000, "heartbeat.interval.ms": 1000}
OBSERVED_S = 12  # after Kafka has new leaders


@contextmanager
def traffic(client):
    """Send requests steadily, and yield a list that fills with the times at which each was sent and answered."""
    times, sent_at, stop = [], {}, threading.Event()

    def drive():
        due = time.monotonic()
        while not stop.is_set() or sent_at:
            while not stop.is_set() and due <= time.monotonic():
                [request_id] = client.request()
                sent_at[request_id], due = time.monotonic(), due + 1 / PER_SECOND
            client.poll(0.01)
            times.extend((sent_at.pop(answered), time.monotonic()) for answered in sent_at.keys() - client.unanswered)
            client.on_wait()

    with ThreadPoolExecutor(1) as pool:
        driver = pool.submit(drive)
        try:
            yield times
        finally:
            stop.set()
            driver.result()


def lose(site, cluster, node, signal_number):
    """Return the seconds until Kafka has new leaders, the longest wait, and the longest wait after that moment."""
    with traffic(site.client) as times:
        time.sleep(1)
        began = time.monotonic()
        node.process.send_signal(signal_number)
        wait(partial(cluster.has_leaders, without=node), "new leaders")
        elected = time.monotonic()
        time.sleep(OBSERVED_S)
    node.crash()
    cluster.heal()
    site.reconcile()
    return (
        elected - began,
        max(answered - sent for sent, answered in times),
        max(answered - max(sent, elected) for sent, answered in times),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with (
        KafkaCluster() as cluster,
        Postgres() as postgres,
        tempfile.TemporaryDirectory() as logs,
        Deployment(cluster.brokers, postgres.url, "ads.", Path(logs), shards=0, checkpoint_s=2) as site,
    ):
        site.command("init", "--partitions", SHARDS)
        site.client.follow_decisions(range(SHARDS))
        site.client.add_ads("ABC")
        for _ in range(2):
            site.worker(kafka=DEFAULT_SESSION)
        site.wait(lambda: len(site.owners()) == 2, "the workers to share the shards")
        site.client.ask(100)

        def coordinator():
            return cluster.coordinator_of("ads.workers")

        def leader():
            leaders = (cluster.leader_of(f"ads.{role}", p) for role in ("decisions", "requests") for p in range(SHARDS))
            return next((node for node in leaders if node is not coordinator()), coordinator())

        faults = [
            ("a leader is killed", leader, signal.SIGKILL),
            ("the coordinator is killed", coordinator, signal.SIGKILL),
            ("the coordinator hangs", coordinator, signal.SIGSTOP),
            *((f"rolling restart, broker {node.id}", lambda node=node: node, signal.SIGTERM) for node in cluster.nodes),
        ]
        print(f"{'seconds':28} {'to new leaders':>14} {'longest wait':>14} {'after leaders':>14}")
        for name, victim, signal_number in faults * rounds:
            cluster.restore_leaders()
            figures = lose(site, cluster, victim(), signal_number)
            print(f"{name:28}", *(f"{seconds:14.1f}" for seconds in figures), flush=True)
        site.audit()


if __name__ == "__main__":
    main()

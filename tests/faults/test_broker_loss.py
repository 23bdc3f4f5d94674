"""One of three brokers is lost. benchmarks/failover.py measures how long requests wait meanwhile."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from stream_bandit.kafka.broker import BrokerUnavailable
from stream_bandit.kafka.client import KafkaBroker
from stream_bandit.kafka.topics import create_topics
from stream_bandit.settings import Settings
from tests.alarms import alarms, raised_and_cleared, still_raised
from tests.client import Users, wait
from tests.services.kafka import configure_topic


@pytest.fixture
def site(deploy, kafka_cluster):
    """A deployment whose topics `init` has made."""
    site = deploy(brokers=kafka_cluster.brokers, shards=0)
    site.command("init", "--partitions", 3, "--no-compile")
    site.client.follow_decisions(range(3))
    site.client.add_ads("ABC")
    site.client.users = Users(lambda decision: 0.3, delay_s=0.01)
    return site


def test_serving_resumes_while_the_coordinator_is_still_dead_and_outlasts_a_restart(site, kafka_cluster, prefix):
    worker = site.worker()
    site.client.ask(100)

    site.client.request(1000)
    kafka_cluster.coordinator_of(prefix + "workers").crash()
    site.client.ask(100)
    site.reconcile()
    site.wait(lambda: raised_and_cleared(worker.log, "kafka_unavailable"), "the alarm to clear")

    kafka_cluster.heal()
    site.client.request(1000)
    kafka_cluster.leader_of(prefix + "decisions").stop()
    site.client.ask(100)
    site.audit()


def test_too_few_replicas_in_sync_raise_an_alarm_and_lose_nothing(site, kafka_cluster, prefix):
    kafka_cluster.nodes[0].stop()
    running = kafka_cluster.nodes[1].brokers
    worker = site.worker()
    site.client.ask(100)
    site.wait(lambda: not still_raised(worker.log), "a quiet start")

    configure_topic(running, prefix + "decisions", {"min.insync.replicas": 3})
    site.wait(lambda: site.client.request() and f"acknowledge writes to {prefix}decisions" in worker.log, "the cause")
    assert "+kafka_unavailable" in alarms(worker.log)
    # The worker cannot tell this from a stuck producer, so it discards its writes and goes on with a new one.
    site.wait(lambda: "+rebuilding_state" in alarms(worker.log), "a rebuild")
    configure_topic(running, prefix + "decisions", {"min.insync.replicas": 2})

    site.reconcile()
    site.wait(lambda: raised_and_cleared(worker.log, "kafka_unavailable"), "the alarm to clear")


def test_offsets_are_right_or_refused_while_a_leader_dies(kafka_cluster, prefix):
    """A recovery would take a wrong offset for a topic that had lost its messages."""
    settings, done, ends = Settings(brokers=kafka_cluster.brokers, prefix=prefix), threading.Event(), []
    create_topics(settings, 3)

    def fetch_until_done():
        with closing(KafkaBroker(settings, done)) as broker:
            while not done.wait(0.02):
                with suppress(BrokerUnavailable):
                    ends.extend(end for topic in broker.fetch_offsets().values() for end in topic.ends)

    with ThreadPoolExecutor(8) as threads:
        fetching = [threads.submit(fetch_until_done) for _ in range(8)]
        try:
            wait(lambda: len(ends) > 500, "some offsets")
            kafka_cluster.leader_of(prefix + "catalog").crash()
            wait(kafka_cluster.has_leaders, "new leaders")
        finally:
            done.set()

    assert [future.exception() for future in fetching] == [None] * 8
    assert set(ends) == {0}

"""One of three brokers is lost. benchmarks/failover.py measures how long requests wait meanwhile."""

import pytest

from tests.alarms import alarms, raised_and_cleared, still_raised
from tests.client import Users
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

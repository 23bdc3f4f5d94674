import pytest

from tests.faults.chaos import SITE, Chaos


@pytest.mark.timeout(600)
def test_counts_limits_and_spend_are_exact_after_a_run_of_faults_under_load(deploy, kafka_cluster, postgres):
    site = deploy(brokers=kafka_cluster.brokers, database=postgres.url, **SITE)
    rounds = [["join", "kill_in_checkpoint"], ["fail_over_database"], ["lose_coordinator"], ["freeze", "leave"]]

    Chaos(site, kafka_cluster, postgres, seed=1, per_second=400, database_outage_s=2).run(rounds, report=print)

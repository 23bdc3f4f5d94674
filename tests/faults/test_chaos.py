from tests.faults.chaos import SITE, Chaos


def test_the_books_balance_after_a_run_of_faults_under_load(deploy, kafka, postgres):
    site = deploy(brokers=kafka.brokers, database=postgres.url, **SITE)
    faults = ["join", "kill", "freeze", "crash_database", "kill_in_checkpoint", "leave", "crash_broker"]

    Chaos(site, kafka, postgres, seed=1, database_outage_s=2).run(faults, least_requests=20_000, per_second=1000)

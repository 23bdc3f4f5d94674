"""Every deployment also checks, as it ends, that no process printed a password or a user id."""

from tests.deployment import USER_ID
from tests.services import Kafka, Postgres


def test_a_worker_serves_through_sasl_and_tls(deploy, kafka):
    site = deploy(brokers=kafka.brokers)
    site.worker(brokers=kafka.secure_brokers, kafka=kafka.credentials, log_level="debug")

    for decision in site.client.ask(5, user_id=USER_ID):
        site.client.click(decision.request_id)

    site.reconcile()


def test_refused_credentials_give_one_line_without_the_password(deploy, kafka, postgres):
    site = deploy(brokers=kafka.brokers, database=postgres.url)
    wrong_password = {**kafka.credentials, "sasl.password": f"not-{Kafka.password}"}
    unknown_issuer = {name: value for name, value in kafka.credentials.items() if name != "ssl.ca.location"}

    workers = {
        "Authentication failed": site.worker(brokers=kafka.secure_brokers, kafka=wrong_password),
        "certificate verify failed": site.worker(brokers=kafka.secure_brokers, kafka=unknown_issuer),
        "password authentication failed": site.worker(
            database=postgres.url.replace(Postgres.password, f"not-{Postgres.password}")
        ),
    }

    for cause, worker in workers.items():
        assert cause in worker.refusal()
        assert len(worker.log.splitlines()) == 1

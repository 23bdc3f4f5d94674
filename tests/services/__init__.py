"""Real Kafka brokers and a real PostgreSQL server on loopback, for tests and benchmarks.

with Kafka() as kafka, Postgres() as postgres:
    print(kafka.brokers, postgres.url)
"""

from tests.services.kafka import Kafka, KafkaCluster
from tests.services.postgres import PgBouncer, Postgres
from tests.services.server import NotInstalled

__all__ = ["Kafka", "KafkaCluster", "NotInstalled", "PgBouncer", "Postgres"]

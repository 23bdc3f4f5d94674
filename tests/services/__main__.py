"""`python -m tests.services` keeps both servers up until Ctrl-C, so that test runs need not start their own."""

import signal
from contextlib import suppress

from tests.services import Kafka, Postgres

signal.signal(signal.SIGTERM, signal.default_int_handler)
with suppress(KeyboardInterrupt), Kafka() as kafka, Postgres() as postgres:
    print(f"export TEST_BROKERS={kafka.brokers} TEST_DATABASE={postgres.url}", flush=True)
    signal.pause()

"""Fixtures for real services. TEST_BROKERS and TEST_DATABASE point `brokers` and `database` at running servers."""

import os
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.deployment import Deployment
from tests.services import Kafka, KafkaCluster, NotInstalled, Postgres

SERVICES = {"kafka", "kafka_cluster", "postgres", "brokers", "database"}


def pytest_collection_modifyitems(items):
    for item in items:
        if SERVICES.intersection(item.fixturenames):
            item.add_marker("services")


def serve(server_type):
    try:
        with server_type() as server:
            yield server
    except NotInstalled as missing:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(missing))


@pytest.fixture(scope="session")
def kafka():
    """A broker of this test run's own, which a test may stop if it starts it again."""
    yield from serve(Kafka)


@pytest.fixture(scope="session")
def _three_brokers():
    yield from serve(KafkaCluster)


@pytest.fixture
def kafka_cluster(_three_brokers):
    """Three brokers, all in sync. A test may leave some of them down."""
    _three_brokers.heal()
    return _three_brokers


@pytest.fixture(scope="session")
def postgres():
    """A server of this test run's own, which a test may stop if it starts it again."""
    yield from serve(Postgres)


@pytest.fixture(scope="module")
def browser():
    from tests.pages.browser import Browser  # Selenium is slow to import, and few tests need it.

    yield from serve(Browser.started)


@pytest.fixture(scope="session")
def brokers(request):
    return os.environ.get("TEST_BROKERS") or request.getfixturevalue("kafka").brokers


@pytest.fixture(scope="session")
def database(request):
    return os.environ.get("TEST_DATABASE") or request.getfixturevalue("postgres").url


@pytest.fixture
def prefix():
    """Keeps a test's topics and rows apart from every other test's."""
    return f"test-{uuid.uuid4().hex[:12]}."


@pytest.fixture
def deploy(brokers, database, prefix, tmp_path):
    """Makes a `Deployment`: topics, tables, ads and a client. The workers' logs are left in tmp_path."""
    given = {"brokers": brokers, "database": database, "prefix": prefix, "folder": tmp_path}
    with ExitStack() as deployments:
        yield lambda **options: deployments.enter_context(Deployment(**{**given, **options}))


@pytest.fixture(scope="session")
def shared_data():
    """A folder of public data sets, which are not part of the repository."""
    folder = Path(os.environ.get("TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set TEST_DATA to the folder that holds the public data sets")
    return folder

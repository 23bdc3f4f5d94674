import pytest
from structlog.testing import capture_logs


@pytest.fixture(autouse=True)
def logs():
    with capture_logs() as entries:
        yield entries

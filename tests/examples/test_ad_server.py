import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest

from tests.client import PATIENCE_S, wait
from tests.deployment import Deployment

ROOT = Path(__file__).parents[2]


@pytest.fixture
def deployment(brokers, database, prefix, tmp_path):
    with Deployment(brokers, database, prefix, tmp_path, ads=["shoes"]) as deployment:
        deployment.create_topics({"replies": 2})
        yield deployment


@contextmanager
def ad_server(brokers, prefix, timeout_ms):
    flags = f"--brokers {brokers} --prefix {prefix} --partition 1 --timeout-ms {timeout_ms} --port 0"
    command = [sys.executable, "-m", "examples.ad_server", *flags.split()]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:

        def get(path):
            with urlopen(address + path, timeout=2 * PATIENCE_S) as response:
                return json.load(response)

        try:
            address = process.stdout.readline().removesuffix("/ad\n")
            yield get
        finally:
            process.kill()


def test_it_falls_back_without_a_worker_and_with_one_gets_an_ad_whose_click_counts(deployment, brokers, prefix):
    with ad_server(brokers, prefix, timeout_ms=50) as get:
        assert get("/ad") == {"ad_id": "house-ad", "request_id": None}
        wait(lambda: sum(deployment.client.size_of("requests", shard) for shard in (0, 1)), "its request")
        with pytest.raises(HTTPError, match="400"):
            get("/click")

    deployment.worker(replies=True)
    with ad_server(brokers, prefix, timeout_ms=PATIENCE_S * 1000) as get:
        ad = get("/ad?placement=top&user_id=u1&geo=de")
        assert ad["ad_id"] == "shoes"
        get(f"/click?request_id={ad['request_id']}")
        wait(lambda: deployment.status()["totals"]["clicks"], "the click")

    # The request that was given up on had expired, so it is no impression.
    status = deployment.status()
    assert status["totals"]["requests"] == 2
    assert [(ad["ad_id"], ad["impressions"], ad["clicks"]) for ad in status["ads"]] == [("shoes", 1, 1)]

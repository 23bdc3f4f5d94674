"""The commands, settings, endpoints and metrics that deploy/ names are the product's own."""

import json
import re
import subprocess
import sys
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.main import get_command

from stream_bandit.cli import app
from stream_bandit.settings import Settings
from tests.deploy.files import ALERT_QUERIES, DEPLOY, PANEL_QUERIES, ROOT, SERVICES, container
from tests.deployment import Deployment
from tests.services.server import free_ports

COMMANDS = [service["command"] for service in SERVICES.values() if "build" in service]
COMMANDS += [container(kind)["args"] for kind in ("Job", "Deployment")]


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_command_line_parses(command):
    name, *arguments = command

    assert get_command(app).commands[name].make_context(name, arguments).args == []


def test_the_image_s_warm_up_step_runs():
    [step] = re.findall(r'^RUN (\["python".*)', (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)

    assert subprocess.run([sys.executable, *json.loads(step)[1:]], cwd=ROOT).returncode == 0


def test_every_variable_is_a_setting():
    files = [*DEPLOY.rglob("*.yaml"), DEPLOY / "Dockerfile", ROOT / "docs/deploying.md"]
    names = {name.lower() for path in files for name in re.findall(r"STREAM_BANDIT_([A-Z_]+)", path.read_text())}

    assert "brokers" in names
    assert {name for name in names if not name.startswith("kafka_")} <= Settings.model_fields.keys()


def test_probes_and_scrapes_use_the_port_that_the_worker_opens():
    worker, port = container("Deployment"), SERVICES["worker"]["environment"]["STREAM_BANDIT_METRICS_PORT"]

    assert worker["args"][worker["args"].index("--metrics-port") + 1] == port
    assert worker["ports"] == [{"name": "metrics", "containerPort": int(port)}]
    assert f":{port}/" in SERVICES["worker"]["healthcheck"]["test"][-1]
    assert f"port: {port}" in (DEPLOY / "prometheus/prometheus.yml").read_text()


def test_a_real_worker_serves_every_probe_and_every_series_queried(brokers, database, prefix, tmp_path):
    [port] = free_ports(1)
    probes = [probe["httpGet"]["path"] for name, probe in container("Deployment").items() if name.endswith("Probe")]

    def get(path):
        try:
            with urlopen(f"http://127.0.0.1:{port}{path}", timeout=30) as response:
                return response.read().decode()
        except OSError:
            return ""

    with Deployment(brokers, database, prefix, tmp_path) as deployment:
        deployment.worker(metrics_port=port)
        deployment.wait(lambda: all(map(get, probes)), f"{probes} to answer")
        deployment.wait(lambda: "lag_messages{" in get("/metrics"), "the first measurements")
        samples = [sample for family in text_string_to_metric_families(get("/metrics")) for sample in family.samples]

    for query in ALERT_QUERIES + PANEL_QUERIES:
        selectors = re.findall(r"((?:stream_bandit|process)_\w+)(?:{(.*?)})?", query, re.DOTALL)
        assert selectors, query
        for name, matchers in selectors:
            series = [sample.labels.items() for sample in samples if sample.name == name]
            assert series, name
            for label, values in re.findall(r'(\w+)[=!~]+"([\w|]+)"', matchers):
                assert {(label, value) for value in values.split("|")} <= set().union(*series), query

"""Each file under deploy/ passes the validator of the program that reads it."""

import os
import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml

from tests.deploy.files import DEPLOY, PANEL_QUERIES, RESOURCES, ROOT


def validate(program, *arguments):
    if not shutil.which(program) and not os.environ.get("CI"):
        pytest.skip(f"{program} is not installed")
    result = subprocess.run([program, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_compose_file_is_valid_and_the_files_it_names_exist():
    resolved = validate("docker-compose", "-f", DEPLOY / "compose.yaml", "--profile", "monitoring", "config")

    build = yaml.safe_load(resolved)["services"]["worker"]["build"]
    assert (DEPLOY / build["context"] / build["dockerfile"]).is_file()
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"].values()
    mounts = [volume.partition(":")[0] for service in services for volume in service.get("volumes", ())]
    assert [mount for mount in mounts if mount.startswith(".") and not (DEPLOY / mount).exists()] == []


@pytest.mark.parametrize("resource", RESOURCES, ids=lambda resource: resource["kind"])
def test_kubernetes_resource_fits_its_schema(resource):
    kubernetes_validate.validate(resource, "1.34", strict=True)


def test_prometheus_accepts_its_settings():
    assert "rules found" in validate("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")


def test_alerts_fire_when_they_should_and_only_then():
    validate("promtool", "test", "rules", ROOT / "tests/deploy/alerts.yml")


def test_dashboard_queries_parse(tmp_path):
    queries = [query.replace("$__rate_interval", "1m") for query in PANEL_QUERIES]
    rules = [{"record": f"query_{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))

    assert f"{len(queries)} rules found" in validate("promtool", "check", "rules", tmp_path / "rules.yml")

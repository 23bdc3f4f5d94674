"""What the files under deploy/ say."""

import json
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def documents(name):
    return list(yaml.safe_load_all((DEPLOY / name).read_text()))


SERVICES = documents("compose.yaml")[0]["services"]
[KUSTOMIZATION] = documents("kubernetes/kustomization.yaml")
RESOURCES = [resource for name in KUSTOMIZATION["resources"] for resource in documents(f"kubernetes/{name}")]
ALERT_QUERIES = [rule["expr"] for group in documents("prometheus/alerts.yml")[0]["groups"] for rule in group["rules"]]
PANELS = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
PANEL_QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


def container(kind):
    [resource] = (resource for resource in RESOURCES if resource["kind"] == kind)
    return resource["spec"]["template"]["spec"]["containers"][0]

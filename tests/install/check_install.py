"""Installs the package as a user would, and runs it away from the checkout. Slow, so only `make installs` runs it."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.timeout(900)


def run(folder, *command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(folder):
    """Built by way of the source archive, so that a file missing from either shows."""
    run(folder, sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git(_folder):
    """The last commit, without uncommitted changes."""
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git])
def test_installed_package_runs_the_demo_and_sets_up_a_deployment(source, tmp_path, brokers, database, prefix):
    environment = tmp_path / "environment"
    venv.create(environment)
    pip = [sys.executable, "-m", "pip", "--python", environment]
    run(tmp_path, *pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", source(tmp_path))
    program, settings = environment / "bin/stream-bandit", ["--database", database, "--prefix", prefix]

    assert "lift" in run(tmp_path, program, "demo")
    assert f"Created the topic {prefix}requests" in run(tmp_path, program, "init", "--brokers", brokers, *settings)
    assert json.loads(run(tmp_path, program, "status", "--json", *settings))["totals"]["requests"] == 0
    [packages] = environment.glob("lib/*/site-packages")
    assert (packages / "stream_bandit/py.typed").is_file()
    assert list(packages.glob("stream_bandit-*/licenses/LICENSE"))

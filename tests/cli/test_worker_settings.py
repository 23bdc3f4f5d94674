"""What `status` and `why` say of the workers' settings."""

import time

import pytest

from tests.simulated.deployment import Deployment


@pytest.fixture
def world(cli, tmp_path, monkeypatch):
    url = f"sqlite:///{tmp_path}/state.db"
    monkeypatch.setenv("STREAM_BANDIT_DATABASE", url)
    world = Deployment(url, shards=1, ads="ab", policy="fixed:ad=a", floor=0.2)
    monkeypatch.setattr(time, "time_ns", lambda: world.clock.now_ms() * 10**6)
    world.start()
    world.run()
    yield world
    world.store.close()


def test_status_shows_each_worker_s_settings_and_where_they_differ(cli, world):
    assert cli("status", "--json").json["settings_differ"] == {}
    owner, standby = world.processes[0].worker.name, world.start(window_s=60.0).worker.name
    world.run()

    status, lines = cli("status", "--json").json, [line.split() for line in cli("status").out.splitlines()]

    assert {worker["name"]: worker["settings"]["window_s"] for worker in status["workers"]} == {
        owner: 1800,
        standby: 60,
    }
    assert status["settings_differ"] == {"window_s": {"1800.0": [owner], "60.0": [standby]}}
    assert ["window_s", "60.0", standby] in lines and ["policy", "fixed:ad=a", "all"] in lines
    assert [standby, "none"] in [line[:2] for line in lines]
    assert "The workers differ in window_s" in cli("why").err

    world.clock.elapsed += 60_000
    assert "No worker has been seen" in cli("status").out


def test_why_uses_the_deployment_s_settings_and_not_its_own_flags(cli, world):
    outcome = cli("why", "--json", "--policy", "fixed:ad=b", "--floor", 0)

    assert {ad["ad_id"]: ad["probability"] for ad in outcome.json} == pytest.approx({"a": 0.9, "b": 0.1})
    assert "deployment's floor, 0.2" in outcome.err
    assert cli("why", "--floor", 0.2).err == ""

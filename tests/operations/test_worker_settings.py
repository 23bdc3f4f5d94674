"""Workers store their settings, and notice when they disagree."""

import json
import threading
from contextlib import closing

import pytest

from stream_bandit.settings import Settings
from stream_bandit.store import Store
from tests.alarms import alarms
from tests.operations.site import Site, events
from tests.wire.producers import their_schema
from tests.wire.registry_server import RegistryServer

DAY_MS = 86_400_000


def stored(site):
    return site.store.running_workers(site.clock.now_ms())


def stop(site, process):
    """What SIGTERM does."""
    site.processes.remove(process)
    asked = threading.Event()
    asked.set()
    process.worker.run(asked)


@pytest.mark.parametrize(
    ("setting", "value", "values"),
    [
        ("window_s", 90.0, {"60.0", "90.0"}),
        ("timezone", "Asia/Tokyo", {"UTC", "Asia/Tokyo"}),
        ("policy", "ucb1", {"thompson", "ucb1"}),
    ],
)
def test_workers_that_disagree_for_longer_than_a_rollout_raise_an_alarm(logs, setting, value, values):
    site = Site(workers=2)
    standby = site.start(**{setting: value})
    site.run(100, step_ms=1000)
    assert alarms(logs) == []

    site.run(40, step_ms=1000)
    assert alarms(logs) == ["+settings_differ"] * 3
    differences = events(logs, "alarm_raised")[0]["settings"]
    assert {name: set(found) for name, found in differences.items()} == {setting: values}
    assert [standby.worker.name] in differences[setting].values()

    site.kill(standby)
    site.run(45, step_ms=1000)
    assert alarms(logs)[3:] == ["-settings_differ"] * 2


def test_spellings_and_settings_that_change_no_result_are_no_disagreement(logs, tmp_path):
    (tmp_path / "one.avsc").write_text(json.dumps(their_schema()))
    (tmp_path / "other.avsc").write_text(json.dumps(their_schema(), indent=2))
    site = Site(writer_schemas=[tmp_path / "one.avsc"])
    spelled_otherwise = {"policy": "Thompson:", "topics": {"clicks": "ads.clicks"}}
    site.start(**spelled_otherwise, writer_schemas=[tmp_path / "other.avsc"], seed=7, batch_size=50, checkpoint_s=5)
    site.run(200, step_ms=1000)

    assert len(stored(site)) == 2
    assert alarms(logs) == []


def test_a_slow_rollout_of_new_settings_raises_nothing(logs):
    site = Site(workers=3)
    site.play(20)
    for old in list(site.processes):
        site.start(policy="ucb1", window_s=45.0)
        site.play(20)
        stop(site, old)
        site.play(60)
    site.play(130, per_s=2)

    assert [worker.settings["policy"] for worker in stored(site)] == ["ucb1"] * 3
    assert alarms(logs) == []


def test_a_worker_that_keeps_restarting_with_other_settings_is_no_rollout(logs):
    site = Site(workers=2, checkpoint_s=30)
    for _ in range(32):
        odd = site.start(floor=0.5)
        site.run(60, step_ms=5000)
        site.kill(odd)

    assert alarms(logs) == ["+settings_differ"] * 2


def test_a_worker_whose_shorter_window_loses_clicks_does_not_wait_for_a_rollout_to_end(logs):
    site = Site(rates={"a": 0.5})
    site.start(window_s=5.0)
    site.play(60)

    [raised] = [entry for entry in events(logs, "alarm_raised") if entry["alarm"] == "settings_differ"]
    assert set(raised["settings"]["window_s"]) == {"5.0", "60.0"}
    assert 10 <= raised["late_clicks"] <= site.store.status()["totals"]["late_clicks"]


def test_no_secret_is_stored():
    with RegistryServer() as registry:
        site = Site(workers=0)
        site.start(
            brokers="hush:9092",
            database="postgresql://me:hush@host/ads",
            kafka={"sasl.password": "hush"},
            registry=registry.url.replace("//", "//me:hush@"),
            registry_config={"proxy": registry.url.replace("//", "//me:hush@")},
        )
        site.run()

    [worker] = stored(site)
    assert worker.settings["registry"] is True
    assert "hush" not in json.dumps(worker)


def test_every_setting_is_stored_or_left_out_on_purpose():
    connections = {"brokers", "database", "registry_config", "kafka", "prefix"}
    reporting = {"summary_s", "metrics_port", "metrics_host", "log_level", "log_format"}
    [worker] = stored(Site())

    assert Settings.model_fields.keys() - worker.settings.keys() == connections | reporting


def test_a_worker_that_stops_is_no_longer_listed():
    site = Site(workers=3)
    first, *others = site.processes
    stop(site, first)

    assert {worker.name for worker in stored(site)} == {process.worker.name for process in others}


def test_rows_of_dead_workers_expire_and_deployments_do_not_mix(database, prefix):
    with closing(Store(database, prefix)) as store, closing(Store(database, f"{prefix}other.")) as other:
        store.migrate()
        other.check_in("dead", {}, 0)
        store.check_in("dead", {}, 0)
        store.check_in("alive", {"floor": 0.1}, 1000)

        assert store.check_in("alive", {"floor": 0.2}, 2 * DAY_MS).workers == [("alive", {"floor": 0.2}, 2 * DAY_MS)]
        assert [worker.name for worker in store.running_workers(0)] == ["alive"]
        assert [worker.name for worker in other.running_workers(0)] == ["dead"]

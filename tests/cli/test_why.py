"""How `why` reads a sample request, and how it and `status` name ads."""

import time

import pytest

from tests.simulated.deployment import Deployment

CAP = {"frequency_cap": 1, "frequency_window_s": 3600, "frequency_scope": "advertiser"}


@pytest.fixture
def world(cli, tmp_path, monkeypatch):
    url = f"sqlite:///{tmp_path}/state.db"
    monkeypatch.setenv("STREAM_BANDIT_DATABASE", url)
    world = Deployment(url, shards=1, ads="", timezone="Asia/Tokyo")
    monkeypatch.setattr(time, "time_ns", lambda: world.clock.now_ms() * 10**6)
    world.put_ad("clubs", name="Golf\x1b[2J clubs", advertiser_id="acme", targeting={"topic": ["golf"]}, **CAP)
    world.put_ad("tyres", advertiser_id="acme", targeting={"topic": ["cars"]})
    world.put_ad("lunch", features={"name": "soup"}, schedule=["12:00-14:00"], targeting_not={"topic": ["golf"]})
    world.start()
    world.request(user_id="u", tags={"topic": ["cars"]}, exclude=["lunch"])
    world.run()
    yield world
    world.store.close()


def test_repeated_context_keeps_every_value_and_schedules_use_the_workers_zone(cli, world):
    def excluded(*flags):
        return {ad["ad_id"]: ad["excluded_by"] for ad in cli("why", "--json", *flags).json}

    both = "--context", "topic=golf", "--context", "topic=cars"
    assert excluded(*both, "--at", "2025-07-01T03:00Z") == {
        "clubs": None,
        "tyres": None,
        "lunch": "targeting_not.topic",
    }
    assert excluded(*both, "--at", "2025-07-01T12:00Z")["lunch"] == "schedule"
    assert "age more than once" in cli("why", "--number", "age=1", "--number", "age=2").error


def test_why_and_status_show_names_and_advertisers(cli, world):
    why = [" ".join(line.split()) for line in cli("why", "--user-id", "u", "--context", "topic=golf").out.splitlines()]
    status = [" ".join(line.split()) for line in cli("status").out.splitlines()]

    assert "clubs Golf\\x1b[2J clubs acme frequency_cap of its advertiser" in why
    assert status[2].startswith("ad name advertiser impressions") and status[3].startswith("tyres acme 1 ")
    assert {ad["ad_id"]: (ad["name"], ad["advertiser_id"]) for ad in cli("status", "--json").json["ads"]} == {
        "clubs": ("Golf\x1b[2J clubs", "acme"),
        "lunch": (None, None),
        "tyres": (None, "acme"),
    }

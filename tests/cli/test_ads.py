import json
from contextlib import closing

import pytest
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from stream_bandit.admin import ads
from stream_bandit.store import Store
from stream_bandit.timing import SystemClock

SHOES = {"ad_id": "shoes", "active": False, "pricing": "cpc", "bid_micros": 400, "total_budget_micros": 9000}


def test_load_prints_and_makes_only_the_changes_that_the_file_has(deployed, file_of):
    deployed("ads", "load", file_of(json.dumps([SHOES, {"ad_id": "hats"}])))
    before = deployed("ads", "list", "--json").json
    edits = file_of("ad_id,bid_micros,targeting_not.geo\nshoes,500,de\nhats,,\nbags,,fr\n")

    tried = deployed("ads", "load", edits, "--dry-run").out.splitlines()
    assert deployed("ads", "list", "--json").json == before
    loaded = deployed("ads", "load", edits).out.splitlines()

    assert loaded[0].endswith(": 1 added, 1 changed, 1 unchanged.") and tried[0].startswith("Would load 3 ads")
    assert loaded[1:] == tried[1:-1]
    assert loaded[1:] == [
        'added bags  targeting_not.geo=["fr"]',
        "changed shoes",
        "  bid_micros: 400 -> 500",
        '  targeting_not.geo: (none) -> ["de"]',
    ]
    assert deployed("ads", "list", "--json").json[2] == SHOES | {"bid_micros": 500, "targeting_not": {"geo": ["de"]}}

    replaced = deployed("ads", "load", file_of("ad_id\nshoes\n"), "--replace", "--json").json
    assert replaced["changed"][0]["fields"]["total_budget_micros"] == {"old": 9000, "new": None}
    assert deployed("ads", "list", "--json").json[2] == {"ad_id": "shoes", "active": True}


def test_dates_are_read_in_the_workers_zone(deployed, file_of, database, prefix):
    load = [
        "ads",
        "load",
        file_of("ad_id,ends_at\nshoes,01/07/2030\n"),
        "--date-order",
        "dmy",
        "--timezone",
        "Asia/Tokyo",
    ]
    assert "2030-07-01T15:00" in deployed(*load).out
    with closing(Store(database, prefix)) as store:
        store.check_in("worker", {"timezone": "Europe/Berlin"}, SystemClock().now_ms())

    assert "not the Asia/Tokyo given here" in deployed(*load).out
    assert 'ends_at="2030-07-01T22:00:00.000Z"' in deployed("ads", "list").out


def test_load_does_not_undo_a_change_made_while_it_ran(deployed, file_of, monkeypatch):
    deployed("ads", "load", file_of("ad_id\nshoes\n"))
    plan_load = ads.plan_load

    def plan_while_paused(*arguments):
        deployed("ads", "pause", "shoes")
        return plan_load(*arguments)

    monkeypatch.setattr(ads, "plan_load", plan_while_paused)

    assert "Run the command again" in deployed("ads", "load", file_of("ad_id,name\nshoes,Red\n")).error
    assert deployed("ads", "list", "--json").json == [{"ad_id": "shoes", "active": False}]


def test_topic_that_lost_records_is_not_trusted_without_the_database(deployed, file_of, monkeypatch, brokers, prefix):
    deployed("ads", "load", file_of(json.dumps(SHOES)))
    admin = AdminClient({"bootstrap.servers": brokers})
    [deleted] = admin.delete_records([TopicPartition(f"{prefix}catalog", 0, 1)]).values()
    deleted.result()
    monkeypatch.delenv("STREAM_BANDIT_DATABASE")

    assert "Pass --database" in deployed("ads", "load", file_of("ad_id,name\nshoes,Red\n")).error


def test_bad_row_is_named_and_nothing_is_loaded(deployed, file_of):
    assert "row 3: active" in deployed("ads", "load", file_of("ad_id,active\nshoes,yes\nhats,perhaps\n")).error
    assert deployed("ads", "list", "--json").json == []


@pytest.mark.parametrize(
    "text, named",
    [
        ("ad_id,colour\nshoes,red\n", "features.colour"),
        ("ad_id,active\nshoes,1\nshoes,0\n", "also in row 2"),
        ("ad_id,active\n,1\n", "row 2: ad_id"),
        ("ad_id,features\nshoes,{red\n", "JSON"),
        ("ad_id\n", "no ads"),
        *[(f"ad_id;max_impressions\nshoes;{amount}\n", "plain digits") for amount in ("20.000", "20,000", "2E+04")],
    ],
)
def test_unusable_file_is_explained(cli, file_of, text, named):
    assert named in cli("ads", "load", file_of(text)).error


def test_pause_resume_and_remove_keep_the_other_fields(deployed, file_of, monkeypatch):
    with monkeypatch.context() as without:
        without.delenv("STREAM_BANDIT_DATABASE")
        assert deployed("ads", "load", file_of("Ad ID,features.colour\n007,red\nhats,\n")).code == 0
    red = {"ad_id": "007", "active": True, "features": {"colour": "red"}}

    deployed("ads", "pause", "007")
    assert deployed("ads", "list", "--json").json == [{**red, "active": False}, {"ad_id": "hats", "active": True}]

    deployed("ads", "resume", "007")
    deployed("ads", "remove", "hats")
    listed = deployed("ads", "list", "--json")
    assert listed.json == [red]
    assert "Loaded 1 ad " in deployed("ads", "load", file_of(listed.out, "ads.json")).out
    assert "Did you mean '007'" in deployed("ads", "pause", "07").error


def test_campaigns_that_look_alike_are_pointed_out(deployed, file_of):
    loaded = deployed("ads", "load", file_of("ad_id,campaign_id\nshoes,summer\nhats,Summer\ncaps,summer\n"))
    assert loaded.out.splitlines()[4:] == ["'summer' and 'Summer' look alike, and count as two campaigns."]


def test_list_shows_times_as_dates_and_an_empty_feature_is_none(deployed, file_of):
    ad = '{"ad_id": "a", "features": {"size": null, "colour": ""}, "ends_at": "2030-07-01T02:00:00+02:00"}'
    deployed("ads", "load", file_of(ad, "ads.json"))
    assert deployed("ads", "list").out.splitlines()[1].split() == ["a", "active", 'ends_at="2030-07-01T00:00:00.000Z"']


def test_list_skips_unusable_records_and_escapes_control_characters(deployed, file_of, brokers, prefix):
    producer = Producer({"bootstrap.servers": brokers})
    producer.produce(f"{prefix}catalog", b"junk", "junk")
    producer.flush()
    deployed("ads", "load", file_of('{"ad_id": "[b]\\u001b[2J"}', "ads.jsonl"))

    assert deployed("ads", "list").out.splitlines()[1].split() == ["[b]\\x1b[2J", "active"]

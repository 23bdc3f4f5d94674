import pytest
from confluent_kafka import Producer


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
    assert loaded.out.splitlines()[1:] == ["'summer' and 'Summer' look alike, and count as two campaigns."]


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

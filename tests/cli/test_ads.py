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


def test_list_skips_unusable_records_and_escapes_control_characters(deployed, file_of, brokers, prefix):
    producer = Producer({"bootstrap.servers": brokers})
    producer.produce(f"{prefix}catalog", b"junk", "junk")
    producer.flush()
    deployed("ads", "load", file_of('{"ad_id": "[b]\\u001b[2J"}', "ads.jsonl"))

    assert deployed("ads", "list").out.splitlines()[1].split() == ["[b]\\x1b[2J", "active"]

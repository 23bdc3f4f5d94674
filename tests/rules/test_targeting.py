"""Exclusions, keys with several values, and values that look like negations."""

import re

import numpy as np
import pyarrow as pa
import pytest
from structlog.testing import capture_logs

from stream_bandit import Engine, InvalidInput, limits
from tests.engine.helpers import ids
from tests.rules.helpers import MIDNIGHT, engine_of, served
from tests.rules.test_workers import deployment_of, restart

ADS = (
    {"ad_id": "golfers", "targeting": {"topic": ["golf", "cars"], "geo": ["de"]}},
    {"ad_id": "safe", "targeting_not": {"topic": ["crime"], "geo": ["fr"]}},
)


@pytest.mark.parametrize(
    ("request_", "golfers", "safe"),
    [
        ({}, "targeting.topic", None),
        ({"tags": {"topic": []}, "context": {"geo": "de"}}, "targeting.topic", None),
        ({"tags": {"topic": ["news", "cars"]}, "context": {"geo": "de"}}, None, None),
        ({"tags": {"topic": ["golf", "cars", "golf"]}}, "targeting.geo", None),
        ({"tags": {"topic": ["golf", "crime"], "geo": ["at", "de"]}}, None, "targeting_not.topic"),
        ({"tags": {"geo": ["de"]}, "context": {"geo": "fr", "topic": "golf"}}, None, "targeting_not.geo"),
        ({"tags": {"topic": ["golf"]}, "context": {"topic": "cars"}}, "targeting.geo", None),
        ({"tags": {"topic": [*ids(900), "golf", "crime"], "geo": ["de"]}}, None, "targeting_not.topic"),
    ],
)
def test_any_one_value_matches_and_any_one_rules_out(request_, golfers, safe):
    engine, expected = engine_of(*ADS, policy="random"), {"golfers": golfers, "safe": safe}

    explained = {row["ad_id"]: row["excluded_by"] for row in engine.explain(MIDNIGHT, **request_)}
    out = engine.decide(ids(40), MIDNIGHT, **request_)

    eligible = {ad_id for ad_id, rule in expected.items() if not rule}
    assert explained == expected
    assert set(out.ad_id) == eligible and out.propensity.tolist() == pytest.approx([1 / len(eligible)] * 40)


def test_requests_that_repeat_a_tag_are_not_taken_for_others():
    engine = engine_of(*({"ad_id": str(n), "targeting": {"segment": [n]}} for n in range(200)), policy="random")
    segments = [[n] * times for times in (2, 1) for n in range(200)]

    out = engine.decide(ids(400), MIDNIGHT, tags={"segment": segments})

    assert out.ad_id.tolist() == [str(own[0]) for own in segments]


ROWS = [{"topic": ["golf", "7"], "geo": ["de"]}, {}, {"topic": ["crime"]}]


@pytest.mark.parametrize(
    "tags",
    [
        ROWS,
        [{"topic": ("golf", 7), "geo": "de"}, None, {"topic": [" ", None, "crime"]}],
        {"topic": [["golf", "7"], None, ["crime"]], "geo": [["de"], [], []]},
        pa.array(ROWS, pa.map_(pa.string(), pa.list_(pa.string()))),
        pa.array([{"geo": ["fr"]}, *ROWS], pa.map_(pa.string(), pa.list_(pa.string())))[1:],
        pa.array(ROWS),
    ],
)
def test_every_form_of_tags_means_the_same(tags):
    engine = engine_of(*ADS, {"ad_id": "seven", "targeting": {"topic": ["7"]}}, policy="random")

    assert engine.decide(ids(3), MIDNIGHT, tags=tags).propensity.tolist() == pytest.approx([1 / 3, 1, 0])


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"topic": ids(limits.MAX_TAG_VALUES + 1)}, "tags has more than 1000"),
        (["golf", "cars"], "tags"),
        ({"topic": [["golf"]] * 3}, "3 values for 2"),
    ],
)
def test_unusable_tags_are_refused(tags, cause):
    with pytest.raises(InvalidInput, match=cause):
        engine_of(*ADS).decide(ids(2), MIDNIGHT, tags=tags)


def test_tags_are_learned_from_even_behind_a_long_list_of_another_key():
    engine, luck = engine_of({"ad_id": "clubs"}, {"ad_id": "tyres"}, policy="auto"), np.random.default_rng(0)
    for step in range(30):
        names, now, likes_golf = ids(300, f"{step}-"), MIDNIGHT + 60_000 * step, luck.random(300) < 0.5
        topics = [["news", "golf" if golf else "cars"] for golf in likes_golf]
        out = engine.decide(names, now, tags={"segment": luck.integers(10**9, size=(300, 50)), "topic": topics})
        is_right = (out.ad_id == "clubs") == likes_golf
        engine.observe_clicks(names[luck.random(300) < np.where(is_right, 0.15, 0.03)], now + 1000)

    assert is_right.mean() > 0.9


def test_a_tag_is_the_same_feature_as_context_however_often_it_is_given():
    def learned(**request):
        engine = engine_of({"ad_id": "A"}, {"ad_id": "B"}, policy="auto")
        engine.decide(ids(200), MIDNIGHT, **request)
        engine.observe_clicks(ids(20), MIDNIGHT + 1000)
        return engine.snapshot()

    assert learned(tags={"topic": ["golf", "golf"]}) == learned(context={"topic": "golf"}) != learned()
    assert learned(tags={"topic": ["golf"]}, context={"topic": "golf"}) == learned(context={"topic": "golf"})


def test_request_at_every_limit_of_features_survives_a_snapshot_and_earns_its_click():
    engine, keys = engine_of({"ad_id": "A"}, policy="auto"), ids(limits.MAX_FEATURES, "k").tolist()
    tags = {f"tag{number}": ids(10) for number in range(limits.MAX_TAG_VALUES // 10)}
    engine.decide(ids(3), MIDNIGHT, context=dict.fromkeys(keys, "x"), numbers=dict.fromkeys(keys, 1.0), tags=tags)
    restored = Engine.restore(engine.snapshot())

    for each in (engine, restored):
        each.observe_clicks(["r2"], MIDNIGHT + 1000)

    assert restored.snapshot() == engine.snapshot() and engine.totals()["clicks"] == 1


def test_worker_logs_tags_and_recovers_what_they_taught():
    def evidence_after(crash):
        deployment = deployment_of(*ADS, shards=1, policy="random")
        deployment.run()
        deployment.flaky_store.is_up = not crash
        for _ in range(2):
            deployment.request(request_id="twice", tags={"topic": ["golf", "crime"]}, context={"geo": "de"})
        deployment.run()
        deployment.flaky_store.is_up = True
        restart(deployment)
        decided = [(d["ad_id"], d["reason"] == "retry", d["tags"]) for [d] in deployment.decisions().values()]
        assert decided == [("golfers", is_retry, {"topic": ["golf", "crime"]}) for is_retry in (False, True)]
        return {key for part in deployment.store.read_evidence().parts for key in part.get("context/keys", ())}

    features = evidence_after(crash=True)
    assert features == evidence_after(crash=False) and len(features) == 4


@pytest.mark.parametrize(
    ("rules", "fix"),
    [
        *(({"targeting": {"geo": ["at", text]}}, "targeting_not.geo=de") for text in ("!de", "!= de", "NOT de", "-de")),
        *(({"targeting": {key: ["de"]}}, "targeting_not.geo=de") for key in ("!geo", "geo!")),
        ({"targeting_not": {"geo": ["!de"]}}, "targeting_not.geo=de"),
        ({"placements": ["!side"]}, "list the placements"),
    ],
)
def test_negation_is_refused_with_the_right_spelling(rules, fix):
    with pytest.raises(InvalidInput, match=re.escape(fix)):
        engine_of({"ad_id": "A", **rules})


@pytest.mark.parametrize(("listed", "sent"), [("\\!de", "!de"), ("-05:00", "-05:00"), ("notebook", "notebook")])
def test_value_that_is_no_negation_is_matched_as_it_is(listed, sent):
    engine = engine_of({"ad_id": "A", "targeting": {"k": [listed]}}, {"ad_id": "B", "targeting_not": {"k": [listed]}})

    assert served(engine.decide(ids(20), MIDNIGHT, context={"k": sent})) == {"A": 20}
    assert [row["excluded_by"] for row in engine.explain(MIDNIGHT, context={"k": sent})] == [None, "targeting_not.k"]


def test_negation_on_the_topic_is_logged_and_the_ad_keeps_serving():
    with capture_logs() as logs:
        deployment = deployment_of({"ad_id": "A", "targeting": {"geo": ["at", "!de"]}})
        deployment.request(context={"geo": "at"})
        deployment.run()

    [warning] = [entry for entry in logs if entry["event"] == "negation_in_ad"]
    assert warning["ad_id"] == "A" and "targeting_not.geo=de" in warning["cause"]
    assert [decision["ad_id"] for [decision] in deployment.decisions().values()] == ["A"]

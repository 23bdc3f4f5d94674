"""`predict`, `explain` and `why` give each ad's rate in a request's own context, whatever the policy."""

import time

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from benchmarks.predictions import trial
from stream_bandit import Engine, InvalidInput
from tests.cli.conftest import cli
from tests.engine.helpers import NOON, engine_with, ids, play
from tests.operations.site import Site
from tests.policies.test_own_policies import ByCountry

__all__ = ["cli"]

GEOS = {"geo": ["de", "fr"]}
TRUTH = np.array([[0.08, 0.02], [0.02, 0.08]])  # By country, and then by ad.


def served(policy, copies=()):
    """An engine that has served 30,000 requests. Each name in `copies` is a feature that repeats the country."""
    engine, users, country = engine_with("AB", policy, floor=0.5), np.random.default_rng(0), np.arange(1000) % 2
    context = dict.fromkeys(["geo", *copies], np.array(GEOS["geo"])[country])
    for step in range(30):
        names, now = ids(1000, f"s{step}-"), NOON + 61_000 * step
        ad = (engine.decide(names, now, context=context).ad_id == "B").astype(int)
        engine.observe_clicks(names[users.random(1000) < TRUTH[country, ad]], now + 1000)
    engine.advance(now + 61_000)
    return engine


@pytest.fixture(scope="module")
def engine():
    return served("auto")


@pytest.mark.parametrize("policy", ["auto", "thompson", "random", "fixed:ad=A", "linucb", "con-cname", ByCountry])
def test_rates_are_those_of_the_context_under_any_policy(policy):
    engine = served(policy)

    found, explained = engine.predict(context=GEOS), engine.explain(NOON + 30 * 61_000, context={"geo": "fr"})

    assert found.ad_ids == ["A", "B"] and found.rate == pytest.approx(TRUTH, abs=0.01)
    assert ((found.low < found.rate) & (found.rate < found.high) & (found.high < 1.8 * found.low)).all()
    assert {ad["ad_id"]: ad["rate"] for ad in explained} == pytest.approx(
        dict(zip("AB", found.rate[1], strict=True)), rel=0.02
    )


@pytest.mark.parametrize("policy", ["auto", "thompson"])
def test_features_that_say_the_same_thing_count_once(policy):
    engine = served(policy, copies=["language"])

    assert engine.predict(context={**GEOS, "language": GEOS["geo"]}).rate == pytest.approx(TRUTH, abs=0.012)


@pytest.mark.parametrize(
    ("kind", "policy", "requests"),
    [
        ("two features", "auto", 4000),
        ("a feature and its near copy", "warm_start", 40_000),
        ("a number", "random", 40_000),
    ],
)
def test_intervals_hold_the_true_rate(kind, policy, requests):
    held, _ = np.mean([trial(kind, policy, requests, seed) for seed in range(4)], axis=0)

    assert held > 0.88


@pytest.mark.parametrize("frame_of", [pd.DataFrame, pl.DataFrame, pa.table, pl.Series, dict])
def test_a_frame_gives_a_row_for_each_of_its_own(engine, frame_of):
    given = pl.DataFrame(GEOS).to_struct() if frame_of is pl.Series else frame_of(GEOS)

    found = engine.predict(context=given)

    assert found.rate.tolist() == [engine.predict(context={"geo": geo}).rate[0].tolist() for geo in GEOS["geo"]]


def test_the_rows_are_counted_from_whichever_argument_is_a_column(engine):
    arguments = [
        {},
        {"tags": {"topic": ["golf", "cars", "boats"]}},
        {"tags": {"topic": [["golf"], ["cars"]]}},
        {"placement": ["top"] * 3, "context": {"geo": "de"}},
        {"numbers": [{"age": 1}] * 4},
        {"context": pd.DataFrame(index=range(5))},
        {"context": pd.DataFrame({"geo": []})},
    ]

    assert [len(engine.predict(**given)) for given in arguments] == [1, 1, 2, 3, 4, 5, 0]


def test_chosen_ads_come_in_their_order_and_convert_to_a_table(engine):
    everything, found = engine.predict(context=GEOS), engine.predict(context=GEOS, ad_ids=["B", "A"])

    assert found.to_arrow().to_pylist()[2] == {
        "row": 1,
        "ad_id": "B",
        **{name: getattr(everything, name)[1, 1] for name in ("rate", "low", "high")},
    }


def test_an_unknown_value_gets_about_the_ad_s_overall_rate(engine):
    [rates] = engine.predict(context={"geo": "nowhere"}).rate

    assert rates == pytest.approx([0.05, 0.05], abs=0.015)


def test_with_no_evidence_the_intervals_are_wide_and_with_no_ads_there_are_none():
    found = engine_with("A").predict()

    assert found.low[0, 0] < 0.005 and found.high[0, 0] > 0.2
    assert Engine().predict(context=GEOS).rate.shape == (2, 0) and not len(Engine().predict().to_arrow())


@pytest.mark.parametrize("policy", ["auto", "thompson"])
def test_predicting_changes_nothing(policy):
    asked, left_alone = engine_with("ABC", policy), engine_with("ABC", policy)

    for step in range(0, 30, 10):
        assert play(asked, range(step, step + 10)) == play(left_alone, range(step, step + 10))
        asked.predict(context={"new": range(300)}, numbers={"age": np.arange(300)})

    assert asked.snapshot() == left_alone.snapshot()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"ad_ids": ["A", "Z"]}, "'Z' is not in the catalog"),
        ({"context": GEOS, "numbers": {"age": [1, 2, 3]}}, r"numbers\['age'\] has 3 values for 2"),
        ({"placement": range(10**8)}, "Pass fewer rows at a time"),
    ],
)
def test_a_bad_call_names_its_cause(engine, arguments, cause):
    with pytest.raises(InvalidInput, match=cause):
        engine.predict(**arguments)


def test_why_gives_the_rate_in_context_under_a_policy_that_ignores_it(cli, tmp_path, monkeypatch):
    url = f"sqlite:///{tmp_path}/state.db"
    site = Site(rates={"a": 0, "b": 0}, database=url, policy="random", window_s=5)
    site.mean_delay_s = 0.2
    monkeypatch.setattr(time, "time_ns", lambda: site.clock.now_ms() * 10**6)
    for geo, rates in {"de": {"a": 0.5, "b": 0.1}, "fr": {"a": 0.1, "b": 0.5}}.items():
        site.rates = rates
        site.play(10, per_s=80, context={"geo": geo})
    site.play(8, per_s=1)

    shown = {ad["ad_id"]: ad["rate"] for ad in cli("why", "--database", url, "--context", "geo=de", "--json").json}

    site.store.close()
    assert shown == pytest.approx({"a": 0.5, "b": 0.1}, abs=0.07)

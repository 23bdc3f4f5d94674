import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from stream_bandit import Engine, InvalidInput
from stream_bandit.store import Store
from tests.backtest.commands import run
from tests.engine.helpers import NOON, books, engine_with, ids
from tests.policies.test_own_policies import ByCountry


def history(rows=12_000):
    """A is best in Germany and B in France. C is best for the old, wherever they are."""
    rng = np.random.default_rng(0)
    ad, geo, age = rng.choice(["A", "B", "C"], rows), rng.choice(["de", "fr"], rows), rng.uniform(18, 80, rows)
    rate = np.where(ad == "C", np.where(age > 65, 0.3, 0.01), np.where((ad == "A") == (geo == "de"), 0.08, 0.02))
    return {"item": ad, "geo": geo, "age": age, "click": rng.random(rows) < rate}


def favourite(engine, request_id, **request):
    return pd.Series(engine.decide(ids(100, request_id), NOON, **request).ad_id).mode()[0]


@pytest.mark.parametrize("frame_of", [pd.DataFrame, pl.DataFrame, pa.table])
def test_the_first_decisions_suit_their_context_and_their_numbers(frame_of):
    engine = engine_with("ABC", "auto")

    read = engine.warm_start(frame_of(history()), columns={"ad_id": "item"}, context="geo", numbers=["age"])

    assert (read["rows"], read["ads"]) == (12_000, 3) and set(books(engine).values()) == {(0, 0)}
    requests = [("de", 75), ("de", 25), ("fr", 30)]
    shown = [favourite(engine, f"{age}-", context={"geo": geo}, numbers={"age": age}) for geo, age in requests]
    assert shown == ["C", "A", "B"]


def test_a_user_s_policy_starts_warm_and_ads_may_be_added_afterwards():
    engine = Engine(ByCountry, seed=1)

    read = engine.warm_start(pd.DataFrame(history()), columns={"ad_id": "item"}, context="geo")
    restored = Engine.restore(engine.snapshot(), policy=ByCountry)
    restored.upsert_ads([{"ad_id": "A"}, {"ad_id": "B"}])

    assert read["ignored"] == ["age"]
    assert [favourite(restored, geo, context={"geo": geo}) for geo in ("de", "fr")] == ["A", "B"]


def test_it_learns_what_the_command_stores(tmp_path):
    frame, url = pd.DataFrame(history(900)).rename(columns={"item": "ad_id"}), f"sqlite:///{tmp_path}/state.db"
    frame.to_parquet(tmp_path / "log.parquet")
    (store := Store(url, "ads.")).migrate()
    run("warm-start", tmp_path / "log.parquet", "--database", url)
    _, clicks, exposure = store.read_evidence().total().ads.sums.T
    store.close()
    engine = engine_with("ABC")

    engine.warm_start(tmp_path / "log.parquet")

    assert sorted(arm["rate"] for arm in engine.arms()) == pytest.approx(sorted(clicks / exposure))


def test_a_second_log_is_added_only_on_request():
    engine, totals = engine_with("A"), pd.DataFrame({"ad_id": ["A"], "impressions": [10**6], "clicks": [10_000]})
    engine.warm_start(totals)

    with pytest.raises(InvalidInput, match="add=True"):
        engine.warm_start(totals)
    engine.warm_start(totals.assign(clicks=30_000), add=True)

    assert engine.arms()[0]["rate"] == pytest.approx(0.02)


def test_a_log_that_is_refused_changes_nothing():
    engine = engine_with("ABC")
    before = engine.snapshot()

    with pytest.raises(InvalidInput, match="country"):
        engine.warm_start(pd.DataFrame(history(50)), columns={"ad_id": "item"}, context="country")

    assert engine.snapshot() == before


def test_a_log_of_other_ads_gives_a_warning():
    with pytest.warns(UserWarning, match="None of the log's ads"):
        engine_with("abc").warm_start(pd.DataFrame(history(50)), columns={"ad_id": "item"})

from contextlib import closing

import pytest
from pyarrow import parquet

from stream_bandit import InvalidInput
from stream_bandit.columns.hashing import keys_of
from stream_bandit.store import Store
from tests.backtest.commands import run, saved
from tests.backtest.traffic import FIVE_ADS


@pytest.fixture
def store(database, prefix):
    with closing(Store(database, prefix)) as store:
        store.migrate()
        yield store


def test_warm_start_teaches_the_whole_log_once_and_books_nothing(tmp_path, store, database, prefix):
    table = FIVE_ADS.serve("thompson", 3000, seed=1, floor=0.3).drop_columns("propensity")
    parquet.write_table(table, tmp_path / "log")
    command = ["warm-start", tmp_path / "log", "--database", database, "--prefix", prefix]

    run(*command)
    with pytest.raises(InvalidInput, match="--add"):
        run(*command)

    ledger = store.read_evidence().total()
    by_ad = table.group_by("ad_id").aggregate([("click", "count"), ("click", "sum")]).to_pydict()
    expected = [[shown, clicks, shown] for shown, clicks in zip(by_ad["click_count"], by_ad["click_sum"], strict=True)]
    assert ledger.ads.get(keys_of(by_ad["ad_id"])).tolist() == expected
    assert not ledger.books.sums.any()


def test_warm_start_from_a_column_an_ad(tmp_path, store, database, prefix):
    run("warm-start", saved(tmp_path, "a,b\n1,0\n1,1\n0,0\n"), "--database", database, "--prefix", prefix)
    assert store.read_evidence().total().ads.get(keys_of(["a", "b"])).tolist() == [[3, 2, 3], [3, 1, 3]]


def test_warm_start_from_totals_by_ad_and_context(tmp_path):
    database = f"sqlite:///{tmp_path}/db"
    text = "test;arm;geo;impressions;clicks\n0;0;de;9.000.000;47\n0;0;us;1,000;\n0;1;de;5;5\n1;0;us;0;0\n"
    text += "Total;;;9001005;52\n"
    command = ["warm-start", saved(tmp_path, text), "--database", database, "--context", "geo"]
    run("init", "--database", database)
    with pytest.raises(InvalidInput, match=r"perhaps ad_id=arm.*join them with \+"):
        run(*command)

    printed = run(*command, "--column", "ad_id=test+arm")

    with closing(Store(database, "ads.")) as store:
        ledger = store.read_evidence().total()
    assert ledger.ads.get(keys_of(["0-0", "0-1"])).tolist() == [[9_001_000, 47, 9_001_000], [5, 5, 5]]
    assert [9_000_000, 47, 9_000_000] in ledger.context.sums.tolist()
    assert "Learned from 9,001,005 impressions of 2 ads." in printed
    with pytest.raises(InvalidInput, match=r"row 2: impressions .* fewer than"):
        run("warm-start", saved(tmp_path, "ad_id,impressions,clicks\na,1,2\n"), "--database", database, "--add")

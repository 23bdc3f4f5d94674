"""An `Engine` snapshot in state format 2, as a release wrote it. Every later release must open it whole.

Never write the file again. The engine had renders on, and served these requests at `SERVED_AT`:

- shoes-0 to shoes-19: cpc 700 in campaign "spring". All but shoes-19 were rendered. The first 4 were clicked.
- banner-0 to banner-11: cpm 2000 in campaign "brand", whose total budget buys 20 impressions.
- capped-0, to the user "ann", who may see that ad twice a day.
- gone-0 to gone-2: cpc 300. The ad was then removed.

A click waits for the request "early", and a render for "early-render".
"""

import gzip
from pathlib import Path

import pytest

from stream_bandit import Engine

SERVED_AT = 1_750_001_000_000
NOW = SERVED_AT + 10_000


@pytest.fixture(params=["as released", "saved again"])
def engine(request):
    engine = Engine.restore(gzip.decompress((Path(__file__).parent / "format-2.snapshot.gz").read_bytes()))
    return engine if request.param == "as released" else Engine.restore(engine.snapshot())


def books(engine):
    return {arm["ad_id"]: (arm["impressions"], arm["clicks"], arm["spend_micros"]) for arm in engine.arms()}


def test_counts_and_spend_are_kept(engine):
    totals = engine.totals()

    assert books(engine) == {"shoes": (19, 4, 2800), "banner": (12, 0, 24), "capped": (1, 0, 0)}
    assert [totals[name] for name in ("requests", "clicks", "duplicate_clicks", "held_clicks")] == [36, 4, 1, 1]


def test_open_impressions_are_billed_once_at_the_bid_they_were_served_under(engine):
    engine.upsert_ads([{"ad_id": "shoes", "pricing": "cpc", "bid_micros": 5}])

    engine.observe_renders(["shoes-18", "shoes-19"], NOW)
    engine.observe_clicks(["shoes-0", "shoes-10"], NOW)

    assert books(engine)["shoes"] == (20, 5, 3500)
    assert engine.totals()["duplicate_clicks"] == 2


def test_a_click_on_a_removed_ad_is_billed(engine):
    engine.observe_clicks(["gone-1"], NOW)
    engine.upsert_ads([{"ad_id": "gone"}])

    assert books(engine)["gone"] == (3, 1, 300)


def test_held_events_join_their_requests(engine):
    engine.decide(["early", "early-render"], SERVED_AT + 4000, candidates=[["shoes"]] * 2)

    assert books(engine)["shoes"] == (21, 5, 3500)
    assert engine.totals()["held_clicks"] == 0


def test_a_retry_repeats_its_answer(engine):
    again = engine.decide(["shoes-7", "gone-0"], SERVED_AT)

    assert list(zip(again.ad_id, again.reason, again.campaign_id, again.bid_micros, strict=True)) == [
        ("shoes", "retry", "spring", 700),
        ("gone", "retry", "winter", 300),
    ]


def test_the_frequency_cap_counts_earlier_impressions(engine):
    served = engine.decide(["a", "b", "c"], NOW, user_id="ann", candidates=[["capped"]] * 3)

    assert list(served.ad_id) == ["capped", None, None]


def test_the_budget_counts_earlier_spend(engine):
    request_ids = [f"new-{number}" for number in range(30)]

    served = engine.decide(request_ids, NOW, candidates=[["banner"]] * 30)
    engine.observe_renders(request_ids, NOW)

    assert list(served.ad_id).count("banner") == 8
    assert books(engine)["banner"] == (20, 0, 40)

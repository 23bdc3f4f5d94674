"""Frequency caps that a campaign's or an advertiser's ads share."""

import random

import pytest

from benchmarks.rules.referee import Referee
from stream_bandit import Engine, limits
from stream_bandit.engine.rules import frequency_log
from tests.engine.helpers import ids
from tests.rules.helpers import DAY, HOUR, MIDNIGHT, MINUTE, decide_all, engine_of
from tests.rules.test_workers import deployment_of, restart

SCOPES = ["campaign", "advertiser"]


def cap(scope, most, window_s=86_400):
    return {"frequency_scope": scope, "frequency_cap": most, "frequency_window_s": window_s}


def filled(engine, count, time, user_id="u"):
    return sum(ad_id is not None for ad_id in engine.decide(ids(count, f"{time}-"), time, user_id=user_id).ad_id)


@pytest.mark.parametrize("scope", SCOPES)
def test_cap_that_a_paused_ad_states_binds_the_others(scope):
    ours = [{"ad_id": ad_id, f"{scope}_id": "x"} for ad_id in "ABC"]
    engine = engine_of(ours[0] | cap(scope, 3) | {"active": False}, *ours[1:])

    assert filled(engine, 10, MIDNIGHT) == 3
    assert filled(engine, 10, MIDNIGHT + 1, user_id="other") == 3
    rows = engine.explain(MIDNIGHT + 2, user_id="u")
    assert [(row["excluded_by"], row["frequency_scope"]) for row in rows[:2]] == [("frequency_cap", scope)] * 2

    engine.remove_ads(["A"])
    assert filled(engine, 10, MIDNIGHT + 3) == 10


def test_every_stated_cap_applies():
    engine = engine_of(
        {"ad_id": "A", "campaign_id": "x", **cap("campaign", 2, 3600)},
        {"ad_id": "B", "campaign_id": "x", **cap("campaign", 5)},
    )

    assert [filled(engine, 4, MIDNIGHT + hour * HOUR) for hour in (0, 1, 2, 3, 24)] == [2, 2, 1, 0, 2]


def test_an_ad_a_campaign_and_an_advertiser_of_one_name_count_apart():
    engine = engine_of(
        {"ad_id": "x", **cap("ad", 1)},
        {"ad_id": "B", "campaign_id": "x", **cap("campaign", 2)},
        {"ad_id": "C", "advertiser_id": "x", **cap("advertiser", 3)},
    )

    assert filled(engine, 10, MIDNIGHT) == 6


@pytest.mark.parametrize("scope", SCOPES)
def test_count_outlasts_the_ad_that_was_shown(scope):
    rules = {f"{scope}_id": "x", **cap(scope, 3, 7 * 86_400)}
    engine = engine_of({"ad_id": "old", **rules})
    assert filled(engine, 2, MIDNIGHT) == 2
    engine.remove_ads(["old"])
    engine.upsert_ads([{"ad_id": "new", **rules}])
    for hour in range(0, 96, 12):  # The removed ad is freed from the catalog meanwhile.
        filled(engine, 1, MIDNIGHT + DAY + hour * HOUR, user_id=None)

    assert filled(Engine.restore(engine.snapshot()), 5, MIDNIGHT + 6 * DAY) == 1


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("scope", SCOPES)
def test_recovery_counts_an_impression_for_the_owner_that_its_ad_has_since_left(scope, checkpointed):
    def ad(ad_id, owner):
        return {"ad_id": ad_id, f"{scope}_id": owner, **cap(scope, 1)}

    deployment = deployment_of(ad("mover", "x"), ad("stays", "x"), ad("joined", "y"), window_s=60)
    deployment.run()
    deployment.flaky_store.is_up = checkpointed
    first = deployment.request(user_id="u", candidates=["mover"])
    deployment.run()
    deployment.put_ad(**ad("mover", "y"))
    deployment.flaky_store.is_up = True
    restart(deployment)
    deployment.request(**first)
    deployment.run()
    deployment.clock.elapsed += HOUR
    restart(deployment)
    for ad_id in ("stays", "mover", "joined"):
        deployment.request(user_id="u", candidates=[ad_id])
    deployment.run()

    decided = [(d["ad_id"], d[f"{scope}_id"], d["held_back"]) for [d] in deployment.decisions().values()]
    # Owner y is number 0, since it has the first ad_id.
    assert decided[:4] == [("mover", "x", ""), ("mover", "x", ""), (None, None, "1"), ("mover", "y", "1")]
    assert decided[4][0] is None and set(decided[4][2].split(",")) == {"0", "1"}


@pytest.mark.parametrize("most_excluded", [10, 10**6])
@pytest.mark.parametrize("seed", range(3))
def test_propensities_stay_true_as_ads_change_owners_and_caps(seed, most_excluded, monkeypatch):
    monkeypatch.setattr(frequency_log, "_MOST_EXCLUDED", most_excluded)
    luck, ads, engine, referee, empty = random.Random(seed), {}, engine_of(policy="random"), Referee([]), 0
    for step in range(30):
        for ad_id in luck.sample("ABCDEFGH", 3):
            ads[ad_id] = {"ad_id": ad_id, "campaign_id": luck.choice("XYZ"), "advertiser_id": luck.choice("XY")}
            ads[ad_id] |= luck.choice([{}, cap(luck.choice(["ad", *SCOPES]), luck.randint(1, 4), 300)])
            ads[ad_id]["active"] = luck.random() < 0.9
        engine.upsert_ads(ads.values())
        engine.remove_ads([ads.pop(luck.choice(list(ads)))["ad_id"]])
        referee.set_ads(list(ads.values()))
        engine = Engine.restore(engine.snapshot()) if step % 7 == 0 else engine
        batch = [
            {"request_id": f"{step}-{row}", "time": MIDNIGHT + step * MINUTE + row, "user_id": luck.choice("uvw")}
            for row in range(12)
        ]

        out = decide_all(engine, batch)

        for request, ad_id, propensity in zip(batch, out.ad_id, out.propensity, strict=True):
            eligible = referee.eligible(request)
            assert ad_id in (eligible or [None])
            assert propensity == pytest.approx(1 / len(eligible) if eligible else 0)
            empty += not eligible
            if ad_id:
                referee.serve(ad_id, request)
    assert 0 < empty < 300


def test_full_log_holds_back_a_whole_capped_campaign(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FREQUENCY_LOG_ROWS", 10)
    engine = engine_of({"ad_id": "A", "campaign_id": "x", **cap("campaign", 1)}, {"ad_id": "B", "campaign_id": "x"})

    assert [filled(engine, 10, MIDNIGHT + step, ids(10, f"u{step}-")) for step in range(2)] == [10, 0]

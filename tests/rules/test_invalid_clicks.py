import numpy as np
import pytest

from stream_bandit import Engine, InvalidInput
from tests.engine.helpers import ids
from tests.rules.helpers import DAY, HOUR, MIDNIGHT, MINUTE, cpc, engine_of, figures
from tests.rules.site import Site, long_tailed, two_minutes
from tests.rules.test_workers import deployment_of, restart


def run_with_bot(site, clicks, per_step=5):
    """People click 3% of ads. The bot joins after ten minutes. Returns its clicks, given which ads it `clicks`."""
    bot_clicks = 0
    for now in range(0, 40 * MINUTE, 20_000):
        is_bot = np.arange(500) < per_step * (now >= 10 * MINUTE)
        users = np.where(is_bot, -1, site.luck.integers(0, 5000, 500))
        _, out = site.serve(now, 500, lambda ads, bot=is_bot: np.where(bot, np.isin(ads, clicks), 0.03), user_id=users)
        bot_clicks += np.isin(out.ad_id[is_bot], clicks).sum()
        if now == 20 * MINUTE:
            site.restart()
    site.report_clicks(2 * HOUR)
    site.engine.advance(MIDNIGHT + 2 * HOUR)
    return bot_clicks


@pytest.mark.parametrize(("delay", "few"), [(two_minutes, 15), (long_tailed, 40)])
@pytest.mark.parametrize(("ads", "clicks"), [("ABCDEFGH", "A"), ("ABCDEFGH", "ABCDEFGH")])
def test_user_who_always_clicks_is_billed_and_learned_from_only_a_few_times(ads, clicks, delay, few):
    site = Site(*(cpc(ad_id, 100) for ad_id in ads), policy="random", delay=delay)

    bot_clicks = run_with_bot(site, list(clicks), per_step=20)

    totals = site.engine.totals()
    assert bot_clicks - few <= totals["invalid_clicks"] < bot_clicks
    assert sum(figures(site.engine, "spend_micros").values()) == 100 * totals["clicks"]
    assert site.arm("A")["rate"] == pytest.approx(0.03, abs=0.008)
    assert totals["orphan_clicks"] == 0


def test_filter_can_be_turned_off():
    site = Site(cpc("A", 100), invalid_click_factor=0)

    run_with_bot(site, ["A"])

    assert site.engine.totals()["invalid_clicks"] == 0
    assert site.arm("A")["rate"] > 0.035


def test_factor_that_would_filter_ordinary_people_is_refused():
    with pytest.raises(InvalidInput, match=r"invalid_click_factor.*at least 2"):
        Engine(invalid_click_factor=1)


@pytest.mark.parametrize(("spread", "users"), [(1, 2000), (1.5, 20_000)])
def test_people_whose_taste_varies_widely_keep_their_clicks(spread, users):
    site = Site(*({"ad_id": ad_id} for ad_id in "AB"), delay=long_tailed)
    taste = 0.02 * site.luck.lognormal(-(spread**2) / 2, spread, (users, 1)) * site.luck.lognormal(0, 0.5, (users, 2))
    for now in range(0, 2 * HOUR, 2 * MINUTE):
        user = (site.luck.random(4000) ** 2 * users).astype(int)
        site.serve(now, 4000, lambda ads, own=taste[user]: np.where(ads == "A", *own.T).clip(0, 0.5), user_id=user)

    totals = site.engine.totals()
    assert totals["clicks"] > 4000
    assert totals["invalid_clicks"] < 0.005 * totals["clicks"]


@pytest.mark.parametrize("user_id", ["anonymous", None])
def test_one_id_for_all_visitors_loses_no_click(user_id):
    site = Site({"ad_id": "A"})
    for now in range(0, 20 * MINUTE, 20_000):
        site.serve(now, 2000, 0.05, user_id=user_id)

    assert site.engine.totals()["invalid_clicks"] == 0 < site.engine.totals()["clicks"]


def test_user_who_clicks_less_often_but_without_end_is_stopped_too():
    site = Site({"ad_id": "A"})
    for now in range(0, HOUR, 20_000):
        is_bot = np.arange(1000) < 20
        site.serve(now, 1000, np.where(is_bot, 0.2, 0.01), user_id=np.where(is_bot, -1, np.arange(1000) + now))

    assert site.engine.totals()["invalid_clicks"] > 400


@pytest.mark.parametrize("policy", ["auto", "linucb", "bootstrap"])
def test_repeat_of_an_invalid_click_is_a_duplicate_and_the_next_day_starts_afresh(policy):
    engine = engine_of(cpc("A", 100), policy=policy)
    engine.decide(ids(50), MIDNIGHT, user_id="bot")
    for _ in range(2):
        engine.observe_clicks(ids(50), MIDNIGHT + 1000)
    first_day = engine.totals()

    engine.decide(ids(3, "later"), MIDNIGHT + 2 * DAY, user_id="bot")
    engine.observe_clicks(ids(3, "later"), MIDNIGHT + 2 * DAY + 1000)

    assert 5 <= first_day["clicks"] <= 8
    assert (first_day["clicks"] + first_day["invalid_clicks"], first_day["duplicate_clicks"]) == (50, 50)
    assert engine.totals()["clicks"] == first_day["clicks"] + 3


def test_new_worker_knows_the_bot_and_counts_each_click_once():
    deployment = deployment_of(cpc("A", 100), shards=1)
    for round_ in range(3):
        for number in range(40):
            deployment.request(request_id=f"r{round_}-{number}", user_id="bot")
        deployment.run()
        for number in range(40):
            deployment.click(f"r{round_}-{number}")
        deployment.run()
        restart(deployment)

    totals = deployment.store.totals()
    assert 5 <= totals["clicks"] <= 8
    assert (totals["clicks"] + totals["invalid_clicks"], totals["orphan_clicks"]) == (120, 0)


def test_person_with_many_impressions_at_once_keeps_clicks_that_come_in_any_order():
    site = Site({"ad_id": "A"}, delay=long_tailed)
    for now in range(0, 2 * HOUR, 10 * MINUTE):
        site.serve(now, 4000, 0.05, user_id=now + site.luck.integers(0, 20, 4000))

    assert site.engine.totals()["invalid_clicks"] == 0 < site.engine.totals()["clicks"]


def test_bot_that_was_there_from_the_start_does_not_set_the_usual_rate():
    site = Site({"ad_id": "A"})
    for now in range(0, 40 * MINUTE, 20_000):
        is_bot = np.arange(200) < 60
        site.serve(now, 200, np.where(is_bot, 0.3, 0.02), user_id=np.where(is_bot, -1, np.arange(200) + now))

    assert site.engine.totals()["invalid_clicks"] > 1500


def test_slow_bot_is_remembered_through_crashes_that_outlast_its_impressions():
    deployment = deployment_of(cpc("A", 100), shards=1, window_s=10)
    for _ in range(10):
        requests = [deployment.request(user_id="bot") for _ in range(3)]
        deployment.run()
        for request in requests:
            deployment.click(request["request_id"])
        deployment.run()
        for _ in range(3):
            deployment.clock.elapsed += 200_000
            deployment.request()
            deployment.run()
        restart(deployment)

    totals = deployment.store.totals()
    assert totals["clicks"] <= 17
    assert totals["clicks"] + totals["invalid_clicks"] == 30

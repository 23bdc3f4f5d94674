"""The rules across workers, crashes and outages, with Kafka in memory."""

import random
from collections import Counter

import pytest

import stream_bandit
from benchmarks.rules.day import big_budgets, check_books, play
from benchmarks.rules.market import HOUR, MIDNIGHT, Market
from benchmarks.rules.servers import Workers
from tests.rules.helpers import cpc, cpm
from tests.simulated.deployment import Deployment
from tests.simulated.process import Crash


def deployment_of(*ads, workers=1, **settings):
    deployment = Deployment(ads="", **settings)
    for ad in ads:
        deployment.put_ad(**ad)
    for _ in range(workers):
        deployment.start()
    return deployment


def served(deployment):
    return Counter(decisions[0]["ad_id"] for decisions in deployment.decisions().values())


def stored(deployment, name):
    return {ad["ad_id"]: ad[name] for ad in deployment.store.status()["ads"]}


def restart(deployment):
    for process in list(deployment.processes):
        deployment.kill(process)
        deployment.start()
    deployment.run()


def render(deployment, request_id):
    record = {"request_id": request_id, "time": deployment.clock.now_ms()}
    deployment.cluster.append("renders", 0, stream_bandit.encode("render", record))


def test_backlog_at_start_gets_the_limited_ad():
    deployment = deployment_of(cpm("A", 1000, max_impressions=30))
    for _ in range(50):
        deployment.request()

    deployment.run(step_ms=50)

    assert served(deployment) == {"A": 30, None: 20}


@pytest.mark.parametrize("seed", range(5))
def test_limits_fill_exactly_through_crashes_and_outages(seed):
    shared = {"campaign_id": "c", "total_budget_micros": 150}
    ads = cpm("A", 9000, max_impressions=100), cpm("B", 1000, **shared), cpm("C", 1000, **shared)
    deployment, luck = deployment_of(*ads, workers=3, shards=4), random.Random(seed)
    for _ in range(120):
        deployment.clock.elapsed += 250
        for _ in range(luck.choice([0, 2, 12])):
            deployment.request(luck.randrange(4))
        deployment.flaky_store.is_up = luck.random() < (0.95 if deployment.flaky_store.is_up else 0.2)
        deployment.flaky_store.replies_to_lose = int(luck.random() < 0.1)
        if luck.random() < 0.1:
            luck.choice(deployment.processes).crash_after(luck.randrange(12))
        for process in list(deployment.processes):
            try:
                process.worker.step()
                process.broker.deliver(luck.choice([None, None, 1]))
                process.background.run(luck.choice([None, 0]))
            except Crash:
                deployment.kill(process)
                deployment.start()
    deployment.flaky_store.is_up = True
    restart(deployment)
    for _ in range(30):  # Only one shard has traffic now, so the others must give up their shares.
        for _ in range(20):
            deployment.request(0)
        deployment.run(1)
    deployment.run()

    counts = served(deployment)
    assert (counts["A"], counts["B"] + counts["C"]) == (100, 150)
    assert stored(deployment, "spend_micros") == {"A": 900, "B": counts["B"], "C": counts["C"]}


def test_without_the_database_a_limited_ad_stops_at_its_workers_share():
    deployment = deployment_of(cpm("A", 1000, max_impressions=100), {"ad_id": "house"}, workers=2)
    deployment.run(8)
    deployment.flaky_store.is_up = False
    for _ in range(200):
        deployment.request(0)

    deployment.run()

    assert served(deployment) == {"A": 50, "house": 150}


@pytest.mark.parametrize("checkpointed", [False, True])
def test_price_and_cap_survive_a_crash(checkpointed):
    ad = cpc("A", 700, campaign_id="c", frequency_cap=1, frequency_window_s=86_400)
    deployment = deployment_of(ad, window_s=60)
    deployment.run()
    deployment.flaky_store.is_up = checkpointed
    first = deployment.request(user_id="u")
    deployment.run()
    deployment.put_ad(**{**ad, "bid_micros": 5})
    deployment.flaky_store.is_up = True
    restart(deployment)
    deployment.click(first["request_id"])
    deployment.run()
    for _ in range(2):
        deployment.clock.elapsed += HOUR
        deployment.request(user_id="u")
        deployment.run()
        restart(deployment)

    decided = [
        (d["ad_id"], d["campaign_id"], d["bid_micros"], d["held_back"]) for [d] in deployment.decisions().values()
    ]
    assert decided == [("A", "c", 700, ""), (None, None, None, "0"), (None, None, None, "0")]
    assert stored(deployment, "spend_micros") == {"A": 700}


def test_renders_count_once_in_any_order_through_restarts():
    deployment = deployment_of(cpm("A", 2000, max_impressions=6), workers=2, renders=True, window_s=60)
    deployment.run(8)
    render(deployment, "r0")
    deployment.send_unusable("renders", b"junk")
    deployment.run()
    restart(deployment)
    for number in range(6):
        deployment.request(number % 2)
    deployment.run()
    for request_id in ("r1", "r1", "r0"):
        render(deployment, request_id)
    deployment.click("r2")
    deployment.run()
    restart(deployment)
    assert stored(deployment, "spend_micros") == {"A": 6}

    deployment.run(140, step_ms=1000)
    restart(deployment)
    for number in range(12):
        deployment.request(number % 2)
        deployment.run(1)

    assert served(deployment)["A"] == 6 + 3
    assert stored(deployment, "impressions") == {"A": 3}
    assert deployment.store.status()["totals"]["dead_letters"] == 1


def test_bad_rule_on_the_topic_is_a_dead_letter_and_the_last_good_version_stays():
    deployment = deployment_of(cpm("A", 1000), cpm("A", -1))
    deployment.request()
    deployment.run()

    [[decision]] = deployment.decisions().values()
    [(*_, headers)] = deployment.cluster.topics["dead-letters"].logs[0]
    assert (decision["ad_id"], decision["bid_micros"]) == ("A", 1000)
    assert "bid_micros" in headers["reason"]


def test_pause_reaches_every_worker_within_a_second():
    deployment = deployment_of(cpm("A", 1000, max_impressions=100), workers=2)
    deployment.run(8)
    deployment.put_ad(**cpm("A", 1000, max_impressions=100, active=False))
    deployment.request(0), deployment.request(1)

    deployment.run(1)

    assert served(deployment) == {None: 2}


def test_market_keeps_every_rule_across_midnight_and_crashes():
    start = MIDNIGHT - 2 * HOUR
    market = Market(seed=1, daily_requests=100_000, start=start)
    workers = Workers(market.ads, 1, start, crash_every_ms=HOUR // 2)

    result = play(market, workers, start, start + 4 * HOUR, tick_ms=120_000)

    assert workers.crashes > 2
    check_books(result, workers.deployment.store.status())
    for account, budget in big_budgets(market, "daily_budget_micros").items():
        assert result.spend[account][2] + result.spend[account][3] < budget / 5


@pytest.mark.parametrize("before", [{}, {"max_impressions": 1000}])
def test_new_or_lowered_limit_counts_what_other_workers_have_not_stored(before):
    deployment = deployment_of(cpm("A", 1000, **before), workers=2, checkpoint_s=60)
    deployment.run(8)
    slow, quick = deployment.processes
    for _ in range(40):
        deployment.request(*slow.worker.shards())
    slow.step()
    deployment.put_ad(**cpm("A", 1000, max_impressions=50))
    for _ in range(8):
        deployment.clock.elapsed += 250
        for _ in range(20):
            deployment.request(*quick.worker.shards())
        quick.step()
    for number in range(200):
        deployment.request(number % 2)
        if number % 20 == 0:
            deployment.run(1)

    assert served(deployment)["A"] == 50


def test_new_limit_reaches_a_busy_worker_within_a_second_while_another_is_idle():
    deployment = deployment_of(cpm("A", 1000, max_impressions=1000), workers=2, checkpoint_s=60)
    deployment.run(8)
    deployment.put_ad(**cpm("B", 1000, max_impressions=1000))
    deployment.run(1, step_ms=50)
    deployment.request(0, candidates=["B"])
    deployment.run(1)

    assert served(deployment) == {"B": 1}


def test_frozen_worker_wakes_without_the_lease_that_was_given_away():
    deployment = deployment_of(cpm("A", 1000, max_impressions=100), workers=2)
    deployment.run(8)
    frozen = deployment.processes[0]
    [its_shard] = frozen.worker.shards()
    deployment.kill(frozen)
    deployment.run(8)
    for _ in range(150):
        deployment.request(1 - its_shard)
    deployment.run()
    assert served(deployment)["A"] == 100

    frozen.broker.deaf_polls = 100
    for _ in range(30):
        deployment.request(its_shard)
    for _ in range(4):  # It cannot reach the database, which would tell it that it is fenced.
        deployment.clock.elapsed += 250
        frozen.worker.step()
        frozen.broker.deliver()

    assert served(deployment) == {"A": 100, None: 80}


def test_stored_evidence_forgets_old_days():
    deployment = deployment_of(cpm("A", 1000, daily_budget_micros=10**6), window_s=60)
    for _ in range(100):
        deployment.clock.elapsed += 6 * HOUR
        for _ in range(3):
            deployment.request()
            deployment.run(1)

    base = deployment.store.read_evidence().parts[0]
    assert 3 <= sum(path.startswith("limits@day") for path in base) / 2 <= 10

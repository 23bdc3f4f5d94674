"""Workers free the state of long-removed ads, while the database keeps their counts, spend and limits."""

from collections import Counter

import pytest

from stream_bandit.store import evidence_log
from tests.rules.helpers import DAY, cpc, cpm
from tests.rules.test_workers import deployment_of, served, stored


def remove(world, ad_id):
    world.cluster.append("catalog", 0, None, ad_id.encode())


def ask(world, count, **fields):
    before = served(world)
    for number in range(count):
        world.request(number % 2, **fields)
    world.run(6)
    return served(world) - before


def pass_days(world, days):
    for _ in range(days):
        world.clock.elapsed += DAY
        for _ in range(3):
            world.request(0)
            world.request(1)
            world.run(10, step_ms=2000)


def ads_in_memory(world):
    return [len(process.worker.metrics().impressions_by_ad()[0]) for process in world.processes]


@pytest.mark.parametrize("campaign_id", [None, "spring"])
def test_a_freed_ad_keeps_its_counts_in_the_database_and_its_budget_when_it_returns(campaign_id, monkeypatch):
    monkeypatch.setattr(evidence_log, "CHANGES_PER_BASE", 8)
    ad = cpm("banner", 2_000_000, total_budget_micros=40_000, campaign_id=campaign_id)
    world = deployment_of(ad, {"ad_id": "house"}, workers=2)
    world.run()
    assert ask(world, 12) == {"banner": 12}
    remove(world, "banner")

    pass_days(world, 20)
    assert ads_in_memory(world) == [2, 2]
    world.kill(world.processes[0])
    world.start()
    pass_days(world, 16)

    assert ads_in_memory(world) == [1, 1]
    assert len(world.store.read_evidence().total().context.keys) == 1
    assert (stored(world, "impressions")["banner"], stored(world, "spend_micros")["banner"]) == (12, 24_000)

    world.put_ad(**ad)
    world.run()
    assert sum((ask(world, 10) for _ in range(4)), Counter())["banner"] == 8
    assert stored(world, "spend_micros")["banner"] == 40_000
    world.check()


def test_a_rollback_does_not_bring_back_an_ad_that_was_freed_since(monkeypatch):
    monkeypatch.setattr(evidence_log, "CHANGES_PER_BASE", 4)
    world = deployment_of({"ad_id": "old"})
    world.run()
    ask(world, 20)
    world.put_ad("house")
    remove(world, "old")
    pass_days(world, 31)
    assert ads_in_memory(world) == [2]
    before_freeing = world.clock.now_ms()
    pass_days(world, 4)
    assert ads_in_memory(world) == [1]

    world.store.roll_back(before_freeing, world.clock.now_ms())

    assert len(world.store.read_evidence().total().ads.keys) == 1


def test_a_retry_keeps_a_removed_ads_campaign_and_bid_through_a_restart():
    world = deployment_of(cpc("shoes", 400_000, campaign_id="spring"), {"ad_id": "house"})
    world.run()
    request = world.request()
    world.run()
    remove(world, "shoes")
    world.run()
    world.kill(world.processes[0])
    world.start()

    world.request(**request)
    world.run()

    _, [retry] = world.decisions().values()
    fields = ("ad_id", "reason", "campaign_id", "pricing", "bid_micros")
    assert [retry[name] for name in fields] == ["shoes", "retry", "spring", "cpc", 400_000]

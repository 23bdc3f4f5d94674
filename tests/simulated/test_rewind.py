"""The database goes back in time under running workers, with Kafka in memory."""

import random
from collections import Counter

import numpy as np
import pytest

from stream_bandit.evidence import CLICKS, TRIES
from stream_bandit.kafka.broker import BrokerUnavailable
from stream_bandit.store.database import Database
from tests.alarms import alarms, raised_and_cleared, still_raised
from tests.simulated.deployment import Deployment

LIMIT = 100


def serving(workers=2, **settings):
    """Worker n serves shard n. Each impression of the ad "limited" costs one micro."""
    world = Deployment(ads=["house"], **settings)
    world.put_ad("limited", pricing="cpm", bid_micros=1000, max_impressions=LIMIT)
    for _ in range(workers):
        world.start()
    world.run(8)
    return world


def serve(world, shard, count, ad_id="limited"):
    """Send requests for one ad, ten a second, and click on every tenth."""
    for _ in range(count // 10):
        records = [world.request(shard, candidates=[ad_id]) for _ in range(10)]
        world.click(records[0]["request_id"])
        world.run(1)


def served(world):
    return Counter(first["ad_id"] for first, *_ in world.decisions().values())


def check(world):
    world.run(8)
    world.check()
    spend = {ad["ad_id"]: ad["spend_micros"] for ad in world.store.status()["ads"]}
    assert spend["limited"] == served(world)["limited"] <= LIMIT


@pytest.mark.parametrize("traffic_goes_on", [False, True])
def test_lost_checkpoints_are_rebuilt_from_kafka(logs, traffic_goes_on):
    world = serving()
    backup = world.back_up()
    serve(world, 0, 30)
    serve(world, 1, 30)
    world.run()

    world.restore(backup)
    if traffic_goes_on:
        serve(world, 0, 300)

    check(world)
    assert served(world)["limited"] == (LIMIT if traffic_goes_on else 60)
    assert {len(decisions) for decisions in world.decisions().values()} == {1}
    assert alarms(logs).count("+database_rewound") == 2
    assert not still_raised(logs) - {"nothing_eligible"}  # Requests go on asking for the ad that is used up.


@pytest.mark.parametrize("other_is", ["frozen", "dead"])
def test_a_worker_that_lost_nothing_is_not_granted_what_another_spent(logs, other_is):
    world = serving()
    intact, spender = world.processes
    world.processes = [intact]
    serve(world, 0, 60)
    world.run()
    world.processes = [spender]
    world.run()
    backup = world.back_up()  # Half of the limit is spent, and only a part of the rest is leased.
    serve(world, 1, 100)
    assert served(world)["limited"] > 90

    world.restore(backup)
    world.processes = [intact]
    serve(world, 0, 100)
    assert "+database_rewound" not in alarms(logs)
    assert served(world)["limited"] <= LIMIT

    world.processes.append(spender)
    if other_is == "dead":
        world.kill(spender)
    serve(world, 0, 100)
    check(world)
    assert raised_and_cleared(logs, "database_rewound")


def test_a_former_owner_whose_claim_is_restored_does_not_hide_what_its_successor_spent():
    world = serving()
    other, former = world.processes
    backup = world.back_up()
    world.kill(former)
    successor = world.start()
    world.run()
    serve(world, 1, 100)
    assert served(world)["limited"] > 60

    def unreachable():
        raise BrokerUnavailable("Kafka does not answer.")

    world.restore(backup)
    former.broker.deaf_polls, former.broker.fetch_offsets, former.broker.fetch_size = 1000, unreachable, lambda *_: 0
    world.processes = [other, former]
    serve(world, 0, 100)

    world.processes = [other, successor]
    check(world)


def test_an_epoch_that_is_issued_twice_fences_its_first_holder(logs):
    world = serving(workers=0, shards=1)
    backup = world.back_up()
    first = world.start()
    serve(world, 0, 30, "house")
    world.kill(first)

    world.restore(backup)
    world.start()
    serve(world, 0, 30, "house")
    first.broker.deaf_polls = 100
    world.processes.append(first)

    check(world)
    assert any("Another worker has claimed" in entry.get("cause", "") for entry in logs)


def test_a_worker_that_starts_on_a_restored_database_says_so_and_passes_no_limit(logs):
    world = serving()
    backup = world.back_up()
    serve(world, 0, 40)
    serve(world, 1, 40)
    world.run()
    for process in list(world.processes):
        world.kill(process)

    world.restore(backup)
    world.start()
    serve(world, 0, 100)

    check(world)
    assert served(world)["limited"] == LIMIT
    assert raised_and_cleared(logs, "database_rewound")


def test_a_fresh_worker_rebuilds_a_shard_whose_row_was_lost():
    world = serving(workers=1, shards=1)
    backup = world.back_up()
    world.start()
    for role in ("decisions", "requests"):
        world.cluster.topics[role].add_partition()
    world.run(8)
    serve(world, 1, 60)
    world.run()

    world.restore(backup)
    world.processes.pop(1)
    serve(world, 0, 100)
    world.run(90, 1000)  # The other worker stops holding the clicks that are not its own.
    world.cluster.expel(world.cluster.members[1])
    world.start()

    check(world)


def test_a_worker_drops_lost_evidence_whose_number_was_used_again(logs):
    world = Deployment(window_s=1)
    world.start()
    idle = world.start()
    world.run(8)
    backup = world.back_up()
    serve(world, 0, 20, "a")
    world.run(10)

    world.restore(backup)
    world.processes.remove(idle)
    logs.clear()
    serve(world, 0, 200, "b")
    assert alarms(logs).count("+database_rewound") == 1
    world.processes.append(idle)
    world.run(10)

    assert alarms(logs).count("+database_rewound") == 2
    assert world.store.read_evidence().total().ads.sums[:, [TRIES, CLICKS]].sum(axis=0).tolist() == [220, 22]


@pytest.mark.parametrize("command", ["rollback", "warm start"])
def test_a_lost_rollback_or_warm_start_raises_an_alarm_until_it_is_made_again(logs, command):
    world = serving()
    serve(world, 0, 20, "house")
    before = world.clock.now_ms()
    serve(world, 0, 20, "house")
    backup = world.back_up()

    def change_the_model():
        if command == "rollback":
            world.store.roll_back(before, world.clock.now_ms())
        else:
            world.store.add_evidence(
                {"ads/keys": world.store.read_evidence().total().ads.keys, "ads/sums": np.array([[9.0, 1, 9]])}
            )
        world.run()

    change_the_model()
    world.restore(backup)
    world.run(20)

    assert still_raised(logs) == {"model_change_lost"}
    assert any(f"lost the {command} made at" in entry.get("detail", "") for entry in logs)
    change_the_model()
    assert raised_and_cleared(logs, "model_change_lost")
    check(world)


def test_a_restart_that_loses_nothing_rebuilds_nothing_and_limits_still_fill(logs):
    world = serving()
    serve(world, 0, 20)
    world.store.roll_back(world.clock.now_ms() - 1000, world.clock.now_ms())
    world.run()

    world.restore(world.back_up())
    serve(world, 0, 300)

    check(world)
    assert served(world)["limited"] == LIMIT
    assert not {"+database_rewound", "+rebuilding_state", "+model_change_lost"} & set(alarms(logs))


def run_with_a_limit(seed):
    """Workers stall for seconds at a time while the database keeps losing commits."""
    world, luck = serving(workers=3, shards=3), random.Random(seed)
    workers, backup = list(world.processes), world.back_up()
    for _ in range(25):
        world.processes = [worker for worker in workers if luck.random() < 0.7]
        serve(world, luck.randrange(3), luck.choice([10, 20]))
        if luck.random() < 0.15:
            backup = world.back_up()
        elif luck.random() < 0.3:
            world.restore(backup)
    world.processes = workers
    check(world)


@pytest.mark.parametrize("seed", range(10))
def test_no_limit_is_passed_however_commits_are_lost(seed):
    run_with_a_limit(seed)


def test_those_runs_catch_leases_that_outlive_their_server(monkeypatch):
    monkeypatch.setattr(Database, "identity", lambda *_: "always the same")

    with pytest.raises(AssertionError, match=f"<= {LIMIT}"):
        for seed in range(10):
            run_with_a_limit(seed)

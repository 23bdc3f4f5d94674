"""One behaviour of the worker at a time, where a test needs exact control of the order of events."""

import json
import threading
from itertools import pairwise

import pytest

from stream_bandit import StreamBanditError, limits
from stream_bandit.store import evidence_log
from tests.alarms import raised_and_cleared, still_raised
from tests.client import SCHEMAS, Schema
from tests.simulated.broker import Topic
from tests.simulated.deployment import Deployment
from tests.wire.registry_server import RegistryServer


def serving(workers=1, **settings):
    world = Deployment(**settings)
    for _ in range(workers):
        world.start()
    world.run()
    return world


def send(world, count, shard=0):
    return [world.request(shard)["request_id"] for _ in range(count)]


def restart(world, **changes):
    world.kill(world.processes[0])
    world.start(**changes)
    world.run()


def events(logs, name):
    return [entry for entry in logs if entry["event"] == name]


def test_a_woken_worker_cannot_overwrite_its_successor(logs):
    world = serving(shards=1)
    [stalled] = world.processes
    send(world, 100)
    world.run()
    send(world, 20)
    stalled.worker.step()
    world.kill(stalled)
    world.start()
    send(world, 30)
    world.run()

    stalled.broker.deaf_polls = 100
    world.processes.append(stalled)
    world.run(8)

    world.check()
    assert world.stored()[0]["requests"] == 150
    assert "claimed" in events(logs, "shards_lost")[0]["cause"]
    assert stalled.broker in world.cluster.members


def test_the_first_decision_in_the_log_counts_even_if_a_former_owner_wrote_it(logs):
    world = serving(shards=1, policy="fixed:ad=a", floor=0)
    [former] = world.processes
    send(world, 10)
    former.worker.step()
    world.kill(former)
    owner = world.start(policy="fixed:ad=b")
    owner.broker.fetch_size = lambda role, _: 0 if role == "requests" else 100
    world.run()

    former.broker.deliver()
    del owner.broker.fetch_size
    world.run(8)

    assert [[d["ad_id"] for d in decisions] for decisions in world.decisions().values()] == [["a", "b"]] * 10
    assert world.stored()[1] == {"a": (10, 0)}
    assert events(logs, "rebuilding")


def test_no_checkpoint_passes_an_undelivered_decision():
    world = serving()
    [process] = world.processes
    send(world, 5)
    for _ in range(20):
        world.clock.elapsed += 500
        process.worker.step()
        process.background.run()

    assert world.stored()[0]["requests"] == 0
    world.run()
    world.check()


def test_owned_shards_are_served_while_the_database_is_down():
    world = serving()
    world.flaky_store.is_up = False
    for _ in range(3):
        world.click(send(world, 10)[0])
        world.run()
    assert len(world.decisions()) == 30

    world.flaky_store.is_up = True
    world.run()
    world.check()


def test_a_checkpoint_whose_reply_was_lost_counts_once():
    world = serving()
    world.flaky_store.replies_to_lose = 2
    world.click(send(world, 10)[0])
    world.run(8)

    assert world.flaky_store.replies_to_lose == 0
    world.check()


def test_clicks_read_long_after_the_window_are_still_rewarded():
    world = serving(window_s=10)
    [process] = world.processes
    process.broker.fetch_size = lambda role, _: 0 if role == "clicks" else 100
    world.click(send(world, 1)[0])
    for _ in range(10):
        send(world, 6)
        world.run(60, 2000)

    del process.broker.fetch_size
    world.run()

    world.check()
    assert world.stored()[0]["clicks"] == 1


def test_a_click_that_waits_for_its_request_survives_a_crash():
    world = serving()
    world.click(send(world, 1)[0])
    world.click("early")
    world.run()

    restart(world)
    world.request(request_id="early")
    world.run()

    world.check()
    assert (world.stored()[0]["clicks"], world.stored()[0]["duplicate_clicks"]) == (2, 0)


def test_a_retry_after_a_crash_of_a_request_that_got_no_ad_counts_once():
    world = serving()
    record = world.request(candidates=[])
    world.run()

    restart(world)
    world.request(**record)
    world.run()

    totals = world.store.status()["totals"]
    assert (totals["requests"], totals["retries"], totals["no_eligible_ad"]) == (1, 1, 1)


def test_a_retry_after_a_crash_gets_the_same_ad_even_if_it_was_removed():
    world = serving(ads="a")
    record = world.request()
    world.run()
    world.cluster.append("catalog", 0, None, b"a")
    world.put_ad("b")
    world.run()

    restart(world)
    world.request(**record)
    world.click(record["request_id"])
    world.run()

    assert [(d["ad_id"], d["reason"]) for [d] in world.decisions().values()] == [("a", "policy"), ("a", "retry")]
    assert world.stored()[1] == {"a": (1, 1)}


def test_old_and_expired_requests_get_no_ad_and_teach_nothing():
    world = Deployment(deadline_s=10)
    world.request()
    world.clock.elapsed += 11_000
    world.request(expires_at=world.clock.now_ms() + 1)
    world.request(expires_at=world.clock.now_ms() + 60_000)
    world.start()
    world.run()

    answers = [(d["ad_id"] is None, d["reason"] == "stale") for [d] in world.decisions().values()]
    assert answers == [(True, True), (True, True), (False, False)]
    world.check()


@pytest.mark.parametrize("role", ["requests", "clicks"])
def test_offsets_lost_to_retention_stop_the_worker_until_it_is_told_to_skip(role):
    world = serving(shards=1)
    produce = (lambda: world.request()) if role == "requests" else (lambda: world.click("unknown"))
    for _ in range(100):
        produce()
    world.run()
    world.kill(world.processes[0])
    for _ in range(200):
        produce()
    world.cluster.topics[role].starts[0] = 250

    world.start()
    with pytest.raises(StreamBanditError, match=rf"ads\.{role}\[0\].*offset 100.*starts at 250, so 150 offsets"):
        world.run()
    restart(world, skip_lost_offsets=True)

    assert world.store.status()["totals"]["requests" if role == "requests" else "orphan_clicks"] == 150


def test_a_recreated_topic_is_noticed_even_when_it_has_grown_past_the_old_offset():
    world = serving(shards=1)
    send(world, 5)
    world.run()
    world.kill(world.processes[0])
    world.cluster.topics["requests"] = Topic(1)
    send(world, 20)

    world.start()
    with pytest.raises(StreamBanditError, match="deleted and created again"):
        world.run()
    restart(world, skip_lost_offsets=True)
    restart(world)

    assert world.stored()[0]["requests"] == len(world.cluster.topics["decisions"].logs[0]) == 25


def test_retention_of_the_catalog_topic_removes_no_ad():
    world = serving()
    world.cluster.topics["catalog"].starts[0] = 3

    restart(world)
    send(world, 100)
    world.run()

    assert world.stored()[1].keys() == set("abc")


def test_a_full_catalog_refuses_new_ads_but_takes_changes(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ADS", 3)
    world = serving()
    world.put_ad("d")
    world.put_ad("a", active=False)
    world.run()

    [(key, _, _, headers)] = world.cluster.topics["dead-letters"].logs[0]
    assert (key, "at most 3 ads" in headers["reason"]) == (b"d", True)
    assert world.store.catalog()[0]["a"] == {"ad_id": "a", "active": False}


def teach_that_b_is_best(world, rounds):
    clicked = set()
    for _ in range(rounds):
        send(world, 20)
        world.run(1)
        for [decision] in world.decisions().values():
            if decision["ad_id"] == "b" and decision["request_id"] not in clicked:
                clicked.add(decision["request_id"])
                world.click(decision["request_id"])
    world.run()


def share_of_b(world, shard):
    ids = set(send(world, 100, shard))
    world.run(1)
    return sum(d["ad_id"] == "b" for [d] in world.decisions().values() if d["request_id"] in ids) / 100


@pytest.mark.parametrize("misses_changes", [False, True])
def test_a_worker_uses_what_another_learned(monkeypatch, misses_changes):
    monkeypatch.setattr(evidence_log, "CHANGES_PER_BASE", 4)
    world = serving(workers=2, window_s=5)
    other = world.processes.pop() if misses_changes else None

    teach_that_b_is_best(world, 12)
    world.processes += [other] if other else []
    world.run()

    assert share_of_b(world, shard=1) > 0.9


def test_a_change_of_policy_keeps_the_evidence_and_the_open_impressions():
    world = serving(policy="random")
    teach_that_b_is_best(world, 12)
    [open_id] = send(world, 1)
    world.run()

    restart(world, policy="thompson")
    world.click(open_id)

    assert share_of_b(world, shard=0) > 0.9
    world.run()
    world.check()


def test_open_impressions_keep_their_window_when_it_is_shortened():
    world = serving(window_s=1800)
    [before] = send(world, 1)
    world.run()
    restart(world, window_s=10)
    after = send(world, 6)[0]
    world.run(600, 20_000)
    restart(world, window_s=10)

    world.click(before)
    world.click(after)
    world.run()

    totals = world.store.status()["totals"]
    assert (totals["clicks"], totals["late_clicks"]) == (1, 1)


def test_an_ad_paused_while_the_worker_waits_for_requests_is_not_served():
    world = serving(ads="a")
    [process] = world.processes

    def pause_and_ask(role, partition):
        if role == "requests" and not world.requests:
            world.put_ad("a", active=False)
            world.request(1)
        return 1000

    process.broker.fetch_size = pause_and_ask
    world.run()

    assert [decision["reason"] for [decision] in world.decisions().values()] == ["no_eligible_ad"]


def test_replayed_impressions_keep_the_window_that_they_were_served_under():
    world = serving(window_s=1800)
    world.flaky_store.is_up = False
    [request_id] = send(world, 1)
    world.run()
    world.flaky_store.is_up = True
    restart(world, window_s=10)
    world.run(600, 20_000)

    world.click(request_id)
    world.run()

    assert world.stored()[0]["clicks"] == 1


def recovering_slowly():
    """A deployment whose only worker has begun to replay 100 decisions, each of which takes 5 s."""
    world = serving()
    world.flaky_store.is_up = False
    world.click(send(world, 50, shard=0)[0])
    world.click(send(world, 50, shard=1)[0])
    world.run()
    world.kill(world.processes[0])
    world.flaky_store.is_up = True

    def fetch_slowly(role, _):
        world.clock.elapsed += 5000 * (role == "decisions")
        return 1

    world.start().broker.fetch_size = fetch_slowly
    world.run(3)
    return world


def test_a_long_recovery_polls_the_group_and_stays_alive_throughout(logs):
    world = recovering_slowly()
    [process] = world.processes
    polled_at, poll = [], process.broker.poll
    process.broker.poll = lambda timeout_s: (polled_at.append(world.clock.elapsed), poll(timeout_s))

    while not process.worker.shards():
        assert process.worker.monitor.why_not_alive() is None
        assert process.worker.monitor.why_not_ready() is not None
        process.step()
    world.run()

    assert polled_at[-1] - polled_at[0] > 300_000
    assert max(later - earlier for earlier, later in pairwise(polled_at)) < 11_000
    assert raised_and_cleared(logs, "recovery_slow")
    world.check()


def test_a_worker_stops_in_the_middle_of_a_recovery_when_told_to():
    world = recovering_slowly()
    process, stop, began = world.processes.pop(), threading.Event(), world.clock.elapsed
    process.broker.on_call = stop.set

    process.worker.run(stop)

    assert world.clock.elapsed - began < 11_000
    world.start()
    world.run()
    world.check()


def test_a_shard_that_is_revoked_in_the_middle_of_a_recovery_is_handed_over():
    world = recovering_slowly()

    world.start()
    world.run(30)

    assert [len(process.worker.shards()) for process in world.processes] == [1, 1]
    world.check()


@pytest.mark.parametrize(("role", "kind"), [("clicks", "click"), ("catalog", "ad")])
def test_a_feed_that_waits_for_the_registry_lags_and_holds_up_no_request(logs, role, kind):
    with RegistryServer() as registry:
        world = serving(window_s=10, registry=registry.url, registry_config={"max.retries": "0"})
        definition = json.loads((SCHEMAS / f"{kind}.avsc").read_text())
        schema = Schema(definition, registry.add(f"ads.{role}-value", definition))
        [clicked] = send(world, 1)
        record = {"request_id": clicked, "time": world.clock.now_ms()} if role == "clicks" else {"ad_id": "new"}
        registry.failure = (503, b"unavailable")
        world.cluster.append(role, 0, schema.encode(**record))
        for _ in range(10):  # far longer than the window
            send(world, 6)
            world.run(60, 2000)
        assert world.stored()[0]["requests"] == 61
        assert "registry_unavailable" in still_raised(logs)

        registry.failure = None
        world.run(120, 2000)

    assert world.stored()[0]["clicks"] == 1 if role == "clicks" else "new" in world.store.catalog()[0]
    assert raised_and_cleared(logs, "registry_unavailable")


def test_rebuilds_back_off_while_kafka_refuses_decisions(logs):
    world = serving()
    world.cluster.refusing["decisions"] = "Topic authorization failed"
    send(world, 5)
    world.run(60)
    assert 5 < len(events(logs, "rebuilding")) < 15

    world.cluster.refusing.clear()
    world.run(12)

    world.check()
    assert raised_and_cleared(logs, "decisions_refused")
    assert raised_and_cleared(logs, "rebuilding_state")

"""Each alarm, raised by its real condition and cleared by its end."""

from dataclasses import replace

import pytest

from stream_bandit.service.monitoring.alarms import PARTS
from tests.alarms import alarms, raised_and_cleared
from tests.client import wait
from tests.operations.site import Site, events


def test_an_hour_of_healthy_traffic_raises_nothing(logs):
    site = Site(window_s=120, checkpoint_s=10, rates={"a": 0.02, "b": 0.15, "c": 0.05})
    site.mean_delay_s = 40  # so one click in twenty is late

    for seconds, per_s in [(300, 3), (200, 40), (600, 0), (900, 0.2), (200, 20), (5, 200), (495, 0), (900, 2)]:
        site.play(seconds, per_s)
        site.click("from a crawler")
        site.send_unusable("requests", b"junk")

    assert len(events(logs, "summary")) >= 360
    assert site.store.status()["totals"]["late_clicks"] > 50
    assert alarms(logs) == []
    assert events(logs, "learning_paused") == []


def test_clicks_of_a_worker_that_died_are_not_taken_for_orphans(logs):
    site = Site(workers=2)
    site.play(40)
    dying = site.processes.pop()
    site.play(4, per_s=20)
    site.cluster.expel(dying.broker)
    site.play(50)

    assert sum(summary["clicks"]["orphan"] for summary in events(logs, "summary")) == 0
    assert alarms(logs) == []


def test_clicks_stopped(logs):
    site = Site()
    site.play(30)
    site.track = lambda *_, **__: None
    site.play(100)
    assert alarms(logs) == ["+clicks_stopped"]
    assert {"cause", "fix"} <= events(logs, "alarm_raised")[0].keys()

    site.track = site.click
    site.play(30)
    assert alarms(logs) == ["+clicks_stopped", "-clicks_stopped"]


@pytest.mark.parametrize("fault", ["silence", "wrong ids"])
def test_renders_stopped(logs, fault):
    site = Site(renders=True)
    site.play(1, per_s=400)
    site.play(90, per_s=0)
    site.play(20)
    assert alarms(logs) == []

    site.display = lambda request_id: fault == "wrong ids" and site.render(f"not {request_id}")
    site.play(110)
    assert alarms(logs) == ["+renders_stopped"]

    site.display = site.render
    site.play(20)
    assert alarms(logs) == ["+renders_stopped", "-renders_stopped"]


def test_a_click_topic_that_is_read_late_is_not_silence(logs):
    site = Site()
    site.play(30)
    site.processes[0].broker.fetch_size = lambda role, _: 0 if role == "clicks" else 1000
    site.play(100)

    assert events(logs, "summary")[-1]["lag"]["clicks"] > 100
    assert events(logs, "learning_paused") == []


@pytest.mark.parametrize("fault", ["request_id", "ad_id"])
def test_clicks_unmatched(logs, fault):
    site = Site(workers=2)
    site.track = lambda request_id, **fields: site.click(**{"request_id": request_id, **fields, fault: "session-7"})
    site.play(90)
    assert alarms(logs) == ["+clicks_unmatched"]

    site.track = site.click
    site.play(80)
    assert alarms(logs) == ["+clicks_unmatched", "-clicks_unmatched"]


def test_clicks_late(logs):
    site = Site(window_s=10)
    site.mean_delay_s = 20
    site.play(100)
    assert alarms(logs) == ["+clicks_late"]

    site.mean_delay_s = 1
    site.play(400)
    assert alarms(logs) == ["+clicks_late", "-clicks_late"]


@pytest.mark.parametrize("per_step", [0, 2])
def test_falling_behind(logs, per_step):
    site = Site()
    [process] = site.processes
    process.broker.fetch_size = lambda role, _: per_step if role == "requests" else 1000
    site.play(40)
    assert alarms(logs) == ["+falling_behind"]

    del process.broker.fetch_size
    site.play(30)
    expected = ["falling_behind", "requests_stale"] if per_step else ["falling_behind"]
    assert alarms(logs) == [sign + name for sign in "+-" for name in expected]


def test_checkpoints_failing(logs):
    site = Site()
    site.flaky_store.is_up = False
    site.play(40)
    assert alarms(logs) == ["+database_unavailable", "+checkpoints_failing"]

    site.flaky_store.is_up = True
    site.play(20)
    assert alarms(logs)[2:] == ["-database_unavailable", "-checkpoints_failing"]


def test_dead_letters_rising(logs):
    site = Site()
    for _ in range(30):
        site.send_unusable("requests", b"{}")
        site.send_unusable("requests", b"{}")
        site.play(1)
    assert alarms(logs) == ["+dead_letters_rising"]
    assert len(events(logs, "dead_letter")) <= 4

    site.play(30)
    assert alarms(logs) == ["+dead_letters_rising", "-dead_letters_rising"]


@pytest.mark.parametrize("role", ["clicks", "renders"])
def test_a_tenth_of_a_topic_s_events_are_unreadable(logs, role):
    site = Site(renders=role == "renders", rates={"a": 0.05})
    for _ in range(30):
        site.send_unusable(role, b"{}")
        site.play(1, per_s=200 if role == "clicks" else 10)
    assert f"+{role}_unreadable" in alarms(logs)
    assert ("+dead_letters_rising" in alarms(logs)) == (role == "renders")

    site.play(50, per_s=200 if role == "clicks" else 10)
    assert raised_and_cleared(logs, f"{role}_unreadable")


def test_a_reply_that_has_no_partition_to_go_to(logs):
    site = Site()
    site.play(5, reply_partition=0)
    site.play(40)

    assert alarms(logs) == ["+replies_misaddressed", "-replies_misaddressed"]


def test_nothing_eligible(logs):
    site = Site()
    for ad_id in site.rates:
        site.put_ad(ad_id, active=False)
    site.play(30)
    assert alarms(logs) == ["+nothing_eligible"]

    site.put_ad("a")
    site.play(20)
    assert alarms(logs) == ["+nothing_eligible", "-nothing_eligible"]


def test_an_outage_shorter_than_a_summary_period_is_logged_summarised_and_counted(logs):
    site = Site(summary_s=30)
    site.cluster.is_up = False
    site.run(2)
    site.cluster.is_up = True
    site.run(60)

    assert alarms(logs) == ["+kafka_unavailable", "-kafka_unavailable"]
    assert len(events(logs, "kafka_unavailable")) == len(events(logs, "kafka_recovered")) == 1
    assert [summary["alarms"] for summary in events(logs, "summary")] == [["kafka_unavailable"], []]
    [counter] = [metric for metric in site.processes[0].worker.monitor.collect() if "alarms_raised" in metric.name]
    assert {sample.labels["name"]: sample.value for sample in counter.samples if sample.value} == {
        "kafka_unavailable": 1
    }


@pytest.mark.parametrize("part", PARTS)
def test_every_part_has_an_alarm_that_gives_the_reported_cause(logs, part):
    site = Site(workers=0)
    monitor = site.start().worker.monitor
    monitor.failing(part, "Some reason.")
    site.clock.elapsed += 60_000
    monitor.working(part)
    site.run()

    assert raised_and_cleared(logs, PARTS[part].alarm)
    assert events(logs, "alarm_raised")[0]["detail"] == "Some reason."


def test_each_refused_write_is_counted():
    site = Site()
    monitor = site.processes[0].worker.monitor
    for part in ("replies", "replies", "dead-letters"):
        monitor.failing(part, "Too large.")
    site.run()

    [counter] = [metric for metric in monitor.collect() if "refused_writes" in metric.name]
    assert {s.labels["topic"]: s.value for s in counter.samples} == {"decisions": 0, "replies": 2, "dead-letters": 1}


def test_a_part_that_fails_now_and_then_raises_one_alarm_which_ends_by_itself(logs):
    site = Site()
    monitor = site.processes[0].worker.monitor
    for _ in range(5):
        monitor.working("replies")
        monitor.failing("replies", "Too large.")
        site.run(1)
    site.run(40)

    assert alarms(logs) == ["+replies_refused", "-replies_refused"]


@pytest.mark.parametrize("role", ["clicks", "renders", "catalog"])
def test_a_feed_with_one_partition_that_does_not_advance(logs, role):
    site = Site(renders=role == "renders")
    site.play(10)
    [process] = site.processes
    process.broker.fetch_size = lambda read, partition: 0 if (read, partition) == (role, 0) else 1000
    site.put_ad("d")
    site.play(50, per_s=3)
    assert alarms(logs) == []
    site.play(20, per_s=3)
    assert alarms(logs) == [f"+{role}_stalled"]
    assert list(events(logs, "alarm_raised")[0]["offsets"]) == [0]

    del process.broker.fetch_size
    site.play(10)
    assert alarms(logs) == [f"+{role}_stalled", f"-{role}_stalled"]


def test_requests_that_wait_behind_an_open_transaction(logs):
    site = Site()
    broker = site.processes[0].broker
    fetch_offsets = broker.fetch_offsets
    broker.fetch_offsets = lambda: (
        (found := fetch_offsets())
        | {"requests": replace(found["requests"], ends=[0, 0], high_watermarks=found["requests"].ends)}
    )
    broker.fetch_size = lambda role, _: 0 if role == "requests" else 1000
    site.play(70, per_s=1)
    assert alarms(logs) == ["+requests_stalled"]

    del broker.fetch_offsets, broker.fetch_size
    site.run(5)
    assert raised_and_cleared(logs, "requests_stalled")


def test_a_click_feed_that_moves_but_falls_ever_further_behind_raises_one_alarm(logs):
    site = Site(rates={"a": 0.5})
    site.processes[0].broker.fetch_size = lambda role, _: 1 if role == "clicks" else 1000
    site.play(250)

    assert alarms(logs) == ["+clicks_stalled"]


def test_a_worker_with_no_shards_while_requests_wait(logs):
    site = Site(workers=0)
    site.cluster.rebalance = lambda broker: None
    site.start()
    site.play(100, per_s=0)
    assert alarms(logs) == []

    site.play(60, per_s=2)
    assert alarms(logs) == ["+shards_unserved"]
    assert events(logs, "alarm_raised")[0]["shards"] == [0, 1]

    del site.cluster.rebalance
    site.run(15)
    assert raised_and_cleared(logs, "shards_unserved")


def test_the_shards_of_a_worker_that_hangs_in_the_group_are_named_by_another(logs):
    site = Site(workers=2)
    site.play(10)
    site.processes.pop()
    site.play(60)

    assert alarms(logs) == ["+shards_unserved"]
    assert events(logs, "alarm_raised")[0]["shards"] == [1]


def test_a_standby_raises_nothing_until_it_loses_the_database(logs):
    site = Site(workers=3)
    site.play(100)
    site.cluster.append_marker("requests", 0)
    site.play(100, per_s=0)
    assert [not process.worker.shards() for process in site.processes] == [False, False, True]
    assert alarms(logs) == []

    site.processes = site.processes[2:]
    site.flaky_store.is_up = False
    site.run(10)
    site.flaky_store.is_up = True
    site.run(10)
    assert alarms(logs) == ["+database_unavailable", "-database_unavailable"]


def test_a_fifth_of_requests_stale(logs):
    site = Site()

    def play(seconds):
        for _ in range(seconds):
            for _ in range(3):
                site.request(expires_at=site.clock.now_ms() - 1)
            site.play(1, per_s=12)

    play(8)
    site.play(30)
    assert alarms(logs) == []

    play(45)
    assert alarms(logs) == ["+requests_stale"]
    site.play(30)
    assert alarms(logs) == ["+requests_stale", "-requests_stale"]


def test_caps_full(logs, monkeypatch):
    site = Site()
    site.put_ad("a", frequency_cap=1000, frequency_window_s=3600)
    with monkeypatch.context() as patch:
        patch.setattr("stream_bandit.limits.MAX_FREQUENCY_LOG_ROWS", 1)
        site.play(20, user_id="ann")
    assert alarms(logs) == ["+caps_full"]

    site.play(20, user_id="ann")
    assert alarms(logs) == ["+caps_full", "-caps_full"]


def test_loop_stuck(logs):
    site = Site()
    monitor = site.processes[0].worker.monitor
    site.clock.elapsed += 20_000
    monitor.check_loop()
    assert alarms(logs) == []

    with monitor.watching_the_loop():
        site.clock.elapsed += 40_000
        wait(lambda: alarms(logs) == ["+loop_stuck"], "the watchdog")
    site.run()
    assert raised_and_cleared(logs, "loop_stuck")


def test_invalid_clicks_surging(logs):
    site = Site(rates={"a": 0.02, "b": 0.02})
    site.play(30, per_s=100)
    site.rates = {"a": 1, "b": 1}
    site.play(12, user_id="bot")
    site.rates = {"a": 0.3, "b": 0.3}

    site.play(70)

    assert alarms(logs) == ["+invalid_clicks_surging", "-invalid_clicks_surging"]
    assert site.store.totals()["invalid_clicks"] > 80


def test_goal_at_risk(logs):
    site = Site(summary_s=60)
    ends_at = site.clock.now_ms() + 2 * 3_600_000
    site.put_ad("a", impression_goal=100_000, ends_at=ends_at)
    site.play(420, per_s=1)
    site.put_ad("a", impression_goal=100, ends_at=ends_at)

    site.play(70, per_s=1)

    assert alarms(logs) == ["+goal_at_risk", "-goal_at_risk"]
    [goal] = events(logs, "alarm_raised")[0]["goals"]
    assert (goal["ad_id"], goal["impression_goal"], goal["ends_at"]) == ("a", 100_000, ends_at)
    assert 4000 < goal["forecast"] < 12_000

"""Kafka refuses the worker's writes, in memory."""

import pytest

from tests.alarms import raised_and_cleared, still_raised
from tests.operations.site import Site, alarms, events

DENIED = "Broker: Topic authorization failed"


def letters(site):
    return site.cluster.topics["dead-letters"].logs[0]


@pytest.mark.parametrize("role", ["catalog", "requests", "clicks"])
def test_a_refused_dead_letter_is_logged_and_counted_once_and_stops_nothing(logs, role):
    site = Site(workers=2)
    site.cluster.refusing["dead-letters"] = DENIED
    site.send_unusable(role, b"bad")
    site.play(5)
    site.run()
    for process in list(site.processes):
        site.kill(process)
    site.start()
    site.run()

    site.check()
    [refused] = events(logs, "dead_letter_refused")
    assert (refused["topic"], refused["partition"], refused["cause"]) == (f"ads.{role}", "0", DENIED)
    assert "+dead_letters_refused" in alarms(logs) and not events(logs, "rebuilding")


def test_a_letter_with_no_key_is_given_one_for_a_compacted_topic(logs):
    site = Site()
    site.cluster.compacted.add("dead-letters")
    site.send_unusable("clicks", b"bad")
    site.run()

    [(key, value, _, headers)] = letters(site)
    assert (key, value, headers["key_added"]) == (b"ads.clicks/0/0", b"bad", "true")
    assert alarms(logs) == []
    site.check()


def test_a_letter_that_is_too_large_keeps_its_place_and_cause():
    site = Site()
    site.cluster.max_message_bytes["dead-letters"] = 1000
    site.send_unusable("clicks", bytes(5000))
    site.run()

    [(_, value, _, headers)] = letters(site)
    assert (value, headers["offset"], headers["truncated_from"]) == (b"", "0", "5000")
    site.check()


def test_a_checkpoint_waits_for_the_second_try_of_a_letter():
    site = Site()
    [process] = site.processes
    site.cluster.compacted.add("dead-letters")
    site.send_unusable("clicks", b"bad")

    def run_with_nothing_delivered():
        for _ in range(20):
            site.clock.elapsed += 250
            process.worker.step()
            process.background.run()

    run_with_nothing_delivered()
    process.broker.deliver()
    run_with_nothing_delivered()

    assert (letters(site), site.stored()[0]["dead_letters"]) == ([], 0)
    site.run()
    assert (len(letters(site)), site.stored()[0]["dead_letters"]) == (1, 1)


def test_a_refused_reply_raises_an_alarm_and_its_decision_still_counts(logs):
    site = Site(replies=True)
    site.cluster.refusing["replies"] = DENIED
    site.request(reply_partition=0)
    site.run()
    assert still_raised(logs) == {"replies_refused"} and DENIED in events(logs, "alarm_raised")[0]["detail"]

    site.cluster.refusing.clear()
    site.request(reply_partition=0)
    site.run()

    assert raised_and_cleared(logs, "replies_refused")
    site.check()


def test_requests_are_answered_once_kafka_takes_decisions_again(logs):
    site = Site(deadline_s=0)
    site.cluster.refusing["decisions"] = DENIED
    site.play(20)
    assert "decisions_refused" in still_raised(logs) and DENIED in events(logs, "rebuilding")[0]["cause"]
    assert len(events(logs, "rebuilding")) <= 7  # Without a backoff there would be one every two steps.

    site.cluster.refusing.clear()
    site.run(15)

    assert raised_and_cleared(logs, "decisions_refused")
    site.check()

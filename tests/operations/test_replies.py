import stream_bandit
from tests.operations.site import Site, events


def replies(site, partition):
    return [
        (key, stream_bandit.decode("reply", value)) for key, value, *_ in site.cluster.topics["replies"].logs[partition]
    ]


def test_reply_goes_only_to_the_partition_that_was_asked_for(logs):
    site = Site(replies=True)
    site.cluster.topics["replies"].add_partition()
    site.run()
    for partition in (1, None, 7, -1):
        site.request(reply_partition=partition)
    site.run()

    [decision] = site.decisions()[0, 0]
    assert replies(site, 1) == [(b"r0", {name: decision[name] for name in ("request_id", "ad_id", "reason")})]
    assert replies(site, 0) == []
    assert [entry["requests"] for entry in events(logs, "reply_not_sent")] == [2]
    site.check()


def test_no_reply_leaves_before_its_decision_is_in_the_log():
    site = Site(replies=True)
    [process] = site.processes
    site.request(reply_partition=0)
    process.worker.step()
    process.worker.step()
    assert [role for role, *_ in process.broker.outgoing] == ["decisions"]

    site.run()
    assert len(replies(site, 0)) == 1


def test_asking_for_a_reply_while_replies_are_off_is_logged(logs):
    site = Site()
    site.request(reply_partition=0)
    site.run()

    assert "--replies" in events(logs, "reply_not_sent")[0]["cause"]
    site.check()

"""A real broker refuses the worker's writes. tests/operations/test_refusals.py has more cases, in memory."""

from stream_bandit import limits
from tests.alarms import alarms, raised_and_cleared
from tests.client import REQUEST, now_ms
from tests.services.kafka import configure_topic


def test_a_small_message_size_costs_only_the_request_that_cannot_fit(deploy, brokers, prefix):
    site = deploy(shards=1)
    configure_topic(brokers, prefix + "decisions", {"max.message.bytes": 262_144})
    site.client.request(3000, context={"page": "x" * 200})
    worker = site.worker()
    site.reconcile()
    assert "+decisions_refused" not in alarms(worker.log)

    def request_of(size):
        return REQUEST.encode(request_id="large", time=now_ms(), context={"page": "x" * size})

    site.client.send("requests", request_of(limits.MAX_MESSAGE_BYTES - len(request_of(0)) - 10), "large")
    site.client.totals["dead_letters"] += 1
    site.client.ask(10)
    site.reconcile()
    site.client.ask(10)
    site.wait(lambda: raised_and_cleared(worker.log, "decisions_refused"), "the alarm to clear")
    [letter] = site.client.dead_letters()
    assert "max.message.bytes" in letter["reason"] and "Message size too large" in worker.log

    # Now the limit is below even the size of the worker's batches.
    configure_topic(brokers, prefix + "decisions", {"max.message.bytes": 50_000})
    site.client.request(3000, context={"page": "x" * 200})
    site.reconcile()
    assert site.client.overruled == 0


def test_a_worker_outlasts_the_loss_of_each_right_to_write(deploy, kafka, prefix):
    site = deploy(brokers=kafka.brokers, shards=1)
    site.create_topics({"replies": 1})
    worker = site.worker(brokers=kafka.secure_brokers, kafka=kafka.credentials, replies=True)

    def send_bad_click():
        site.client.send("clicks", b"bad")
        site.client.totals["dead_letters"] += 1

    with kafka.denying("WRITE", prefix + "dead-letters"), kafka.denying("WRITE", prefix + "replies"):
        send_bad_click()
        site.client.ask(10, reply_partition=0)
        site.reconcile()
        site.wait(lambda: {"+dead_letters_refused", "+replies_refused"} <= set(alarms(worker.log)), "both alarms")
    assert "Topic authorization failed" in worker.log and '"rebuilding"' not in worker.log

    with kafka.denying("WRITE", prefix + "decisions"):
        site.client.request(10)
        site.wait(lambda: "+decisions_refused" in alarms(worker.log), "the alarm")

    def all_have_cleared():
        send_bad_click()
        site.client.ask(reply_partition=0)
        return all(
            raised_and_cleared(worker.log, f"{kind}_refused") for kind in ("decisions", "replies", "dead_letters")
        )

    site.wait(all_have_cleared, "the alarms to clear")
    site.reconcile()
    assert site.client.size_of("replies") > 0 and site.client.size_of("dead-letters") > 0

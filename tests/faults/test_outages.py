from tests.alarms import raised_and_cleared
from tests.client import Users
from tests.deployment import books_in


def test_serving_goes_on_while_postgres_is_down_and_checkpoints_catch_up(deploy, postgres):
    site = deploy(database=postgres.url)
    worker = site.worker()
    site.client.users = Users(lambda decision: 0.3, delay_s=0.01)
    site.client.ask(100)
    site.reconcile()

    with site.checkpoint_held_midway(lambda: site.client.request(10)), postgres.down():
        site.wait(lambda: "Cannot use the database" in worker.log, "word of the outage")
        site.client.ask(40)

    site.reconcile()
    site.wait(lambda: raised_and_cleared(worker.log, "database_unavailable"), "the alarm to clear")


def test_a_worker_that_dies_while_postgres_is_down_is_restored_from_the_earlier_checkpoint(deploy, postgres):
    site = deploy(database=postgres.url)
    site.worker()
    site.client.ask(100)
    site.reconcile()
    earlier = site.client.books()

    with site.checkpoint_held_midway(lambda: site.client.request(10)) as worker, postgres.down():
        for decision in site.client.ask(40):
            site.client.click(decision.request_id)
        worker.crash()

    assert books_in(site.status()) == earlier
    site.worker()
    site.reconcile()
    assert site.client.overruled == 0


def test_a_worker_rides_out_a_restart_of_the_broker(deploy, kafka):
    site = deploy(brokers=kafka.brokers)
    worker = site.worker()
    site.client.users = Users(lambda decision: 0.3, sloppy=0.2)
    site.client.ask(100)

    site.client.request(5000)
    kafka.stop()
    site.wait(lambda: "kafka_unavailable" in worker.log, "word of the outage")
    kafka.start()
    site.client.request(100)

    site.reconcile()
    site.wait(lambda: raised_and_cleared(worker.log, "kafka_unavailable"), "the alarm to clear")
    assert 0 < worker.log.count('"facility": "FAIL"') < 60

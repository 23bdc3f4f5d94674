import psycopg
import pytest

from tests.alarms import raised_and_cleared
from tests.client import Users


@pytest.fixture
def site(deploy):
    """A deployment whose worker stopped after 100 requests."""
    site = deploy(shards=1)
    worker = site.worker()
    site.client.ask(100)
    worker.stop()
    return site


def test_requests_lost_to_retention_are_reported_and_skipped_only_when_told(site):
    lost = site.client.request(150)
    site.client.request(50)
    site.client.flush()
    site.trim("requests", 250)

    refusal = site.worker().refusal()

    assert all(part in refusal for part in (f"{site.prefix}requests[0]", "150", "--skip-lost-offsets"))
    assert site.client.size_of("decisions") == 100
    site.client.give_up_on(lost)
    site.worker(skip_lost_offsets=True)
    site.reconcile()


def test_clicks_lost_to_retention_are_reported_and_skipped_only_when_told(site):
    site.client.send_click("r0", partition=1)
    site.client.click("r1", partition=1)
    site.client.flush()
    site.trim("clicks", 1, partition=1)

    assert f"{site.prefix}clicks[1]" in site.worker().refusal()

    site.worker(skip_lost_offsets=True)
    site.reconcile()


def test_retention_of_the_catalog_removes_no_ad(site):
    site.trim("catalog", 3)

    site.worker(policy="random")

    assert {decision.ad_id for decision in site.client.ask(100)} == set("ABC")


def test_a_topic_that_was_made_again_is_noticed_even_when_it_has_grown_past_the_checkpoint(site):
    site.delete_topic("requests")
    site.create_topics({"requests": 1})
    site.client.refresh()
    site.client.request(120)
    site.client.flush()

    refusal = site.worker().refusal()

    assert all(part in refusal for part in (f"{site.prefix}requests", "--skip-lost-offsets"))
    site.worker(skip_lost_offsets=True)
    site.reconcile()


def test_a_topic_deleted_under_a_running_worker_is_named(site):
    worker = site.worker()
    site.client.ask()
    worker.may_exit = True

    site.delete_topic("clicks")

    site.wait(lambda: f"topic {site.prefix}clicks" in worker.log, lambda: f"a complaint in {worker.log}")


@pytest.mark.parametrize(("table", "column"), [("checkpoints", "state"), ("segments", "data"), ("evidence", "data")])
def test_a_damaged_checkpoint_is_refused_and_left_as_it_is(site, table, column):
    flip = f"set_byte({column}, 40, get_byte({column}, 40) # 1)"

    def flip_a_bit():
        with psycopg.connect(site.database) as connection:
            connection.execute(f"UPDATE bandit_{table} SET {column} = {flip} WHERE deployment = %s", [site.prefix])

    flip_a_bit()
    site.client.request()
    assert "damaged" in site.worker().refusal()

    flip_a_bit()
    site.worker()
    site.client.click("r0")
    site.reconcile()


def test_a_failover_to_a_lagging_replica_loses_no_count_and_passes_no_limit(deploy, postgres):
    site = deploy(database=postgres.url, ads=["house"])
    client, workers = site.client, [site.worker(), site.worker()]
    client.add_ads(["limited"], pricing="cpm", bid_micros=2000, max_impressions=600)
    client.users = Users(lambda decision: 0.2, delay_s=0.01)
    site.wait(lambda: len(site.owners()) == 2, "both workers to own a shard")

    def serve_until(impressions):
        site.wait(lambda: client.ask(50) and client.impressions["limited"] >= impressions, "the limited ad")

    serve_until(100)
    with postgres.replica() as replica:
        replica.fall_behind()
        serve_until(400)
        site.reconcile()
        replica.take_over()
    serve_until(600)
    client.ask(500)

    site.reconcile()
    [limited] = [ad for ad in site.status()["ads"] if ad["ad_id"] == "limited"]
    assert (limited["impressions"], limited["spend_micros"], client.overruled) == (600, 1200, 0)
    site.wait(lambda: all(raised_and_cleared(w.log, "database_rewound") for w in workers), "both alarms to clear")

import json

from confluent_kafka import Producer

from tests.client import CLICK, REQUEST, Schema, now_ms
from tests.deployment import USER_ID


def test_a_new_installation_serves_pauses_and_resumes_ads(deploy, tmp_path):
    site = deploy(shards=0, cold=True)
    (tmp_path / "ads.csv").write_text("ad_id\nshoes\nhats\n")
    site.command("init", partitions=3)
    site.command("ads", "load", tmp_path / "ads.csv")
    site.client.follow_decisions(range(3))
    site.worker(policy="random", log_level="debug")

    def shown():
        return {decision.ad_id for decision in site.client.ask(60, user_id=USER_ID)}

    assert shown() == {"shoes", "hats"}
    site.command("ads", "pause", "shoes")
    site.wait(lambda: shown() == {"hats"}, "the pause")
    site.command("ads", "resume", "shoes")
    site.wait(lambda: shown() == {"shoes", "hats"}, "the ad's return")
    site.audit()


def test_retried_stale_and_unservable_requests_are_answered_but_are_not_impressions(deploy):
    site = deploy(deadline_s=3600, policy="random")
    client = site.client
    site.worker()

    [first] = client.ask()
    client.send("requests", REQUEST.encode(request_id=first.request_id, time=first.time), first.request_id)
    [old] = client.ask(timestamp=now_ms() - 7_200_000)
    [expired] = client.ask(expires_at=now_ms() - 1)
    [unservable] = client.ask(candidates=["A"], exclude=["A"])

    assert [(decision.ad_id, decision.reason) for decision in (old, expired, unservable)] == [
        (None, "stale"),
        (None, "stale"),
        (None, "no_eligible_ad"),
    ]
    site.wait(lambda: site.status()["totals"]["retries"] == 1, "the retry")
    site.reconcile()
    assert client.overruled == 0


def test_a_full_outgoing_queue_loses_nothing_and_holds_the_checkpoint_back(deploy):
    site = deploy(shards=1)
    site.client.request(1000)

    site.worker(kafka={"queue.buffering.max.messages": 10, "linger.ms": 20}, batch_size=100, checkpoint_s=0.05)

    def all_are_stored():
        stored = site.status()["totals"]["requests"]
        assert stored <= site.client.size_of("decisions")
        return stored == 1000

    site.wait(all_are_stored, "1,000 stored requests")
    site.reconcile()


def test_a_missing_topic_is_named_and_serving_starts_once_it_exists(deploy):
    site = deploy()
    site.delete_topic("clicks")
    site.client.request(10)

    assert site.prefix + "clicks" in site.worker().refusal()

    site.create_topics({"clicks": 1})
    site.worker()
    site.reconcile()


def test_tombstones_among_clicks_are_counted_and_passed(deploy):
    site = deploy()
    worker = site.worker()
    for decision in site.client.ask(2):
        site.client.click(decision.request_id, partition=0)
        site.client.send("clicks", None, decision.request_id, partition=0)
    site.reconcile()
    site.wait(lambda: site.status()["totals"]["tombstones"] == 2, "two tombstones")
    worker.stop()

    site.trim("clicks", 4)  # Had the saved position not reached 4, the next worker would report a loss.
    site.worker()
    site.client.ask()
    site.reconcile()
    assert site.status()["totals"]["tombstones"] == 2


def test_bytes_that_are_not_a_request_become_one_dead_letter(deploy):
    site = deploy(shards=1)
    good = REQUEST.encode(request_id="bad", time=now_ms(), user_id=USER_ID)
    bad = [good[:3], b"\x07" + good[1:], good[:-8], json.dumps({"user_id": USER_ID}).encode(), good + b"\0"]
    site.client.request()
    for value in bad:
        site.client.send("requests", value, USER_ID)
    site.client.request()
    site.client.totals["dead_letters"] += len(bad)

    worker = site.worker(log_level="debug")
    site.reconcile()
    worker.stop()
    site.worker()
    site.client.ask()
    site.reconcile()

    letters = site.client.dead_letters()
    assert [(letter["value"], int(letter["offset"])) for letter in letters] == list(zip(bad, range(1, 6), strict=True))
    for letter in letters:
        assert (letter["key"], letter["topic"], letter["partition"]) == (
            USER_ID.encode(),
            site.prefix + "requests",
            "0",
        )
        assert letter["reason"]
        assert USER_ID not in letter["reason"]
    assert "JSON" in letters[3]["reason"]


def test_each_record_is_read_with_the_schema_that_wrote_it_live_and_in_a_replay(deploy, tmp_path):
    site = deploy(shards=1)
    fields = [{"name": "request_id", "type": "string"}, {"name": "time", "type": "long"}]
    added = [{"name": "own", "type": "double"}, {"name": "placement", "type": "string"}]
    old, new = ({"type": "record", "name": "shop.PageView", "fields": listed} for listed in (fields, fields + added))
    paths = [tmp_path / "old.avsc", tmp_path / "new.avsc"]
    for path, definition in zip(paths, (old, new), strict=True):
        path.write_text(json.dumps(definition))
    config = tmp_path / "settings.toml"
    config.write_text(f"writer_schemas = {json.dumps(list(map(str, paths)))}")
    site.client.request(schema=Schema(old))
    site.client.request(schema=Schema(new), placement="sidebar", own=0.5)
    site.client.request(schema=Schema(old))

    site.worker(config=config)
    site.reconcile()

    assert [decision.placement for decision in site.client.decisions.values()] == ["default", "sidebar", "default"]
    replay = site.command("backtest", "--json", policy="random", config=config, window_s=0.001)
    assert json.loads(replay)["rows"] == 3


def test_aborted_transactions_and_commit_markers_are_not_events(deploy):
    site = deploy(shards=1)
    client = site.client
    producer = Producer({**client.config, "transactional.id": site.prefix})
    producer.init_transactions(60)
    worker = site.worker()
    [shown] = client.ask()

    for commit in (True, False, True, False):
        producer.begin_transaction()
        for _ in range(2):
            request_id, now = client.expect_request() if commit else "aborted", now_ms()
            producer.produce(site.prefix + "requests", REQUEST.encode(request_id=request_id, time=now))
            producer.produce(site.prefix + "clicks", CLICK.encode(request_id=shown.request_id, time=now))
            if commit:
                client.book_click(shown.request_id, now)
        producer.flush(60)
        (producer.commit_transaction if commit else producer.abort_transaction)(60)
    site.reconcile()
    site.wait(lambda: site.status()["shards"][0]["lag"] == 0, "no lag behind the last marker")
    worker.crash()
    site.worker()
    client.ask()

    site.reconcile()

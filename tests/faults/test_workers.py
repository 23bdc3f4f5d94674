from tests.alarms import raised_and_cleared, still_raised
from tests.client import Users, now_ms

SLOW_MS = 5000  # With no deadline, a request that waits longer than this counts toward `falling_behind`.


def await_alarm_and_its_end(site, worker, alarm):
    site.wait(lambda: raised_and_cleared(worker.log, alarm), lambda: f"{alarm} to come and go in {worker.log[-3000:]}")


def await_no_alarm(site, worker):
    site.wait(lambda: not still_raised(worker.log), lambda: f"{still_raised(worker.log)} to clear")


def test_after_a_kill_under_load_every_request_has_one_ad_and_counts_once(deploy):
    site = deploy(policy="random", checkpoint_s=1, summary_s=0.5)
    client = site.client
    worker = site.worker()
    [checkpointed] = client.ask()
    site.reconcile()
    [only_in_the_log] = client.ask()
    client.users = Users(lambda decision: 0.2, sloppy=0.2)

    client.request(20_000)
    client.wait(lambda: len(client.decisions) > 1000, "the first decisions")
    worker.crash()
    client.request(5_000)
    slow_from = now_ms() + SLOW_MS
    client.wait(lambda: now_ms() > slow_from, "the outage to be felt")
    successor = site.worker()
    client.click(checkpointed.request_id)
    client.click(only_in_the_log.request_id)

    await_alarm_and_its_end(site, successor, "falling_behind")
    site.audit()
    assert client.overruled == 0


def test_a_kill_in_mid_checkpoint_leaves_the_earlier_one_whole(deploy):
    site = deploy(summary_s=0.5)
    site.worker()
    site.client.users = Users(lambda decision: 0.3, delay_s=0.01)
    site.client.ask(100)
    site.reconcile()
    before = site.status()

    with site.checkpoint_held_midway(lambda: site.client.request(50)) as worker:
        worker.crash()

    assert site.status()["totals"] == before["totals"]
    successor = site.worker()
    site.reconcile()
    await_no_alarm(site, successor)


def test_a_stalled_worker_cannot_overwrite_its_successor_and_rejoins(deploy):
    site = deploy(shards=1, summary_s=0.5)
    client = site.client
    stalled = site.worker(checkpoint_s=2)
    client.ask(100)
    site.reconcile()
    unsaved = client.ask(20)

    with stalled.frozen():
        client.request(30)
        slow_from = now_ms() + SLOW_MS
        client.wait(lambda: now_ms() > slow_from, "the stall to be felt")
        successor = site.worker()
        client.await_answers()
        await_alarm_and_its_end(site, successor, "falling_behind")
        client.click(unsaved[0].request_id)
        site.reconcile()
    successor.stop()
    client.ask(10)
    client.click(unsaved[1].request_id)

    await_no_alarm(site, stalled)
    site.audit()


def test_clicks_read_many_windows_behind_their_requests_still_count(deploy):
    site = deploy(ads="A", window_s=5, batch_size=200, summary_s=0.5)
    client, start = site.client, now_ms() - 3_600_000
    shown = {client.request(timestamp=at)[0]: at for at in range(start, start + 3_000_000, 3000)}
    # Twenty clicks a request: reading both topics at one pace, clicks fall most of an hour behind.
    for request_id, at in shown.items():
        for _ in range(20):
            client.send_click(request_id, at + 1000, timestamp=at + 1000)
    client.flush()

    worker = site.worker()
    site.client.await_answers()
    for request_id, at in shown.items():
        for _ in range(20):
            client.book_click(request_id, at + 1000)

    site.reconcile()
    await_alarm_and_its_end(site, worker, "falling_behind")


def test_clicks_read_many_windows_ahead_of_their_requests_still_count(deploy):
    site = deploy(ads="A", window_s=5, batch_size=200, summary_s=0.5)
    client, start = site.client, now_ms() - 3_600_000
    shown = [(client.request(timestamp=at)[0], at + 1000) for at in range(start, start + 3_000_000, 300)]
    for request_id, at in shown[::50]:
        client.send_click(request_id, at, timestamp=at)
    client.flush()

    worker = site.worker()
    site.client.await_answers()
    for click in shown[::50]:
        client.book_click(*click)

    site.reconcile()
    await_alarm_and_its_end(site, worker, "falling_behind")

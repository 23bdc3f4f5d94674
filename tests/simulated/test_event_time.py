"""The worker when the times in the records do not follow the wall clock."""

import pytest

from tests.simulated.test_worker import restart, send, serving

HOUR = 3_600_000


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.parametrize("seconds", [12, 40])
def test_a_server_with_a_wrong_clock_loses_no_click(crash, seconds):
    world = serving(window_s=60)
    shown = send(world, 20)
    world.run()
    for _ in range(seconds):
        world.request(time=world.clock.now_ms() + 9 * HOUR)
        world.run(1)
    if crash:
        restart(world)
    send(world, 20)
    for request_id in shown:
        world.click(request_id)
    world.run()

    world.check()
    assert world.stored()[0]["clicks"] == 20


def test_a_clock_that_stays_ahead_is_believed_in_the_end():
    world = serving(window_s=60)
    for _ in range(200):
        for _ in range(20):
            world.request(time=world.clock.now_ms() + 9 * HOUR)
        world.run(2, step_ms=1000)

    kept = world.processes[0].worker.metrics().open_impressions
    assert kept < 2000  # The window and its grace hold 1,800.


def test_history_played_faster_than_it_happened_earns_all_its_clicks():
    world = serving(window_s=60)
    start = world.clock.now_ms() - 1000 * HOUR
    for batch in range(3):
        played = [world.request(time=start + batch * HOUR + 30_000 * row) for row in range(100)]
        world.run(2)
        for request in played:
            world.click(request["request_id"], time=request["time"] + 5000)
    world.run()

    world.check()
    assert world.stored()[0]["clicks"] == 300


def test_a_trickle_of_requests_dated_ahead_does_not_keep_the_others_stored():
    world = serving(shards=1, window_s=1)
    sizes = []
    for _ in range(60):
        send(world, 150)
        ahead = world.request(time=world.clock.now_ms() + 9 * HOUR)
        world.click(ahead["request_id"], time=ahead["time"])
        world.run(10, step_ms=2000)
        sizes.append(sum(map(len, world.store.segments([0]))))
    restart(world)
    world.click("r150", time=world.clicks[0]["time"])
    world.run()

    assert sizes[-1] < 1.6 * sizes[20]
    world.check()


def test_a_wrong_clock_is_forgotten_even_while_clicks_lag():
    world = serving(window_s=60)
    for _ in range(6):
        world.request(time=world.clock.now_ms() + 9 * HOUR)
    world.run()
    broker = world.processes[0].broker
    broker.fetch_size = lambda role, partition: 0 if role == "clicks" else 1000
    world.click("unknown")
    world.run(5)
    for request_id in send(world, 20):
        world.click(request_id)
    world.run(40, step_ms=1000)
    del broker.fetch_size
    world.run()

    assert world.stored()[0]["clicks"] == 20


def test_impressions_age_even_if_every_look_at_the_topics_takes_seconds():
    world = serving(ads="a", window_s=10)
    for _ in range(20):
        send(world, 10)
        world.run(5, step_ms=5000)

    [ad] = world.store.status()["ads"]
    assert ad["high"] < 0.05

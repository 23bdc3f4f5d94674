"""What the worker does between requests that come one at a time."""

from tests.simulated.deployment import Deployment


def serving(**settings):
    world = Deployment(shards=1, **settings)
    world.start()
    world.run()
    return world, world.processes[0], world.processes[0].worker.metrics()


def test_the_policy_is_fitted_while_no_request_waits():
    world, process, metrics = serving()
    world.request()
    world.run(seconds=1)  # The first request starts event time, which calls for a fit of its own.

    for _ in range(100):
        process.step()
        fitted = metrics.model_version
        world.request()
        process.step()
        assert metrics.model_version == fitted

    assert fitted > 5


def test_an_idle_worker_stops_fitting():
    world, _, metrics = serving(window_s=1)
    world.request()
    world.run()
    fitted = metrics.model_version

    world.run()

    assert metrics.model_version == fitted


def test_a_steady_trickle_of_requests_does_not_hold_up_clicks():
    world, process, metrics = serving()
    world.click(world.request()["request_id"])
    process.step()
    world.click(world.request()["request_id"])

    for _ in range(10):
        world.request()
        world.clock.elapsed += 5
        process.step()

    assert metrics.counts["clicks"] == 2

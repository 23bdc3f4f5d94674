"""`simulate` keeps away from real deployments."""

import pytest

from tests.client import wait

BRIEFLY = ("simulate", "--rate", 50, "--duration-s", 1, "--click-delay-s", 0)


@pytest.fixture
def site(deploy):
    site = deploy(shards=1)
    site.worker()
    return site


def simulate(site, *flags):
    before = site.client.size_of("requests")
    site.command(*BRIEFLY, *flags)
    assert site.client.size_of("requests") > before


def refusal(site, *flags):
    site.client.flush()
    before = site.client.size_of("requests")
    line = site.start(*BRIEFLY, *flags).refusal()
    assert "--allow-real-traffic" in line and site.client.size_of("requests") == before
    return line


def test_it_runs_again_on_its_own_traffic_and_refuses_real_traffic_also_after_retention(site):
    site.command("request", "--timeout-s", 120)
    simulate(site)
    simulate(site)
    site.trim("requests", site.client.size_of("requests") - 1)
    simulate(site)

    site.client.request()
    assert "has had real traffic" in refusal(site, "--database", "")
    simulate(site, "--allow-real-traffic")
    site.trim("requests", site.client.size_of("requests") - 1)
    assert "no longer holds" in refusal(site, "--database", "")


def test_the_database_remembers_the_traffic_of_a_topic_that_was_created_again(site):
    site.client.ask(3)
    site.audit()
    site.delete_topic("requests")
    site.create_topics({"requests": 1})

    assert "no longer holds 3 earlier requests" in refusal(site)


def test_it_stops_when_real_traffic_begins(site):
    running = site.start("simulate", "--rate", 20)
    # The client must not read decisions here, because it accepts only answers to its own requests.
    wait(lambda: site.client.size_of("requests"), "made-up requests")
    running.may_exit = True
    site.client.request()

    assert "has begun to answer real requests" in running.refusal()

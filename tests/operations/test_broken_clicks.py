"""What the model learns while the click tracker is down."""

import pytest

from stream_bandit.evidence import CLICKS, EXPOSURE, TRIES
from tests.operations.site import Site, events


def learned(site):
    return site.store.read_evidence().total().ads.sums.sum(axis=0)


@pytest.mark.parametrize("restarts", [False, True])
def test_an_outage_longer_than_the_window_teaches_nothing(restarts):
    site = Site(window_s=20)
    site.play(100)
    site.track = lambda *_, **__: None
    site.play(100)
    if restarts:
        site.kill(site.processes[0])
        site.start()
    site.play(150)
    assert site.ad("b")["rate"] == pytest.approx(0.3, abs=0.04)

    site.track = site.click
    assert site.play(30)["b"] > 0.8
    site.play(40, per_s=0)

    assert site.ad("b")["rate"] == pytest.approx(0.3, abs=0.04)
    assert learned(site)[TRIES] == learned(site)[EXPOSURE] == pytest.approx(1300, abs=150)
    site.check()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_trackers_backlog_is_learned_when_it_arrives_after_all(logs, workers):
    site = Site(workers)
    site.play(30, per_s=20)
    backlog = []
    site.track = lambda request_id, **fields: backlog.append((request_id, fields))
    site.play(90, per_s=20)
    assert len(events(logs, "learning_paused")) == workers
    if workers == 2:
        site.kill(site.processes[1])
        site.run()

    site.track = site.click
    for request_id, fields in backlog:
        site.click(request_id, **fields)
    site.play(80, per_s=0)

    totals = site.store.status()["totals"]
    assert learned(site)[TRIES] == learned(site)[EXPOSURE] == pytest.approx(totals["requests"], rel=0.02)
    assert learned(site)[CLICKS] == pytest.approx(totals["clicks"], rel=0.02)

import pytest
from structlog.testing import capture_logs

from stream_bandit import InvalidInput
from stream_bandit.store import evidence_log
from tests.operations.site import Site, events


def attacked(**settings):
    """A site on which a bot has made the worst ad the most shown, and the time just before it began."""
    site = Site(workers=2, **settings)
    site.mean_delay_s = 1
    site.play(50)
    assert site.play(10)["b"] > 0.8
    before = site.clock.now_ms()
    site.rates["a"] = 1
    site.play(10, per_s=100, candidates=["a"])
    site.play(10, per_s=50)  # A policy that sees one rate change looks at the other ads again.
    site.rates["a"] = 0.05
    site.play(10, per_s=0)
    assert site.play(1, per_s=50)["a"] > 0.8
    return site, before


def roll_back(site, to_ms):
    now = site.clock.now_ms()
    site.store.roll_back(to_ms, now)
    site.run(6)
    return now


@pytest.mark.parametrize("policy", ["thompson", "auto", "con-cname"])
def test_rollback_restores_the_split_and_can_be_undone(policy):
    site, before = attacked(policy=policy, rates={"a": 0.02, "b": 0.5})

    undo = roll_back(site, before)
    assert site.ad("a")["rate"] < 0.2
    assert site.play(10)["b"] > 0.8

    roll_back(site, undo)
    assert site.play(1, per_s=50)["a"] > 0.8
    site.play(20, per_s=0)
    site.check()
    assert {len(decisions) for decisions in site.decisions().values()} == {1}


def test_rollback_of_a_short_attack_leaves_no_change_of_rates_behind():
    site = Site(policy="auto", rates={"a": 0.1, "b": 0.5})
    site.mean_delay_s = 1
    site.play(60, per_s=50)
    site.play(10, per_s=0)
    before = site.clock.now_ms()
    site.rates["a"] = 1
    site.play(12, per_s=50, candidates=["a"])
    site.rates["a"] = 0.1
    site.play(10, per_s=0)

    roll_back(site, before)

    assert site.play(2, per_s=50)["b"] > 0.9


def test_rollback_reaches_states_whose_changes_are_gone_and_its_undoing_outlives_thinning(monkeypatch):
    monkeypatch.setattr(evidence_log, "CHANGES_PER_BASE", 8)
    site, before = attacked()

    undo = roll_back(site, before)
    site.kill(site.processes[0])
    site.start()
    site.play(30)
    assert site.play(10)["b"] > 0.8

    roll_back(site, undo)
    assert site.play(1, per_s=50)["a"] > 0.8


@pytest.mark.parametrize("restarts", [False, True])
def test_impressions_still_open_from_the_attack_teach_nothing_afterwards(restarts):
    site = Site()
    site.mean_delay_s = 10
    site.play(40)
    site.play(70, per_s=0)
    before, rate = site.clock.now_ms(), site.ad("b")["rate"]
    site.rates["b"] = 1
    site.play(4, per_s=300, candidates=["b"])
    site.run()

    roll_back(site, before)
    if restarts:
        site.kill(site.processes[0])
        site.start()
    site.play(70, per_s=0)

    assert site.ad("b")["clicks"] > 1000
    # The worker goes on learning from them until its next checkpoint brings the rollback.
    assert site.ad("b")["rate"] == pytest.approx(rate, abs=0.1)
    site.check()


def test_rollback_forgets_how_quickly_the_bots_clicked():
    site = Site(rates={"a": 0.5})
    site.mean_delay_s = 10
    site.play(60)
    before = site.clock.now_ms()
    site.mean_delay_s = 0.01
    site.play(10, per_s=200)
    site.mean_delay_s = 10

    roll_back(site, before)
    with capture_logs() as logs:
        site.play(20)

    assert events(logs, "summary")[-1]["click_delay_s"]["p50"] == pytest.approx(7, abs=2)


def test_a_time_outside_what_is_retained_changes_nothing():
    site = Site()
    site.play(10)
    site.run()
    status = site.store.status()

    with pytest.raises(InvalidInput, match="No state is retained"):
        roll_back(site, 0)
    with pytest.raises(InvalidInput, match="nothing to roll back"):
        roll_back(site, site.clock.now_ms())
    assert site.store.status() == status

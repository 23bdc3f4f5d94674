"""Checks that every registered policy must pass."""

import numpy as np
import pytest

from stream_bandit import Engine, InvalidInput, check_policy
from stream_bandit.evidence import CLICKS, EXPOSURE, TRIES, Evidence, Groups, Ledger
from stream_bandit.policies import POLICIES, parse_policy

NOON = 1_750_000_000_000
ALL = [name if name != "fixed" else "fixed:ad=0" for name in POLICIES]
LEARNERS = [name for name in POLICIES if name not in ("fixed", "random")]
CONTEXTUAL = [name for name, policy in POLICIES.items() if policy.contextual]

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def engine_with(policy, ads, **options):
    engine = Engine(policy, window_s=60, seed=1, **options)
    engine.upsert_ads({"ad_id": str(ad), "features": {"kind": str(ad % 2)}} for ad in range(ads))
    return engine


def serve(engine, step, rates, size=500, **columns):
    """One batch, ten seconds after the last, clicked at `rates`: [ads] or [requests, ads]."""
    ids, now = np.arange(step * size, (step + 1) * size), NOON + 10_000 * step
    out = engine.decide(ids, now, **columns)
    ads = out.ad_id.astype(int)
    chance = np.broadcast_to(rates, (size, np.shape(rates)[-1]))[np.arange(size), ads]
    engine.observe_clicks(ids[np.random.default_rng(step).random(size) < chance], now + 2000)
    return ads, out.propensity


@pytest.mark.parametrize("policy", ALL)
def test_passes_the_checks_that_users_run_on_their_own(policy):
    check_policy(policy, learns=policy in LEARNERS and policy != "ucb1")


def test_ucb1_learns_once_its_bonus_is_scaled_to_the_click_rate():
    check_policy(f"ucb1:c={0.05**0.5}", learns=True)


@pytest.mark.parametrize("policy", LEARNERS)
def test_finds_the_best_ad_at_a_very_low_click_rate(policy):
    # UCB1's bonus is made for rewards near 1, and is scaled to match.
    engine = engine_with(f"ucb1:c={0.002**0.5}" if policy == "ucb1" else policy, 4)

    shown = [serve(engine, step, 0.002 * np.array([0.3, 0.3, 1, 0.3]), 8000)[0] for step in range(30)]

    assert np.mean(np.concatenate(shown[-5:]) == 2) > 0.7


@pytest.mark.parametrize("policy", sorted(set(LEARNERS) - {"thompson", "bootstrap"}))
def test_a_burst_before_any_feedback_is_spread_over_new_ads(policy):
    ads, propensity = serve(engine_with(policy, 3), 0, np.zeros(3), size=300)

    assert propensity == pytest.approx(1 / 3)
    assert np.bincount(ads).min() > 70


@pytest.mark.parametrize("policy", CONTEXTUAL)
@pytest.mark.parametrize("field", ["context", "numbers", "placement"])
def test_each_context_gets_its_own_best_ad(policy, field):
    engine, side = engine_with(policy, 3), np.arange(500) % 2
    column = {"context": {"geo": side}, "numbers": {"income": 1e9 + 1e-3 * side}, "placement": side}[field]
    rates = np.array([[0.08, 0.01, 0.05], [0.01, 0.08, 0.05]])[side]

    shown = [serve(engine, step, rates, **{field: column})[0] for step in range(40)]

    assert np.mean(np.array(shown[-5:]) == side) > 0.8


@pytest.mark.parametrize("policy", ["auto", "syn-cname", "asy-cname", "con-cname"])
def test_beats_rotation_with_more_ads_than_requests_and_more_arriving(policy):
    rates = np.random.default_rng(0).choice([0.02, 0.4], 14_000, p=[0.95, 0.05])
    engine, earned = engine_with(policy, 12_000), []
    for step in range(40):
        engine.upsert_ads({"ad_id": str(12_000 + 50 * step + ad)} for ad in range(50))
        earned.append(rates[serve(engine, step, rates, size=250)[0]].mean())

    assert np.mean(earned[-10:]) > 3 * rates.mean()


def chances_from_shared_evidence(policy, per_click, per_impression):
    """Two workers, under some other policy, each saw three ads clicked at 1%, 4% and 2%."""
    keys, ledger = np.array([1, 2, 3], np.uint64) << np.uint64(40), Ledger()
    for _ in range(2):
        worker = Ledger()
        for column, amounts in ((TRIES, [1e6] * 3), (EXPOSURE, [1e6] * 3), (CLICKS, [1e4, 4e4, 2e4])):
            worker.ads.add(keys, column, np.array(amounts))
        ledger.merge(worker.save(changes_only=True))
    prices = np.array(per_click, float), np.array(per_impression, float)
    evidence, policy = Evidence(ledger, keys, np.zeros((3, 0), np.uint32), *prices), parse_policy(policy)
    groups = Groups(np.arange(3, dtype=np.int32)[None], np.array([3]), np.zeros((1, 0), np.uint32), *prices, np.ones(1))
    return policy.probabilities(policy.fit(evidence, {}, 100, np.random.default_rng(0)), evidence, groups)[0]


@pytest.mark.parametrize("policy", LEARNERS)
@pytest.mark.parametrize(
    ("per_click", "per_impression", "winner"),
    [([1, 1, 1], [0, 0, 0], 1), ([1, 0.2, 1.5], [0, 0, 0], 2), ([0, 1, 1], [0.09, 0, 0], 0)],
    ids=["no bids", "bids per click", "a bid per impression"],
)
def test_shows_the_ad_worth_most_from_shared_evidence_alone(policy, per_click, per_impression, winner):
    assert chances_from_shared_evidence(policy, per_click, per_impression)[winner] > 0.85


def test_an_unknown_policy_is_told_the_valid_ones():
    with pytest.raises(InvalidInput, match=r"Unknown policy 'tompson'.*auto.*thompson.*exp3"):
        Engine("tompson")


@pytest.mark.parametrize("text", ["con-cname:gamma=1", "con-cname:beta=2", "con-cname:w=nan"])
def test_a_bad_parameter_is_told_the_valid_ones(text):
    with pytest.raises(InvalidInput, match="Its parameters are: w, alpha, beta"):
        Engine(text)

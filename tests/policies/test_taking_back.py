"""Feedback with negative amounts undoes what was learned, under every registered policy."""

import numpy as np
import pytest

from stream_bandit.columns.ragged import Ragged
from stream_bandit.evidence import CLICKS, EXPOSURE, TRIES, Evidence, Feedback, Groups, Ledger
from stream_bandit.evidence.ledger import AD_HALF
from stream_bandit.policies import POLICIES, Policy, parse_policy

ALL = [name if name != "fixed" else "fixed:ad=0" for name in POLICIES]
AD_KEYS = np.random.default_rng(0).integers(1, 2**63, 3).astype(np.uint64)
GEO, DEVICE, SITE = (np.uint32(name << 16) + np.arange(2, 6, dtype=np.uint32) for name in (1, 2, 3))
# The click rate of each ad, by the position of the request's first feature among its name's values.
FLAT = np.full((4, 3), 0.05)
BY_GEO = np.array([[0.3, 0.02, 0.05], [0.02, 0.3, 0.05], [0.02, 0.02, 0.05], [0.02, 0.02, 0.05]])

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def traffic(seed, size=2000, rates=BY_GEO, names=(GEO, DEVICE), correlated=False):
    """The tries, exposure and clicks of some impressions, each with one value of every name."""
    rng = np.random.default_rng(seed)
    keys, ads = rng.integers(1, 2**63, size).astype(np.uint64), rng.integers(3, size=size)
    values = rng.integers(4, size=(len(names), size))
    if correlated:
        values[:] = values[0]
    features = np.column_stack([name[value] for name, value in zip(names, values, strict=True)])
    features, propensity = Ragged.from_lengths(np.full(size, len(names)), features.ravel()), rng.uniform(0.1, 1, size)
    everything, clicked = np.arange(size), np.flatnonzero(rng.random(size) < rates[values[0], ads])
    return [
        Feedback(column, np.ones(len(rows)), keys[rows], AD_KEYS[ads[rows]], propensity[rows], features.take(rows))
        for column, rows in ((TRIES, everything), (EXPOSURE, everything), (CLICKS, clicked))
    ]


class Learner:
    def __init__(self, policy):
        self.policy, self.ledger, self.memory = parse_policy(policy), Ledger(), {}
        self.evidence = Evidence(self.ledger, AD_KEYS, np.zeros((3, 0), np.uint32), np.ones(3), np.zeros(3))

    def learn(self, steps, sign=1):
        for step in steps:
            fields = step.impression_key, step.ad_key, step.propensity, step.features
            feedback = Feedback(step.column, sign * step.amount, *fields)
            feedback.add_to(self.ledger)
            self.policy.learn(feedback, self.ledger, self.memory)

    def fit(self):
        return self.policy.fit(self.evidence, self.memory, 100, np.random.default_rng(0))

    def learn_and_fit(self, *batches):
        for batch in batches:
            self.learn(batch)
            self.fit()

    def probabilities(self, *names):
        """[contexts, ads] for every combination of the names' values."""
        features = np.stack(np.meshgrid(*names, indexing="ij"), axis=-1).reshape(-1, len(names))
        rows, ads = len(features), np.arange(3, dtype=np.int32)
        groups = Groups(np.tile(ads, (rows, 1)), np.full(rows, 3), features, np.ones(3), np.zeros(3), np.ones(rows))
        return self.policy.probabilities(self.fit(), self.evidence, groups)

    def sums(self):
        """Every sum that is not zero, by tally, key and column."""
        # The width is only used for a tally that does not exist yet.
        tallies = {name: self.ledger.tally(name, 0) for name in self.ledger.names}
        return {
            (name, int(tally.keys[row]), int(column)): tally.sums[row, column]
            for name, tally in tallies.items()
            for row, column in np.argwhere(abs(tally.sums) > 1e-9)
        }

    def remembered(self):
        return {name: array.tolist() for name, array in self.memory.items()}


@pytest.mark.parametrize("name", POLICIES)
def test_no_policy_replaces_the_shared_learning(name):
    assert POLICIES[name].learn is Policy.learn


@pytest.mark.parametrize("policy", ALL)
def test_every_key_carries_its_ad_in_the_upper_half(policy):
    learner = Learner(policy)

    learner.learn_and_fit(traffic(1), traffic(2))

    assert {key & int(AD_HALF) for _, key, _ in learner.sums()} == set((AD_KEYS & AD_HALF).tolist())


@pytest.mark.parametrize("policy", ALL)
@pytest.mark.parametrize("earlier_batches", [0, 3])
def test_taking_back_leaves_the_ledger_and_memory_as_they_were(policy, earlier_batches):
    learner = Learner(policy)
    learner.learn_and_fit(*map(traffic, range(earlier_batches)))
    sums, remembered = learner.sums(), learner.remembered()

    learner.learn(traffic(9))
    assert learner.sums() != pytest.approx(sums)
    learner.learn(traffic(9), sign=-1)

    assert learner.sums() == pytest.approx(sums)
    assert learner.remembered() == remembered


@pytest.mark.parametrize("policy", ALL)
def test_taking_back_after_later_fits_restores_every_sum_but_the_estimated_lifts(policy):
    learner = Learner(policy)
    learner.learn_and_fit(traffic(1), traffic(2))

    def exact_sums():
        return {at: value for at, value in learner.sums().items() if (at[0], at[2]) != ("overlap", 1)}

    sums, clicked = exact_sums(), learner.remembered().get("clicked")
    learner.learn_and_fit(traffic(3), traffic(4))

    learner.learn(traffic(3) + traffic(4), sign=-1)

    assert exact_sums() == pytest.approx(sums)
    assert learner.remembered().get("clicked") == clicked


@pytest.mark.parametrize("policy", ALL)
@pytest.mark.parametrize("seed", range(3))
def test_decisions_stay_sound_when_most_is_taken_back_under_very_different_fits(policy, seed):
    learner = Learner("linucb:features=8" if policy == "linucb" else policy)
    kept = [traffic(10 * seed + batch, 300, FLAT) for batch in range(2)]
    # A new name enters the model partway, and the lifts grow far from 1.
    mistaken = [traffic(10 * seed + batch, 4000, BY_GEO, (GEO, DEVICE, SITE), correlated=True) for batch in (2, 3, 4)]
    learner.learn_and_fit(*kept, *mistaken)

    for batch in mistaken:
        learner.learn(batch, sign=-1)

    assert all(value > 0 for (name, _, column), value in learner.sums().items() if (name, column) == ("overlap", 0))
    for _ in range(3):
        rows = learner.probabilities(GEO, DEVICE, SITE)
        assert (rows >= 0).all() and (rows.sum(axis=1) <= 1 + 1e-5).all()
    learner.learn_and_fit(*(traffic(100 + batch, 4000, FLAT * [1, 1, 3]) for batch in range(3)))
    if policy not in ("random", "fixed:ad=0"):
        assert learner.probabilities(GEO, DEVICE).mean(axis=0).argmax() == 2


@pytest.mark.parametrize("policy", ALL)
def test_taking_back_what_another_policy_learned_leaves_sound_decisions(policy):
    learner, mistaken = Learner("random"), traffic(2)
    learner.learn_and_fit(traffic(1, rates=FLAT * [1, 1, 3]), mistaken)
    learner.policy = parse_policy(policy)
    learner.fit()

    learner.learn(mistaken, sign=-1)

    rows = learner.probabilities(GEO, DEVICE)
    assert (rows >= 0).all() and (rows.sum(axis=1) <= 1 + 1e-5).all()
    if policy not in ("random", "fixed:ad=0"):
        assert rows.mean(axis=0).argmax() == 2


def test_linucb_keeps_a_positive_variance_when_pair_counts_contradict_each_other():
    learner, names = Learner("linucb"), (GEO, DEVICE, SITE)
    # The site is not yet in the regression when these are learned, so pairs are taken back that were never counted.
    mistaken = traffic(2, 20_000, FLAT, names)
    learner.learn_and_fit(traffic(1, rates=FLAT), mistaken, traffic(3, 30_000, FLAT, names))

    learner.learn(mistaken, sign=-1)

    model = learner.fit()
    terms = len(model["weights"])
    inverses = model["inverse"].T[:3].reshape(3, terms, terms) / (2 - np.eye(terms))
    assert np.linalg.eigvalsh(inverses).min() > 0


def test_clicks_stored_without_their_impressions_are_kept_beside_new_ones():
    learner, [*_, clicks] = Learner("con-cname"), traffic(1)
    learner.memory["clicked"] = AD_KEYS.copy()

    learner.learn([clicks])
    assert learner.remembered()["clicked"] == [*AD_KEYS, *clicks.ad_key]
    learner.learn([clicks], sign=-1)

    assert learner.remembered()["clicked"] == AD_KEYS.tolist()


def test_workers_that_each_take_back_their_share_leave_the_mean_lifts_unchanged():
    batches, workers = [traffic(seed, 4000) for seed in range(2, 6)], [Learner("auto"), Learner("auto")]
    for worker in workers:
        worker.learn_and_fit(traffic(0, 300, FLAT), traffic(1, 300, FLAT), *batches)
    before = workers[0].ledger.tally("overlap", 2).sums.copy()

    # Both start from the same sums, and neither sees the other's change.
    for worker, share in zip(workers, (batches[:2], batches[2:]), strict=True):
        worker.learn([step for batch in share for step in batch], sign=-1)

    after = before + sum(worker.ledger.tally("overlap", 2).sums - before for worker in workers)
    left = after[:, 0] > 0.5
    assert left.any() and after[:, 0].sum() < before[:, 0].sum() / 20
    assert after[left, 1] / after[left, 0] == pytest.approx(before[left, 1] / before[left, 0])

"""The real worker and store under random crashes, freezes, outages and rebalances."""

import pytest

from stream_bandit.service.outbox import Outbox
from stream_bandit.service.position import OffsetsLost
from stream_bandit.store import Store
from tests.simulated.schedule import run_seed

SEEDS_PER_TEST = 25


@pytest.mark.parametrize("first", range(0, 200, SEEDS_PER_TEST))
def test_every_schedule_keeps_the_books_exact(first):
    for seed in range(first, first + SEEDS_PER_TEST):
        run_seed(seed)


def run_until_one_fails():
    for seed in range(200):
        run_seed(seed)


def test_schedules_catch_a_removed_fence(monkeypatch):
    fence = Store._fence

    def without_epochs(self, connection, checkpoint):
        return fence(self, connection, type(checkpoint)(**{**vars(checkpoint), "shards": []}))

    monkeypatch.setattr(Store, "_fence", without_epochs)

    with pytest.raises(AssertionError, match="Failing seed"):
        run_until_one_fails()


def test_schedules_catch_a_checkpoint_ahead_of_its_decisions(monkeypatch):
    monkeypatch.setattr(Outbox, "has_delivered", lambda self, ticket: self.fault is None)

    with pytest.raises((AssertionError, OffsetsLost), match="Failing seed"):
        run_until_one_fails()

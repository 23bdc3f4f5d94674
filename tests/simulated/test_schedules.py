"""The real worker and store under random crashes, freezes, outages and rebalances."""

from contextlib import suppress

import pytest

from stream_bandit.kafka.broker import Refusal
from stream_bandit.service.outbox import Outbox
from stream_bandit.service.position import OffsetsLost
from stream_bandit.store import Fenced, Rewound, Store
from tests.simulated.schedule import run_seed

SEEDS_PER_TEST = 25


@pytest.mark.parametrize("first", range(0, 100, SEEDS_PER_TEST))
def test_every_schedule_keeps_the_books_exact(first):
    for seed in range(first, first + SEEDS_PER_TEST):
        run_seed(seed)


def run_until_one_fails():
    for seed in range(200):
        run_seed(seed)


def ignore_in_fence(monkeypatch, *errors):
    fence = Store._fence

    def lenient(*arguments):
        with suppress(*errors):
            return fence(*arguments)

    monkeypatch.setattr(Store, "_fence", lenient)


def test_schedules_catch_a_removed_fence(monkeypatch):
    ignore_in_fence(monkeypatch, Fenced, Rewound)

    with pytest.raises(AssertionError, match="Failing seed"):
        run_until_one_fails()


def test_schedules_catch_a_checkpoint_stored_on_top_of_a_lost_one(monkeypatch):
    ignore_in_fence(monkeypatch, Rewound)

    with pytest.raises(AssertionError, match="Failing seed"):
        run_until_one_fails()


def test_schedules_catch_a_checkpoint_ahead_of_its_decisions(monkeypatch):
    monkeypatch.setattr(Outbox, "has_delivered", lambda self, mark: self.fault is None)

    with pytest.raises((AssertionError, OffsetsLost), match="Failing seed"):
        run_until_one_fails()


def test_schedules_catch_a_refused_decision_taken_for_written(monkeypatch):
    expect_decision = Outbox._expect_decision

    def ignoring_refusals(self, expected):
        acknowledge = expect_decision(self, expected)
        return lambda outcome: acknowledge(expected if isinstance(outcome, Refusal) else outcome)

    monkeypatch.setattr(Outbox, "_expect_decision", ignoring_refusals)

    with pytest.raises((AssertionError, OffsetsLost), match="Failing seed"):
        run_until_one_fails()

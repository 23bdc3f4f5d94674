"""Policies that need no engine, since the log holds their probabilities: the baseline, and `column:NAME`."""

import numpy as np

from stream_bandit.backtest.estimators import WeightedRows
from stream_bandit.backtest.log import COLUMN
from stream_bandit.backtest.measures import Measure, Payoff
from stream_bandit.backtest.replay.steps import Step
from stream_bandit.columns.kernel import Array


def baseline_rows(step: Step, payoffs: dict[Measure, Payoff]) -> WeightedRows:
    """Return the rows as the logging policy saw them or, for a table of every ad's outcome, as even rotation would."""
    if step.outcomes is None:
        clicks, ad = step.clicked * 1.0, step.ad
    else:
        clicks, ad = step.outcomes.mean(axis=1), step.serial % step.outcomes.shape[1]
    robust = {measure: step.sample_weight * payoff.at(clicks) for measure, payoff in payoffs.items()}
    return WeightedRows(step.sample_weight, clicks, robust, ad)


class ColumnCandidate:
    """A policy that was run elsewhere. A column of the log has its probability of each logged ad."""

    only_ad, learns = None, False

    def __init__(self, column: str, seed: int) -> None:
        self._column, self.rng = COLUMN + column, np.random.default_rng(seed)

    def weigh(self, step: Step, payoffs: dict[Measure, Payoff], overall: float, rates: Array) -> WeightedRows:
        """Do what `Candidate.weigh` does. The other ads' probabilities are unknown, so only `overall` is a model."""
        weight = step.sample_weight * step.records[self._column].to_numpy() / step.propensity
        clicks, total = step.clicked * 1.0, weight.sum()
        robust = {}
        for measure, payoff in payoffs.items():
            level = payoff.at(np.array(overall)).mean()
            robust[measure] = step.sample_weight * level + weight * (payoff.at(clicks) - level)
        # The logged ads, resampled by weight and kept in order, stand for those that the policy would have shown.
        picks = np.searchsorted(weight.cumsum(), (np.arange(len(step)) + 0.5) / len(step) * total)
        drawn = step.ad[picks] if total else np.full(len(step), -1)
        return WeightedRows(weight, clicks, robust, drawn)

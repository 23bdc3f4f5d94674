"""What happened over the course of a log, in a fixed number of equal stretches, for the report's charts."""

from collections.abc import Sequence

import numpy as np

from stream_bandit.backtest.estimators import WeightedRows
from stream_bandit.backtest.log import NEVER, Log
from stream_bandit.backtest.measures import Measure, Worth
from stream_bandit.backtest.replay.steps import Step
from stream_bandit.columns.kernel import Array

_STRETCHES = 60
_LEAST_ROWS = 50  # in a stretch, or its shares would be noise
_MOST_ADS = 1000  # Rarer ones are counted together.
DELAY_EDGES_MS = np.unique(np.geomspace(1, 2**32, 257).astype(np.int64))


class Curves:
    """Policies are in the order of the plays: the baseline, then the candidates."""

    def __init__(self, log: Log, measures: Sequence[Measure], policies: int) -> None:
        self._rows = log.rows
        stretches = min(_STRETCHES, max(1, log.rows // _LEAST_ROWS))
        ad_ids = log.catalog.ad_ids
        followed = sorted(range(len(ad_ids)), key=lambda slot: -log.shown[ad_ids[slot]])[:_MOST_ADS]
        self.ad_ids = [ad_ids[slot] for slot in followed]
        self._column = np.full(len(ad_ids) + 1, len(followed))
        self._column[followed] = np.arange(len(followed))
        self.shown = np.zeros((policies, stretches, len(followed) + 1))
        self._weights = np.zeros((policies, stretches))
        self._earned = {measure: np.zeros((policies, stretches)) for measure in measures}
        self.start, self.ends = NEVER, np.full(stretches, -NEVER)
        self.delays = np.zeros(len(DELAY_EDGES_MS), np.int64)  # clicks, by the first edge at or after their delay

    def add(self, step: Step, plays: Sequence[WeightedRows], worths: dict[Measure, Worth]) -> None:
        stretches, time = len(self.ends), step.requests.time
        stretch = step.serial * stretches // self._rows
        for policy, play in enumerate(plays):
            np.add.at(self.shown[policy].reshape(-1), stretch * self.shown.shape[2] + self._column[play.ad], 1.0)
            self._weights[policy] += np.bincount(stretch, play.weight, stretches)
            for measure, worth in worths.items():
                self._earned[measure][policy] += np.bincount(stretch, play.weight * worth.at(play.clicks), stretches)
        self.start = min(self.start, int(time[0]))
        np.maximum.at(self.ends, stretch, time)
        clicked = step.clicked
        np.add.at(self.delays, np.searchsorted(DELAY_EDGES_MS, step.click_time[clicked] - time[clicked]), 1)

    @property
    def rows_so_far(self) -> Array:
        rows: Array = self.shown[0].sum(axis=1).cumsum()
        return rows

    def earned_so_far(self, measure: Measure, policy: int) -> Array:
        """By the self-normalised estimate, so the last value agrees with the table."""
        mean = self._earned[measure][policy].cumsum() / np.maximum(self._weights[policy].cumsum(), 1e-300)
        earned: Array = mean * self.rows_so_far / measure.unit
        return earned

"""Sums over the course of a log, in a fixed number of equal bins of rows, for the report's charts."""

from collections.abc import Sequence

import numpy as np

from stream_bandit.backtest.estimators import BASELINE, WeightedRows
from stream_bandit.backtest.log import NEVER, Log
from stream_bandit.backtest.measures import Measure, Payoff
from stream_bandit.backtest.replay.steps import Step
from stream_bandit.columns.kernel import Array

_MOST_BINS = 60
_LEAST_ROWS = 50  # A bin with fewer rows would have noisy shares.
_MOST_ADS = 1000  # The rarer ads are counted together.
DELAY_EDGES_MS = np.unique(np.geomspace(1, 2**32, 257).astype(np.int64))


class Curves:
    """Arrays are indexed by policy and then by bin. Policy 0 is the baseline, and the candidates follow."""

    def __init__(self, log: Log, measures: Sequence[Measure], policies: int) -> None:
        self._rows = log.rows
        bins = min(_MOST_BINS, max(1, log.rows // _LEAST_ROWS))
        ad_ids = log.catalog.ad_ids
        charted = sorted(range(len(ad_ids)), key=lambda ad_index: -log.shown[ad_ids[ad_index]])[:_MOST_ADS]
        self.ad_ids = [ad_ids[ad_index] for ad_index in charted]
        self._column = np.full(len(ad_ids) + 1, len(charted))
        self._column[charted] = np.arange(len(charted))
        self.shown = np.zeros((policies, bins, len(charted) + 1))
        self._counts, self._weights = np.zeros(bins), np.zeros((policies, bins))
        self._earned = {measure: np.zeros((policies, bins)) for measure in measures}
        self.start, self.ends = NEVER, np.full(bins, -NEVER)
        # Each click is counted at the first edge that is at or after its delay.
        self.delays = np.zeros(len(DELAY_EDGES_MS), np.int64)

    def add(self, step: Step, weighted: Sequence[WeightedRows], payoffs: dict[Measure, Payoff]) -> None:
        bins, time = len(self.ends), step.requests.time
        row_bin = step.serial * bins // self._rows
        self._counts += np.bincount(row_bin, minlength=bins)
        for policy, rows in enumerate(weighted):
            cell = row_bin * self.shown.shape[2] + self._column[rows.ad]
            np.add.at(self.shown[policy].reshape(-1), cell, weighted[BASELINE].weight)
            self._weights[policy] += np.bincount(row_bin, rows.weight, bins)
            for measure, payoff in payoffs.items():
                self._earned[measure][policy] += np.bincount(row_bin, rows.weight * payoff.at(rows.clicks), bins)
        self.start = min(self.start, int(time[0]))
        np.maximum.at(self.ends, row_bin, time)
        clicked = step.clicked
        np.add.at(self.delays, np.searchsorted(DELAY_EDGES_MS, step.click_time[clicked] - time[clicked]), 1)

    @property
    def rows_so_far(self) -> Array:
        """The number of rows up to the end of each bin."""
        rows: Array = self._counts.cumsum()
        return rows

    def earned_so_far(self, measure: Measure, policy: int) -> Array:
        """Return the total up to the end of each bin.

        One factor scales the whole curve, so it never falls, and its end is the self-normalised estimate.
        """
        scale = self._weights[BASELINE].sum() / max(self._weights[policy].sum(), 1e-300)
        earned: Array = self._earned[measure][policy].cumsum() * scale / measure.unit
        return earned

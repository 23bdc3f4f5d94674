"""Tells the learner of each try, click and step of exposure, unless its impression lies in a gap."""

from collections.abc import Callable

import numpy as np

from stream_bandit.columns.kernel import Array
from stream_bandit.engine import gaps
from stream_bandit.engine.catalog import Catalog
from stream_bandit.engine.impressions import AWAITS_RENDER, CLICKED, OpenImpressions, exposure_at
from stream_bandit.engine.renders import Renders
from stream_bandit.evidence import CLICKS, EXPOSURE, TRIES, Feedback

_GAP_MEMORY_MS = 86_400_000  # past the horizon, for a shard that is adopted long after its checkpoint
_FEEDBACK_ROWS = 65_536  # Bounds the temporary arrays when a whole window changes level at once.

Learner = Callable[[Feedback], None]


class Teacher:
    """Only fits and checkpoints read the tries, so those of new impressions wait to be taught all at once."""

    def __init__(self, impressions: OpenImpressions, renders: Renders, catalog: Catalog, learn: Learner) -> None:
        self._impressions, self._renders, self._catalog, self._learn = impressions, renders, catalog, learn
        self.gaps = gaps.NO_GAPS  # Impressions inside these are in the books, and nowhere else in the ledger.
        self.rolled_back = gaps.NO_GAPS  # Likewise, but what they had taught was taken out of the ledger for us.
        self.untaught = 0  # how many of the last impressions still have their try to be taught

    def teach(self, column: int, rows: Array, amounts: Array) -> None:
        if len(self.gaps) or len(self.rolled_back):
            times = self._impressions["time"][rows]
            taught = ~(gaps.inside(self.gaps, times) | gaps.inside(self.rolled_back, times))
            rows, amounts = rows[taught], amounts[taught]
        self._tell(column, rows, amounts)

    def catch_up(self) -> None:
        """Call this before the tries are read, and before rows are removed or others are put behind them."""
        if self.untaught:
            rows = np.arange(len(self._impressions) - self.untaught, len(self._impressions))
            self.untaught = 0
            if self._renders.in_use:  # Each of those is taught with its render.
                rows = rows[self._impressions["marks"][rows] & AWAITS_RENDER == 0]
            self.teach(TRIES, rows, np.ones(len(rows)))

    def toggle_gap(self, time: int, cutoffs: Array) -> None:
        self.catch_up()
        before, self.gaps = self.gaps, gaps.toggled(self.gaps, time)
        self.relearn(before, cutoffs)

    def relearn(self, old_gaps: Array, cutoffs: Array, first: int = 0) -> None:
        """Add or take back all that was taught of the rows that have left or entered a gap."""
        if np.array_equal(old_gaps, self.gaps):
            return
        times = self._impressions["time"][first:]
        sign = gaps.inside(old_gaps, times).astype(np.int8) - gaps.inside(self.gaps, times)
        moved = np.flatnonzero(sign * ~gaps.inside(self.rolled_back, times))
        moved = moved[~self._renders.unseen(moved + first)]
        rows, amounts = moved + first, sign[moved].astype(np.float64)
        clicked = self._impressions["marks"][rows] & CLICKED != 0
        self._tell(TRIES, rows, amounts)
        self._tell(CLICKS, rows[clicked], amounts[clicked])
        self._tell(EXPOSURE, rows, amounts * exposure_at(times[moved], cutoffs))

    def forget_gaps(self, horizon: int) -> None:
        if len(self.gaps):
            self.gaps = gaps.since(self.gaps, horizon - _GAP_MEMORY_MS)

    def _tell(self, column: int, rows: Array, amounts: Array) -> None:
        for start in range(0, len(rows), _FEEDBACK_ROWS):
            part = slice(start, start + _FEEDBACK_ROWS)
            self._learn(
                Feedback(column, amounts[part], *self._impressions.describe(rows[part], self._catalog.index.keys))
            )

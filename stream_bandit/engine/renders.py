"""Which decisions still wait to be displayed. Until then they are neither billed nor learned from."""

from stream_bandit.columns.kernel import Array
from stream_bandit.engine.impressions import AWAITS_RENDER, RENDERED, OpenImpressions

RENDER_GRACE_MS = 60_000  # past the window, before a decision with no render gives back what it reserved


class Renders:
    def __init__(self, impressions: OpenImpressions) -> None:
        self._impressions = impressions
        self.in_use = False  # whether any impression has had to wait for a render

    def unseen(self, rows: Array) -> Array:
        unseen: Array = self._impressions["marks"][rows] & (AWAITS_RENDER | RENDERED) == AWAITS_RENDER
        return unseen

    def seen(self, rows: Array) -> Array | slice:
        """An index that keeps, of these rows, those that count as shown."""
        return ~self.unseen(rows) if self.in_use else slice(None)

    def lapsed(self, rows: Array, cutoff: int) -> Array:
        """Which of these have given back what they reserved. To count one now could overspend."""
        lapsed: Array = self.unseen(rows) & (self._impressions["time"][rows] <= cutoff)
        return lapsed

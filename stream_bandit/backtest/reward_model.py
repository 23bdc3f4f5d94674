"""A plain model of click rates. Doubly robust starts from it, and made-up tries draw their outcomes from it."""

import numpy as np

from stream_bandit.columns.kernel import Array


class RewardModel:
    """Each ad's click rate in the rows so far, shrunk toward the overall one."""

    _PRIOR_CLICKS = 5

    def __init__(self, ads: int) -> None:
        self._shown, self._clicks = np.zeros((2, ads + 1))

    def predict(self) -> tuple[float, Array]:
        overall = float(self._clicks.sum() / (self._shown.sum() + 1))
        prior_rows = self._PRIOR_CLICKS / max(overall, 1e-9)
        return overall, (self._clicks + overall * prior_rows) / (self._shown + prior_rows)

    def add(self, ad: Array, clicked: Array) -> None:
        np.add.at(self._shown, ad, 1.0)
        np.add.at(self._clicks, ad[clicked], 1.0)

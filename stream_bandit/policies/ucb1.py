"""UCB1: show the ad whose rate plus sqrt(2 ln n / tries) is highest.

Reference: Auer, Cesa-Bianchi and Fischer, Finite-time Analysis of the Multiarmed Bandit Problem (2002).
"""

import numpy as np
from pydantic import Field

from stream_bandit.columns.kernel import Array
from stream_bandit.evidence import Evidence
from stream_bandit.policies.ranking import ALMOST_UNTRIED, UpperBound


class Ucb1(UpperBound):
    name = "ucb1"

    c: float = Field(1.0, gt=0, le=100)  # scales the bonus

    def bounds(self, evidence: Evidence, horizon: int) -> tuple[Array, Array, Array]:
        tries, clicks, exposure = evidence.counts()
        tries = np.maximum(tries, ALMOST_UNTRIED)
        return clicks / np.maximum(exposure, 1), self.c * np.sqrt(2 * np.log(tries.sum() + horizon + 1) / tries), tries

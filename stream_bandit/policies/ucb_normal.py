"""Show the ad whose rate plus two standard errors is highest."""

import numpy as np
from pydantic import Field

from stream_bandit.columns.kernel import Array
from stream_bandit.evidence import Evidence
from stream_bandit.policies.ranking import UpperBound
from stream_bandit.policies.rates import overall_rate, smoothed_rates


class UcbNormal(UpperBound):
    name = "ucb-normal"

    z: float = Field(2.0, gt=0, le=100)  # standard errors

    def bounds(self, evidence: Evidence, horizon: int) -> tuple[Array, Array, Array]:
        tries, clicks, exposure = evidence.counts()
        # Without smoothing, an ad with no clicks yet would have a standard error of 0, and never be shown again.
        rate, tries = smoothed_rates(clicks, exposure), tries + 1 / overall_rate(clicks, exposure)
        return rate, self.z * np.sqrt(rate * (1 - rate) / tries), tries

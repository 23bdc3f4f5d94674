"""Always one ad. Where it is not eligible, the others rotate evenly."""

from numpy.random import Generator
from pydantic import Field

from stream_bandit.columns.hashing import key_of
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import Evidence, Groups
from stream_bandit.policies.base import Model, Policy


class Fixed(Policy):
    name = "fixed"
    shortlist = 1024

    ad: str = Field(min_length=1)

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        return {"priority": (evidence.ad_keys == key_of(self.ad)).astype(float)}

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        chosen: Array = model["priority"][groups.ads]
        return chosen

"""A fixed share of decisions at random, and the rest to the highest estimate."""

from pydantic import Field

from stream_bandit.columns.kernel import Array
from stream_bandit.evidence import Evidence, Groups
from stream_bandit.policies.base import Model
from stream_bandit.policies.greedy import Greedy


class EpsilonGreedy(Greedy):
    name = "epsilon-greedy"

    epsilon: float = Field(0.1, ge=0, le=1)

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        return (1 - self.epsilon) * super().probabilities(model, evidence, groups)

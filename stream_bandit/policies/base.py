"""What the engine asks of a policy."""

from abc import ABC, abstractmethod
from typing import ClassVar, TypeAlias

from numpy.random import Generator
from pydantic import BaseModel, ConfigDict

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import Evidence, Feedback, Groups, Ledger

Model: TypeAlias = Arrays


class Policy(BaseModel, ABC):
    """A policy's fields are its parameters. It holds no state, and knows nothing of delays or eligibility.

    State lives in three places, all of which a snapshot keeps:
    - the ledger, for sums. Every worker sees them, and a rollback rewinds them;
    - `memory`, for what depends on order. It stays with the worker's shards, is empty after a change of
      policy, outlives a rollback, and must name ads by key, since positions change;
    - the model, which is derived from those two and can be fitted again at any time.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: ClassVar[str]
    contextual: ClassVar[bool] = False
    # Of more eligible ads than this, only those with the highest model["priority"] reach `probabilities`.
    shortlist: ClassVar[int] = 1024

    @abstractmethod
    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        """Prepare for about the next `horizon` decisions. The model must have a "priority" for each ad."""

    @abstractmethod
    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        """The chance of each entry of `groups.ads`. What a row leaves of 1 is spread over all eligible ads."""

    def learn(self, feedback: Feedback, ledger: Ledger, memory: Arrays) -> None:
        """Keep what the shared evidence does not. Most policies need nothing more."""

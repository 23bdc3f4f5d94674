"""Stands between the engine and a user's own policy.

The engine's loops trust the shapes that a policy returns, and treat a NaN as 0. A mistake in a user's policy would
then pass for even rotation, or fail at the next checkpoint. Here it is an error that names the mistake. A
worker reports the error and rotates the ads evenly, since one odd request must not stop it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from stream_bandit.columns.bundle import nest, section
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.errors import PolicyError
from stream_bandit.evidence import Evidence, Groups, Impressions
from stream_bandit.policies.base import Contribution, Model, Policy

_ROUNDING = 1e-3  # A row may sum to this much more than 1, since a model may work in single precision.
_FAILED = "fit_failed"


class Guarded(Policy):
    """A user's policy, which is shown no padding and whose results are checked."""

    policy: Policy
    on_failure: Callable[[Exception], None] | None = None  # If this is set, errors go to it and are not raised.

    @property
    def contextual(self) -> bool:  # type: ignore[override]
        return self.policy.contextual

    @property
    def shortlist(self) -> int:  # type: ignore[override]
        return self.policy.shortlist

    @property
    def reads_requests(self) -> bool:
        return self.policy.contextual

    @property
    def recent_clicks_kept(self) -> int:
        return self.policy.recent_clicks_kept

    def statistics(self, column: int, impressions: Impressions, memory: Mapping[str, Array]) -> Iterable[Contribution]:
        return self.policy.statistics(column, impressions, memory)

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        with self._reporting_failure():
            changed = dict(memory)  # A value that cannot be stored must never reach a checkpoint.
            model = self._storable("the model that fit returns", self.policy.fit(evidence, changed, horizon, rng))
            changed = self._storable("memory", changed)
            memory.clear()
            memory.update(changed)
            priority = model.get("priority", np.empty(0))
            if self.shortlist < Policy.shortlist and priority.shape != (evidence.ads,):
                raise self._error('it sets a shortlist, so fit must return a "priority" with a number for each ad')
            # The engine keeps arrays of its own in the model, so the user's are nested to leave them any name.
            return {**nest(own=model), "priority": priority}
        return {_FAILED: np.empty(0), "priority": np.zeros(evidence.ads)}

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        """Ask the policy once for each number of eligible ads, so that all the entries that it sees are real."""
        own, chances = section(model, "own"), np.zeros(groups.ads.shape)
        if _FAILED in model:
            with self._reporting_failure():
                raise self._error("its last fit failed")
            return chances
        for width in np.unique(groups.count).tolist():
            rows = np.flatnonzero(groups.count == width)
            unpadded = replace(
                groups,
                ads=groups.ads[rows, :width],
                count=groups.count[rows],
                features=groups.features[rows],
                lift=groups.lift[rows],
                requests=groups.requests and groups.requests.take(rows),
            )
            with self._reporting_failure():  # The engine spreads a row of zeros evenly.
                returned = self.policy.probabilities(own, evidence, unpadded)
                chances[rows, :width] = self._valid(returned, (len(rows), width))
        return chances

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.on_failure is None:
                raise
            self.on_failure(error)

    def _valid(self, returned: Any, shape: tuple[int, int]) -> Array:
        chances = np.asarray(returned)
        if chances.shape != shape or chances.dtype.kind not in "biuf":
            found = f"{chances.dtype} in the shape {chances.shape}" if chances.ndim else repr(returned)
            raise self._error(f"probabilities must return numbers in the shape of groups.ads, {shape}, not {found}")
        if not (chances >= 0).all():
            raise self._error(f"probabilities returned {chances[~(chances >= 0)][0]}, which is not a probability")
        if (total := chances.sum(axis=1, dtype=float).max()) > 1 + _ROUNDING:
            raise self._error(f"probabilities returned a row that sums to {total:.4g}, and the most allowed is 1")
        return chances

    def _storable(self, what: str, values: Any) -> Arrays:
        """Return the values as arrays that a snapshot or a checkpoint can hold."""
        if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
            raise self._error(f"{what} must be a dict of arrays by name")
        arrays = {name: np.asarray(value) for name, value in values.items()}
        for name, array in arrays.items():
            if array.dtype.kind not in "biuf":
                raise self._error(f"{what} can hold only arrays of numbers, and {name!r} is not one")
        return arrays

    def _error(self, cause: str) -> PolicyError:
        return PolicyError(f"The policy {type(self.policy).__qualname__} cannot be used: {cause}.")


def with_fallback(policy: Policy, on_failure: Callable[[Exception], None]) -> Policy:
    """Return the policy so that, if it is a user's and fails, `on_failure` is told and the ads are rotated evenly."""
    return Guarded(policy=policy.policy, on_failure=on_failure) if isinstance(policy, Guarded) else policy

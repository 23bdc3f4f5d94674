"""Turns outcomes into evidence for the policy: a try for each ad shown, its click, and its exposure as it ages."""

from collections.abc import Callable
from typing import ClassVar, Final

import numpy as np

from stream_bandit.columns.bundle import nest, section
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.join.events import OutcomeKind, Outcomes
from stream_bandit.engine.join.impressions import INVALID, RENDERED
from stream_bandit.engine.join.join import Join
from stream_bandit.engine.outcomes.predictor import Predictor
from stream_bandit.engine.state import State
from stream_bandit.evidence import CLICKS, EXPOSURE, TRIES, Feedback, Impressions, Ledger
from stream_bandit.policies import Policy, describes, policy_text

_FEEDBACK_ROWS = 8192  # The temporary arrays for this many rows stay in the processor's cache.


class Learner:
    scope: Final = "per_worker"
    kinds: ClassVar[tuple[OutcomeKind, ...]] = (OutcomeKind.SHOWN, OutcomeKind.CLICKED, OutcomeKind.AGED)
    takes_corrections: ClassVar[bool] = True

    def __init__(
        self,
        policy: Policy,
        join: Join,
        catalog: Catalog,
        ledger: Ledger,
        predictor: Predictor,
        on_feedback: Callable[[int, int], None],
    ) -> None:
        """`on_feedback` is told the ledger column and the number of rows of each thing learned."""
        self.policy, self._policy_text = policy, policy_text(policy)
        self.memory: Arrays = {}  # The policy's own state that depends on the order of events.
        self._impressions, self._gaps = join.impressions, join.gaps
        self._catalog, self._ledger, self._predictor, self._on_feedback = catalog, ledger, predictor, on_feedback
        # Only fits and checkpoints read the tries, so new ones are buffered and learned in one go.
        self._buffered_tries: list[Array] = []

    def apply(self, outcomes: Outcomes) -> None:
        kind, _, rows, sign, exposure, _, is_correction = self.learnable(outcomes)
        if kind is OutcomeKind.SHOWN and not is_correction:
            self._buffered_tries.append(rows)
        elif kind is not OutcomeKind.AGED:
            self._learn(TRIES if kind is OutcomeKind.SHOWN else CLICKS, rows, np.full(len(rows), float(sign)))
        if exposure is not None:
            if kind is OutcomeKind.SHOWN:
                rows, exposure = rows[exposure > 0], exposure[exposure > 0]
            self._learn(EXPOSURE, rows, exposure if sign > 0 else -exposure)

    def learn_totals(self, impressions: Impressions, tries: Array, clicks: Array) -> None:
        """Learn from rows that each stand for so many tries and clicks. No more clicks will come for them."""
        for column, amounts in ((TRIES, tries), (EXPOSURE, tries), (CLICKS, clicks)):
            if len(rows := np.flatnonzero(amounts)):
                key, ad_key, propensity = (
                    own[rows] for own in (impressions.key, impressions.ad_key, impressions.propensity)
                )
                self._add(Feedback(column, amounts[rows], key, ad_key, propensity, impressions.features.take(rows)))
                self._on_feedback(column, round(amounts.sum()))

    def learnable(self, outcomes: Outcomes) -> Outcomes:
        """Leave out the impressions that have not been displayed, had an invalid click, or lie in a gap."""
        if self._impressions.uses_renders and outcomes.kind is OutcomeKind.AGED:
            outcomes = outcomes.where(self._impressions.has(RENDERED, outcomes.rows))
        if self._impressions.has_invalid and not outcomes.is_correction:
            outcomes = outcomes.where(~self._impressions.has(INVALID, outcomes.rows))
        if self._gaps and not outcomes.is_correction:
            outcomes = outcomes.where(~self._gaps.contain(outcomes.column("time")))
        return outcomes

    def flush(self) -> None:
        """Learn the buffered tries. Call this before tries are read, and before the join renumbers its rows."""
        if self._buffered_tries:
            rows, self._buffered_tries = np.concatenate(self._buffered_tries), []
            self._learn(TRIES, rows, np.ones(len(rows)))

    def save(self, changes_only: bool) -> State:
        buffered = np.concatenate([np.empty(0, np.int64), *self._buffered_tries])
        return {"policy": self._policy_text, "buffered_tries": buffered, **nest(memory=self.memory)}

    def load(self, state: State) -> None:
        self._buffered_tries = [state["buffered_tries"]]
        if describes(state["policy"], self.policy):
            self.memory = section(state, "memory")

    def _learn(self, column: int, rows: Array, amounts: Array) -> None:
        for start in range(0, len(rows), _FEEDBACK_ROWS):
            part = slice(start, start + _FEEDBACK_ROWS)
            feedback = Feedback(
                column, amounts[part], *self._impressions.describe(rows[part], self._catalog.index.keys)
            )
            self._add(feedback)
        self._on_feedback(column, len(rows))

    def _add(self, feedback: Feedback) -> None:
        feedback.add_to(self._ledger)
        self.policy.learn(feedback, self._ledger, self.memory)
        self._predictor.learn(feedback)

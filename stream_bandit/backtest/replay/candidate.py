"""A policy under test: what it would have done with each row, and which rows it may learn from."""

from collections import Counter
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from stream_bandit.backtest.estimators import WeightedRows
from stream_bandit.backtest.log import COLUMN, NEVER, Log
from stream_bandit.backtest.measures import CLICK_RATE, Measure, Payoff
from stream_bandit.backtest.replay.engine import ReplayEngine
from stream_bandit.backtest.replay.imputation import ImputedFeedback
from stream_bandit.backtest.replay.steps import Step
from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.engine import Options, Probabilities
from stream_bandit.errors import InvalidInput
from stream_bandit.policies import Policy, PolicyLike, load_policy, policy_text
from stream_bandit.policies.fixed import Fixed
from stream_bandit.policies.random import Random

# This keeps a candidate's draws independent of a logging run that had the same seed.
_STREAM = 0xBAC

# The policies to try, by name. Text is the column of the log that holds a policy's probabilities.
Contenders: TypeAlias = dict[str, Policy | str]


def load_contenders(policies: Iterable[PolicyLike]) -> Contenders:
    """Load the policies that a user named. Text that is repeated counts once, and objects alike are numbered."""
    contenders: Contenders = {}
    uses: Counter[str] = Counter()
    for given in policies:
        if not isinstance(given, str):
            uses[name := policy_text(policy := load_policy(given))] += 1
            contenders[f"{name} #{uses[name]}" if name in contenders else name] = policy
        elif given not in contenders:
            uses[given] += 1
            if given.strip() == COLUMN:
                raise InvalidInput("Write column:NAME, with the column that holds the policy's probabilities.")
            contenders[given] = given.removeprefix(COLUMN).strip() if given.startswith(COLUMN) else load_policy(given)
    if not contenders:
        raise InvalidInput("No policy was given. Name at least one, such as auto.")
    return contenders


@kernel
def _modelled(block: Probabilities, lifts: Array, logged: Array) -> tuple[Array, Array]:
    """Return, for each row, the modelled lift of the policy's choice and of the logged ad.

    A lift is an ad's modelled reward less the average ad's. An ad that is not on the shortlist has a lift of 0.
    """
    of_group = np.zeros(len(block.even))
    for group in range(len(of_group)):
        for entry in range(block.listed[group]):
            chance = block.chance[group, entry] + block.even[group] / block.eligible[group]
            of_group[group] += chance * lifts[block.ads[group, entry]]
    of_logged = np.zeros(len(logged))
    for at, group in enumerate(block.group):
        whole = block.listed[group] == block.eligible[group]
        if logged[at] >= 0 and (whole or logged[at] in block.ads[group, : block.listed[group]]):
            of_logged[at] = lifts[logged[at]]
    return of_group[block.group], of_logged


class Candidate:
    """One policy, with an engine of its own that learns as the log is replayed."""

    def __init__(self, policy: Policy, log: Log, options: Options) -> None:
        self.learns = not isinstance(policy, Fixed | Random)
        self.only_ad = policy.ad if isinstance(policy, Fixed) else None
        # A fixed policy shows only its ad, unless the user asked for a floor.
        floor = 0.0 if self.only_ad and "floor" not in options.model_fields_set else options.floor
        engine_seed, own_seed = np.random.SeedSequence([options.seed or 0, _STREAM]).generate_state(2).tolist()
        self._engine = ReplayEngine(log, options.model_copy(update={"floor": floor, "seed": engine_seed}), policy)
        self.rng = np.random.default_rng(own_seed)
        self._ads, self._heaviest = log.catalog.ad_index, log.heaviest or 1
        self._log_rows = log.rows
        self._imputed = ImputedFeedback(self._engine.core, self._ads.keys, self.rng)

    def weigh(self, step: Step, payoffs: dict[Measure, Payoff], overall: float, rates: Array) -> WeightedRows:
        """Return the policy's weight for each row of the step. As it goes, it learns from a sample of the rows.

        `overall` and `rates` [ads + 1] are modelled click rates, from a model that has not seen this step.
        """
        parts = []
        for rows in step.lessons(self._log_rows) if self.learns else [slice(0, len(step))]:
            paid = {measure: Payoff(own.per_click[rows], own.per_impression[rows]) for measure, own in payoffs.items()}
            parts.append(self._weigh_and_learn(step.part(rows), paid, overall, rates))
        if len(parts) == 1:
            return parts[0]
        weight, clicks, robust, drawn = zip(*parts, strict=True)
        terms = {measure: np.concatenate([own[measure] for own in robust]) for measure in robust[0]}
        return WeightedRows(np.concatenate(weight), np.concatenate(clicks), terms, np.concatenate(drawn))

    def _weigh_and_learn(
        self, step: Step, payoffs: dict[Measure, Payoff], overall: float, rates: Array
    ) -> WeightedRows:
        engine, rows = self._engine, len(step)
        choices = engine.choices_for(step)
        # The engine numbers only the active ads, so `logged` is in its numbers and `ad_index` maps them to the log's.
        logged = np.append(choices.ads.find(self._ads.keys), -1)[step.ad]
        ad_index = self._ads.find(choices.ads.keys)
        ads = [measure.of_ads(choices.ads.click_micros, choices.ads.impression_micros) for measure in payoffs]
        average = [float(payoff.at(np.array(overall)).sum()) / max(1, len(ad_index)) for payoff in ads]
        lifts = [payoff.at(rates[ad_index]) - level for payoff, level in zip(ads, average, strict=True)]
        ad_index = np.append(ad_index, -1)
        chance, drawn_chance, eligible = np.zeros((3, rows))
        expected, predicted = np.zeros((2, len(payoffs), rows))
        drawn = np.full(rows, -1)
        for block in choices.blocks:
            at = block.requests if len(block.requests) < rows else slice(None)
            chance[at] = choices.chances_of(block, logged[at])
            picks, drawn_chance[at], _ = choices.draw(block, self.rng)
            drawn[at], eligible[at] = ad_index[picks], block.eligible[block.group]
            for measure, lift in enumerate(lifts):
                expected[measure, at], predicted[measure, at] = _modelled(block, lift, logged[at])

        if step.outcomes is not None:  # Every ad's outcome is known, so the drawn ad needs no weight.
            clicked = step.outcomes[np.arange(rows), drawn] & (drawn >= 0)
            click_time = np.where(clicked, step.requests.time, NEVER)
            engine.record_shown(step, choices, np.flatnonzero(drawn >= 0), drawn, drawn_chance, click_time)
            return WeightedRows(np.ones(rows), clicked * 1.0, {CLICK_RATE: clicked * 1.0}, drawn)

        propensity, sample_weight = step.propensity, step.sample_weight
        weight, clicks = chance / propensity, step.clicked * 1.0
        # The candidate learns from a row with probability min(1, weight). So it sees no more of an ad than it would
        # have shown itself, and pays for its own exploration. The logging policy would see every row.
        # Rows that were sampled more generously than others are thinned, so that it learns the true rates.
        if self.learns:
            seen = np.flatnonzero(self.rng.random(rows) * self._heaviest < np.minimum(weight, 1) * sample_weight)
            engine.record_shown(step, choices, seen, step.ad, np.minimum(chance, propensity), step.click_time)
            self._imputed.impute(step, drawn, step.ad[seen])
        weight *= sample_weight
        robust = {
            measure: sample_weight * (average[at] * (eligible > 0) + expected[at])
            + weight * (payoff.at(clicks) - average[at] - predicted[at])
            for at, (measure, payoff) in enumerate(payoffs.items())
        }
        return WeightedRows(weight, clicks, robust, drawn)

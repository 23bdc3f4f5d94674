"""A policy under test: what it would have done with each row, and which rows it may learn from."""

import numpy as np

from stream_bandit.backtest.estimators import WeightedRows
from stream_bandit.backtest.log import NEVER, Log
from stream_bandit.backtest.measures import CLICK_RATE, Measure, Worth
from stream_bandit.backtest.replay.engine import ReplayEngine
from stream_bandit.backtest.replay.imputation import ImputedFeedback
from stream_bandit.backtest.replay.steps import Step
from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.engine import Options, Probabilities
from stream_bandit.policies import parse_policy
from stream_bandit.policies.fixed import Fixed
from stream_bandit.policies.random import Random

# Keeps our draws apart from those of a logging run that had the same seed.
_STREAM = 0xBAC


@kernel
def _modelled(block: Probabilities, lifts: Array, logged: Array) -> tuple[Array, Array]:
    """The modelled lift of the policy's choice, and of the logged ad. An ad off the shortlist has none."""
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
    def __init__(self, name: str, log: Log, options: Options) -> None:
        policy = parse_policy(name)
        self.name = name
        self._learns = not isinstance(policy, Fixed | Random)
        self.only_ad = policy.ad if isinstance(policy, Fixed) else None
        # "Always this ad" means always, unless a floor was asked for.
        self._floor = 0.0 if self.only_ad and "floor" not in options.model_fields_set else options.floor
        engine_seed, own_seed = np.random.SeedSequence([options.seed or 0, _STREAM]).generate_state(2).tolist()
        changes = {"policy": name, "floor": self._floor, "seed": engine_seed}
        self._learner, self.rng = ReplayEngine(log, options.model_copy(update=changes)), np.random.default_rng(own_seed)
        self._ads = log.catalog.ad_index
        self._shortfall = ImputedFeedback(self._learner.core, self._ads.keys, self.rng)
        self.ineligible = 0  # rows whose logged ad the rebuilt rules do not allow

    def play(self, step: Step, worths: dict[Measure, Worth], overall: float, rates: Array) -> WeightedRows:
        """`overall` and `rates`, by slot, are a model of the click rate that has not seen this step."""
        learner, rows = self._learner, len(step)
        choices = learner.reach(step)
        logged = np.where(step.ad < 0, -1, choices.ads.find(self._ads.keys[step.ad]))
        places = self._ads.find(choices.ads.keys)
        ads = [measure.of_ads(choices.ads.click_micros, choices.ads.impression_micros) for measure in worths]
        usual = [float(worth.at(np.array(overall)).sum()) / max(1, len(places)) for worth in ads]
        lifts = [worth.at(rates[places]) - level for worth, level in zip(ads, usual, strict=True)]
        places = np.append(places, -1)
        chance, own_chance, eligible = np.zeros((3, rows))
        expected, predicted = np.zeros((2, len(worths), rows))
        own = np.full(rows, -1)
        for block in choices.blocks:
            at = block.requests
            chance[at] = choices.chances_of(block, logged[at])
            drawn, own_chance[at], _ = choices.draw(block, self.rng)
            own[at], eligible[at] = places[drawn], block.eligible[block.group]
            for measure, lift in enumerate(lifts):
                expected[measure, at], predicted[measure, at] = _modelled(block, lift, logged[at])

        if step.outcomes is not None:
            clicked = step.outcomes[np.arange(rows), own] & (own >= 0)
            click_time = np.where(clicked, step.requests.time, NEVER)
            learner.show(step, choices, np.flatnonzero(own >= 0), own, own_chance, click_time)
            return WeightedRows(np.ones(rows), clicked * 1.0, {CLICK_RATE: clicked * 1.0}, own)

        self.ineligible += rows - int(np.count_nonzero(choices.are_eligible(np.arange(rows), logged)))
        propensity = np.where(np.isnan(step.propensity), 1 / np.maximum(eligible, 1), step.propensity)
        weight, clicks = chance / propensity, step.clicked * 1.0
        # It learns from a row with probability min(1, weight). So it sees no more of an ad than it would have
        # shown by itself, and pays for its own exploration; and the logging policy itself would see every row.
        if self._learns:
            seen = np.flatnonzero(self.rng.random(rows) < weight)
            learner.show(step, choices, seen, step.ad, np.minimum(chance, propensity), step.click_time)
            self._shortfall.make_up(step, own, step.ad[seen])
        robust = {
            measure: usual[at] * (eligible > 0) + expected[at] + weight * (worth.at(clicks) - usual[at] - predicted[at])
            for at, (measure, worth) in enumerate(worths.items())
        }
        return WeightedRows(weight, clicks, robust, own)

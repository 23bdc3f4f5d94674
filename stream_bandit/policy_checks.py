"""The checks that every policy must pass, whether it is built in or a user's own.

Each check drives an `Engine` with seeded traffic. The engine itself refuses probabilities that are not valid.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stream_bandit.columns.kernel import Array
from stream_bandit.engine import Engine
from stream_bandit.errors import InvalidInput, PolicyError
from stream_bandit.policies import Policy, PolicyLike, load_policy, policy_text

_NOON = 1_750_000_000_000
_BATCH = 500
_FEWEST_ADS = 4
_MEASURED_ADS = 6  # With so few, the floor alone shows each ad often enough to measure its share.


class _Unmet(Exception):
    """A check's expectation does not hold."""


@dataclass(frozen=True)
class _Trial:
    """A policy, with the ads and the values that its requests are made from."""

    policy: Policy
    ad_ids: list[str]
    context: dict[str, list[Any]]
    numbers: dict[str, list[Any]]

    def engine(self, ad_ids: Sequence[str] | None = None, **options: Any) -> Engine:
        engine = Engine(self.policy, window_s=60, seed=1, **options)
        ads = enumerate(ad_ids or self.ad_ids)
        engine.upsert_ads({"ad_id": ad_id, "features": {"kind": str(at % 2)}} for at, ad_id in ads)
        return engine

    def features(self, seed: int, size: int) -> dict[str, dict[str, Array]]:
        """Return the `context` and `numbers` of so many requests, drawn from the given values."""
        rng = np.random.default_rng([seed, 1])
        return {
            field: {name: np.array(values, object)[rng.integers(len(values), size=size)] for name, values in of.items()}
            for field, of in (("context", self.context), ("numbers", self.numbers))
        }

    def serve(
        self, engine: Engine, step: int, rates: Mapping[str, float], size: int = _BATCH, **columns: Any
    ) -> tuple[Array, Array]:
        """Serve a batch ten seconds after the last, and click on it at these rates. Returns ads and propensities."""
        ids, now = np.arange(size) + (step << 32), _NOON + 10_000 * step
        out = engine.decide(ids, now, **(self.features(step, size) | columns))
        chance = np.array([rates.get(ad_id, 0) for ad_id in out.ad_id])
        engine.observe_clicks(ids[np.random.default_rng(step).random(size) < chance], now + 2000)
        return out.ad_id, out.propensity

    def play(self, engine: Engine, steps: Iterable[int]) -> list[tuple[Any, ...]]:
        """Serve these steps at ordinary click rates, and return each decision's ad and propensity."""
        rates = dict(zip(self.ad_ids, np.linspace(0.02, 0.1, len(self.ad_ids)).tolist(), strict=True))
        return [decision for step in steps for decision in zip(*self.serve(engine, step, rates), strict=True)]


def check_policy(
    policy: PolicyLike,
    *,
    ad_ids: Iterable[Any] = range(6),
    context: Mapping[str, Iterable[Any]] | None = None,
    numbers: Mapping[str, Iterable[float]] | None = None,
    learns: bool = False,
) -> None:
    """Run the shared checks on a policy, and raise PolicyError at the first that fails.

    `ad_ids` are ads that the policy knows. `context` and `numbers` give some values for each name that it reads, as in
    `context={"geo": ["de", "fr"]}`. With `learns`, the policy must also find the best ad from clicks alone.
    """
    ads = list(dict.fromkeys(map(str, ad_ids)))
    ads += [f"unknown-{number}" for number in range(_FEWEST_ADS - len(ads))]
    context = {"geo": ["de", "fr", "us"]} if context is None else context
    trial = _Trial(load_policy(policy), ads, _listed("context", context), _listed("numbers", numbers or {}))
    checks = {
        "the same seed gives the same decisions": _repeats_itself,
        "a restored engine goes on as the original does": _survives_a_restore,
        "ads are drawn with their logged propensities": _has_true_propensities,
        "it copes with any choice of eligible ads": _copes_with_few_eligible_ads,
        "it copes with unknown ads, and with missing or odd features": _copes_with_the_unknown,
    }
    if learns:
        checks["it finds the best ad"] = _finds_the_best_ad
    for expectation, check in checks.items():
        try:
            check(trial)
        except Exception as error:
            cause = str(error) if isinstance(error, _Unmet | PolicyError) else f"It raised {error!r}."
            raise PolicyError(f"{policy_text(trial.policy)} fails the check that {expectation}. {cause}") from error


def _listed(field: str, given: Mapping[str, Iterable[Any]]) -> dict[str, list[Any]]:
    listed = {name: list(values) for name, values in given.items() if np.iterable(values) and type(values) is not str}
    if lacking := [name for name in given if not listed.get(name)]:
        raise InvalidInput(f"{field}[{lacking[0]!r}] must be a list of one or more values.")
    return listed


def _repeats_itself(trial: _Trial) -> None:
    if trial.play(trial.engine(), range(4)) != trial.play(trial.engine(), range(4)):
        raise _Unmet("Draw random numbers only from the rng that fit is given, and keep no state in the policy.")


def _survives_a_restore(trial: _Trial) -> None:
    original = trial.engine()
    trial.play(original, range(6))
    snapshot = original.snapshot()
    expected = trial.play(original, range(6, 12))
    restored = Engine.restore(snapshot, policy=trial.policy)
    if trial.play(restored, range(6, 12)) != expected or restored.snapshot() != original.snapshot():
        raise _Unmet("Keep state only in the model that fit returns, or in memory.")


def _has_true_propensities(trial: _Trial) -> None:
    engine, size = trial.engine(trial.ad_ids[:_MEASURED_ADS], floor=0.05), 20_000
    trial.play(engine, range(3))
    alike = {field: {name: column[0] for name, column in of.items()} for field, of in trial.features(0, 1).items()}
    ads, propensity = trial.serve(engine, 3, {}, size, **alike)
    if len(set(ads)) < min(len(trial.ad_ids), _MEASURED_ADS):
        raise _Unmet("The floor did not reach every ad.")
    for ad_id in dict.fromkeys(ads):
        logged, share = propensity[ads == ad_id], np.mean(ads == ad_id)
        # A model's arithmetic may round a row differently according to its place in the batch.
        if np.ptp(logged) > 1e-4 * logged[0]:
            raise _Unmet("Equal requests got different probabilities. Return the chances, and let the engine draw.")
        if abs(share - logged[0]) > 4.5 * np.sqrt(logged[0] / size):
            raise _Unmet(f"The ad {ad_id} has a propensity of {logged[0]:.2%}, but was shown to {share:.2%}.")


def _copes_with_few_eligible_ads(trial: _Trial) -> None:
    engine, rng = trial.engine(floor=0), np.random.default_rng(0)
    trial.play(engine, range(3))
    allowed = [rng.permutation(trial.ad_ids)[: row % (_FEWEST_ADS + 1)].tolist() for row in range(_BATCH)]
    ads, _ = trial.serve(engine, 3, {}, candidates=allowed)
    if not all(ad_id in (candidates or [None]) for ad_id, candidates in zip(ads, allowed, strict=True)):
        raise _Unmet("A request did not get one of its candidates.")


def _copes_with_the_unknown(trial: _Trial) -> None:
    ad_ids = [trial.ad_ids[0], *(f"new-{number}" for number in range(12))]
    engine, rng, size = trial.engine(ad_ids[:1], floor=0), np.random.default_rng(0), 100
    for step in range(12):
        engine.upsert_ads([{"ad_id": ad_ids[step + 1], "features": {f"new{step % 3}": "x"}}])
        engine.remove_ads(ad_ids[: max(0, step - 2)])
        active = ad_ids[max(0, step - 2) : step + 2]
        usual = {name: str(values[0]) for name, values in trial.context.items()}
        context = [{}, dict.fromkeys(usual, ""), {**usual, f"unseen{step}": "1"}, {"id": str(rng.random())}]
        numbers = {"unseen": rng.choice([0, -1e300, 1e-300, 7], size)}
        # Every impression is clicked at first, and later none.
        rates = dict.fromkeys(active, float(step < 6))
        ads, propensity = trial.serve(engine, step, rates, size, context=context * (size // 4), numbers=numbers)
        if not (set(ads) <= set(active) and ((propensity > 0) & (propensity <= 1)).all()):
            raise _Unmet("A request did not get an active ad with a propensity between 0 and 1.")


def _finds_the_best_ad(trial: _Trial) -> None:
    ad_ids, steps = trial.ad_ids[:_FEWEST_ADS], 30
    # Each of two ads is the best in turn, so that a policy cannot pass by always showing the same one.
    for best in ad_ids[1:3]:
        engine, rates = trial.engine(ad_ids), dict.fromkeys(ad_ids, 0.015) | {best: 0.05}
        shown = [trial.serve(engine, step, rates)[0] for step in range(steps)]
        if (share := np.mean(np.concatenate(shown[-5:]) == best)) <= 0.7:
            raise _Unmet(
                f"After {steps * _BATCH:,} requests, an ad clicked at 5% among others at 1.5% has {share:.0%} of the "
                "traffic, and should have over 70%."
            )

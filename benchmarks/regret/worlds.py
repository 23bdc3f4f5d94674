"""Families of worlds. A seed fixes a world's size, click rate, traffic, delays and every random outcome."""

import csv
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

WINDOW_S = 1800
_FAULTY_TESTS = range(339, 1389)  # the weeks in which the archive's authors doubt the randomisation


@dataclass
class World:
    seed: int
    batch: int  # requests a step
    step_s: float
    median_delay_s: float
    delay_spread: float  # of the logarithm
    rates: np.ndarray  # [steps, ads]; 0 while an ad is out of the catalog
    ad_features: list[dict[str, str]]
    # For each context feature, how often each value comes up and what it multiplies each ad's rate by.
    shares: dict[str, np.ndarray] = field(default_factory=dict)
    lifts: dict[str, np.ndarray] = field(default_factory=dict)


def _between(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _world(rng, rates, ad_features=None, requests=None, **context):
    steps, ads = rates.shape
    return World(
        seed=int(rng.integers(2**32)),
        batch=int((requests or _between(rng, 100_000, 400_000)) / steps),
        step_s=_between(rng, 2, 24) * 3600 / steps,
        median_delay_s=_between(rng, 5, 600),
        delay_spread=rng.uniform(1, 1.8),
        rates=rates,
        ad_features=ad_features or [{}] * ads,
        **context,
    )


def _rates(rng, shape, spread=None):
    spread = spread or rng.uniform(0.25, 0.6)
    return np.minimum(_between(rng, 0.003, 0.05) * np.exp(spread * rng.normal(size=shape) - spread**2 / 2), 0.5)


def _described(rng, ads):
    """Rates and features of ads. The category explains up to half the variance, and the colour none."""
    spread, explained = rng.uniform(0.3, 0.7), rng.uniform(0, 0.5)
    category, colour = rng.integers(8, size=ads), rng.integers(5, size=ads)
    lift = np.exp(spread * np.sqrt(explained) * rng.normal(size=8))[category]
    features = [{"category": str(a), "colour": str(b)} for a, b in zip(category, colour, strict=True)]
    return np.minimum(_rates(rng, ads, spread * np.sqrt(1 - explained)) * lift, 0.5), features


def fixed(rng, steps=400):
    return _world(rng, np.tile(_rates(rng, int(_between(rng, 10, 60))), (steps, 1)))


def turnover(rng, steps=400):
    live, generations = int(_between(rng, 10, 50)), rng.uniform(2, 5)
    ads = int(live * (1 + generations))
    rates, features = _described(rng, ads)
    oldest = np.linspace(0, ads - live, steps).astype(int)[:, None]
    return _world(rng, rates * ((np.arange(ads) >= oldest) & (np.arange(ads) < oldest + live)), features)


def context(rng, steps=400):
    ads, features, useful = int(_between(rng, 8, 30)), rng.integers(3, 7), rng.integers(1, 3)
    shares, lifts = {}, {}
    for feature in range(features):
        values = rng.integers(2, 9)
        spread = rng.uniform(0.4, 0.8) if feature < useful else 0
        for_all_ads = rng.normal(0, 0.2, (values, 1))
        shares[f"f{feature}"] = rng.dirichlet(np.full(values, 3))
        lifts[f"f{feature}"] = np.exp(for_all_ads + spread * rng.normal(size=(values, ads)) - spread**2 / 2)
    return _world(rng, np.tile(_rates(rng, ads, rng.uniform(0.15, 0.4)), (steps, 1)), shares=shares, lifts=lifts)


def large(rng, steps=400):
    rates, features = _described(rng, int(_between(rng, 1000, 4000)))
    return _world(rng, np.tile(rates, (steps, 1)), features)


def drift(rng, steps=400):
    """Either all rates are dealt again a few times, or each jumps at its own times, or each wanders."""
    ads, changes, kind = int(_between(rng, 8, 40)), rng.integers(1, 5), rng.integers(3)
    if kind == 2:
        level, spread, kept = _between(rng, 0.003, 0.05), rng.uniform(0.3, 0.6), np.exp(-changes / 2 / steps)
        path = rng.normal(size=(steps, ads))
        for step in range(1, steps):
            path[step] = kept * path[step - 1] + np.sqrt(1 - kept**2) * path[step]
        return _world(rng, np.minimum(level * np.exp(spread * path - spread**2 / 2), 0.5))
    jumps = rng.uniform(0.1, 0.9, (changes, 1, ads if kind else 1)) * steps
    era = np.broadcast_to((np.arange(steps)[:, None] >= jumps).sum(axis=0), (steps, ads))
    return _world(rng, np.take_along_axis(_rates(rng, (changes + 1, ads)), era, axis=0))


@cache
def _headline_tests(path: Path):
    tests = defaultdict(list)
    with path.open() as file:
        for row in csv.DictReader(file):
            if int(row["test"]) not in _FAULTY_TESTS:
                tests[row["test"]].append(int(row["clicks"]) / int(row["impressions"]))
    return [rates for rates in tests.values() if max(rates) > min(rates)]


def headlines(rng, path, steps=100):
    """One test of the Upworthy Research Archive, its observed rates taken as the truth."""
    tests = _headline_tests(path)
    rates = rng.permutation(tests[rng.integers(len(tests))])
    return _world(rng, np.tile(rates, (steps, 1)), requests=_between(rng, 15_000, 60_000))


SIMULATED = {family.__name__: family for family in (fixed, turnover, context, large, drift)}


def draw_world(family: str, seed: int, upworthy: Path | None = None) -> World:
    rng = np.random.default_rng([seed, *family.encode()])
    return headlines(rng, upworthy) if family == "headlines" else SIMULATED[family](rng)

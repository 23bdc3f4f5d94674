"""Gamma-Poisson arithmetic: how far to believe clicks that differ from what was expected."""

import math

import numpy as np

from stream_bandit.columns.kernel import Array, kernel

_USUAL_RATE = 0.02  # assumed until the first clicks

# The variances that a family of lifts may have. The first stands for a feature that does not matter.
VARIANCES = np.array([0.003, 0.05, 0.1, 0.2, 0.3, 0.45, 0.65, 1.0]) ** 2


def overall_rate(clicks: Array, exposure: Array) -> float:
    return float((clicks.sum() + 1) / (exposure.sum() + 1 / _USUAL_RATE))


def smoothed_rates(clicks: Array, exposure: Array) -> Array:
    """Each ad starts with one click's worth of evidence that it is average."""
    rates: Array = (clicks + 1) / (exposure + 1 / overall_rate(clicks, exposure))
    return rates


def shrunk_lift(clicks: Array, expected: Array, variance: Array | float) -> Array:
    """The posterior mean of a factor whose prior has mean 1 and this variance."""
    lift: Array = (1 + variance * clicks) / (1 + variance * expected)
    return lift


def say(expected: Array, variance: Array | float) -> Array:
    """How much each click says about what units share, when each also has a factor of its own."""
    weight: Array = 1 / (1 + variance * expected)
    return weight


@kernel
def _log_rising(starts: Array, steps: Array) -> Array:
    result = np.zeros(len(starts))
    for at in range(len(starts)):
        if steps[at]:
            result[at] = math.lgamma(starts[at] + steps[at]) - math.lgamma(starts[at])
    return result


def log_evidence(clicks: Array, expected: Array, variance: Array | float) -> Array:
    """The negative binomial log likelihood, less log(expected ** clicks / clicks!). Arguments broadcast."""
    shape, clicks, expected = np.broadcast_arrays(1 / variance, clicks, expected)
    rising = _log_rising(shape.flatten(), clicks.flatten()).reshape(shape.shape)
    result: Array = rising - clicks * np.log(shape) - (shape + clicks) * np.log1p(expected / shape)
    return result


def posterior(log_weights: Array) -> Array:
    """Probabilities along the first axis."""
    weights = np.exp(log_weights - log_weights.max(axis=0))
    shares: Array = weights / weights.sum(axis=0)
    return shares


def feature_variance(log_likelihood: Array, features: int) -> Array:
    """The posterior mean over VARIANCES, the first axis. Of many features, only a few are expected to matter."""
    matters = min(0.5, 1.5 / features)
    prior = np.append(1 - matters, np.full(len(VARIANCES) - 1, matters / (len(VARIANCES) - 1)))
    variance: Array = VARIANCES @ posterior((log_likelihood.T + np.log(prior)).T)
    return variance

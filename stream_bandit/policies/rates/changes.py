"""The posterior of each ad's rate now, from its counts over stretches of time in which it may have changed.

A rate may jump, which draws it afresh from the prior, or wander. How often is learned across ads. Change is
doubted until the clicks show it: a false alarm sets off a new round of exploration.
"""

import numpy as np

from stream_bandit.columns.kernel import Array
from stream_bandit.policies.rates.shrinkage import log_evidence, posterior

# How many times each ad's rate jumps over the whole history, and the belief in each before any clicks.
_JUMPS = np.array([0.003, 0.1, 0.3, 1, 3, 9])
_JUMP_BELIEF = [0.96, 0.018, 0.01, 0.006, 0.004, 0.002]
# The same for wandering, counted in jumps that would blur the past as much.
_WANDERS = np.array([0.3, 0.9, 2.7, 8])
_WANDER_BELIEF = [0.013, 0.008, 0.005, 0.003]
_UPHEAVAL, _UPHEAVAL_BELIEF, _MOST_UPHEAVALS = 2.0, 0.015, 4  # the first is in jumps for each ad
_UNSEEN = 0.007  # the share of the history that is too recent for a change in it to have shown


def _last_jump(steps: Array, hazards: Array) -> tuple[Array, Array]:
    """The log likelihood of each set of hazards, and under each the chance that the last jump began each stretch.

    `steps` [since, stretch, ads] is the log evidence of a stretch for a rate that has held since another, and
    `hazards` [sets, stretches] the chance of a jump at the start of each.
    """
    chances, likelihood = np.zeros((len(hazards), *steps.shape[1:])), np.zeros(len(hazards))
    for now in range(steps.shape[1]):
        hazard = hazards[:, now, None] if now else np.ones((len(hazards), 1))
        running, step = chances[:, : now + 1], steps[: now + 1, now]
        running *= 1 - hazard[:, None]
        running[:, now] = hazard
        top = step.max(axis=0)
        running *= np.exp((step - top).clip(-200))
        total = running.sum(axis=1, keepdims=True)
        running /= total
        likelihood += np.log(total).sum(axis=(1, 2)) + top.sum()
    return likelihood, chances


def _wander(spans: Array, clicks: Array, expected: Array, shape: Array) -> tuple[Array, Array]:
    """The log likelihood of each of _WANDERS, and under each the mean and mean square [2, ads] of the rate now."""
    mean, variance, likelihood = np.ones((len(_WANDERS), len(shape))), 1 / shape, np.zeros(len(_WANDERS))
    for span, got, due in zip(spans, clicks, expected, strict=True):
        kept = np.exp(-span * _WANDERS[:, None] / 1.5)
        mean = 1 + kept * (mean - 1)
        doubt = kept**2 * variance / mean**2 + (1 - kept**2) / shape
        likelihood += (log_evidence(got, due * mean, doubt) + got * np.log(mean)).sum(axis=1)
        exposure = 1 / (doubt * mean) + due
        mean = (1 / doubt + got) / exposure
        variance = mean / exposure
    return likelihood, np.stack([mean, variance + mean**2], axis=1)


def present_rates(times: Array, clicks: Array, expected: Array, shape: Array) -> tuple[Array, Array, float]:
    """From counts [stretches, ads]: gamma posteriors of rate / prior now, and an ad's changes in all that time.

    Rates change one at a time, or most at once in an upheaval. Each upheaval found prompts a search for another.
    """
    spans = np.diff(times, prepend=0) / times[-1]
    spans = (spans[:-1] + spans[1:]) / 2
    running = np.pad([clicks, expected], ((0, 0), (1, 0), (0, 0))).cumsum(axis=1)
    got, due = np.maximum(running[:, None] - running[:, :-1, None], 0)
    steps = np.diff(log_evidence(got, due, 1 / shape), axis=1)
    wander_likelihood, wandered = _wander(spans, clicks, expected, shape)

    steady, found, upheaval_belief = _JUMPS[:, None] * spans, np.zeros(len(spans)), _UPHEAVAL_BELIEF
    for _ in range(_MOST_UPHEAVALS):
        jumps = found + np.vstack([steady, steady[1] + _UPHEAVAL * np.eye(len(spans))[1:]])
        likelihood, chances = _last_jump(steps, -np.expm1(-jumps))
        before = np.concatenate([_WANDER_BELIEF, _JUMP_BELIEF, upheaval_belief * spans[1:]])
        belief = posterior(np.append(wander_likelihood, likelihood) + np.log(before))
        in_upheavals = belief[len(_WANDERS) + len(_JUMPS) :]
        if in_upheavals.sum() < 0.6:
            break
        found[1 + in_upheavals.argmax()] += _UPHEAVAL
        upheaval_belief = 1
    changes = float(belief @ np.append(_WANDERS, jumps[:, 1:].sum(axis=1)))

    exposure = shape + due[:, -1]
    means = (shape + got[:, -1]) / exposure
    jumped = np.einsum("hsa,msa->hma", chances, np.stack([means, means / exposure + means**2]))
    unchanged, fresh = np.exp(-_UNSEEN * changes), np.stack([np.ones(len(shape)), 1 + 1 / shape])
    mean, square = unchanged * np.tensordot(belief, np.vstack([wandered, jumped]), 1) + (1 - unchanged) * fresh
    variance = square - mean**2
    return mean**2 / variance, mean / variance, changes

"""From click rates, or draws of them, to probability rows. The ad worth most wins, and ties split evenly."""

import numpy as np

from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.evidence import Groups


def share_of_best(scores: Array) -> Array:
    """Each row's chance goes to its highest scores."""
    best = scores == scores.max(axis=1, keepdims=True)
    shares: Array = best / best.sum(axis=1, keepdims=True)
    return shares


def softmax(scores: Array) -> Array:
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    shares: Array = weights / weights.sum(axis=1, keepdims=True)
    return shares


@kernel
def _wins(
    draws: Array, rows: Array, ads: Array, count: Array, per_click: Array, per_impression: Array, lift: Array
) -> Array:
    rounds = draws.shape[1]
    shares = np.zeros(ads.shape)
    best, tied = np.empty(rounds, np.float32), np.empty(rounds, np.float32)
    worth = np.empty((ads.shape[1], rounds), np.float32)
    for group in range(len(ads)):
        for draw in range(rounds):
            best[draw] = -np.inf
        for entry in range(count[group]):
            ad = ads[group, entry]
            row, scale, offset = rows[ad], np.float32(per_click[ad]), np.float32(per_impression[ad] / lift[group])
            for draw in range(rounds):
                value = worth[entry, draw] = draws[row, draw] * scale + offset
                tied[draw] = np.float32(1) if value > best[draw] else tied[draw] + np.float32(value == best[draw])
                best[draw] = max(best[draw], value)
        for entry in range(count[group]):
            for draw in range(rounds):
                if worth[entry, draw] == best[draw]:
                    shares[group, entry] += 1.0 / (rounds * np.float64(tied[draw]))
    return shares


def share_of_wins(draws: Array, rows: Array, scales: Array, groups: Groups) -> Array:
    """How often each entry is worth the most. An ad's rates are its scale times its row of the float32 draws."""
    return _wins(draws, rows, groups.ads, groups.count, groups.per_click * scales, groups.per_impression, groups.lift)

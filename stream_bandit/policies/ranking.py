"""From scores or posterior draws to probability rows, with ties split evenly."""

import numpy as np

from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.evidence import Groups


def share_of_best(scores: Array) -> Array:
    """Each row's chance goes to its highest scores."""
    best = scores == scores.max(axis=1, keepdims=True)
    shares: Array = best / best.sum(axis=1, keepdims=True)
    return shares


@kernel
def _wins(draws: Array, ads: Array, count: Array, per_click: Array, per_impression: Array, lift: Array) -> Array:
    rounds = draws.shape[1]
    shares = np.zeros(ads.shape)
    best, tied = np.empty(rounds, np.float32), np.empty(rounds, np.float32)
    for group in range(len(ads)):
        best[:] = -np.inf
        for ad in ads[group, : count[group]]:
            scale, offset = np.float32(per_click[ad]), np.float32(per_impression[ad] / lift[group])
            for draw in range(rounds):
                worth = draws[ad, draw] * scale + offset
                tied[draw] = 1 if worth > best[draw] else tied[draw] + np.float32(worth == best[draw])
                best[draw] = max(best[draw], worth)
        for entry in range(count[group]):
            ad = ads[group, entry]
            scale, offset = np.float32(per_click[ad]), np.float32(per_impression[ad] / lift[group])
            for draw in range(rounds):
                if draws[ad, draw] * scale + offset == best[draw]:
                    shares[group, entry] += 1.0 / (rounds * np.float64(tied[draw]))
    return shares


def share_of_wins(draws: Array, groups: Groups) -> Array:
    """How often each entry is worth the most, over float32 draws [ads, rounds] of the click rates."""
    return _wins(draws, groups.ads, groups.count, groups.per_click, groups.per_impression, groups.lift)

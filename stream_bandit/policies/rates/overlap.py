"""Keeps one feature from taking the credit for another.

The shared evidence counts each feature alone. But features go together, and an ad is shown most where it
does well. So a sample of impressions records what lift the other features were then believed to give, and
exposure is weighted by that.
"""

import numpy as np

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import TRIES, Feedback, Ledger, cell_keys
from stream_bandit.policies.rates.lookup import places

_ONE_IN = 8  # Clicks are so much rarer than impressions that the sample adds little noise to theirs.
_SAMPLED, _EXCESS = range(2)
ANY_REQUEST = np.zeros(1, np.uint32)  # in place of a feature: the ad as a whole


def remember_lifts(memory: Arrays, ad_keys: Array, features: Array, log_lifts: Array) -> None:
    memory.update({"lifts/ads": ad_keys, "lifts/features": features, "lifts/table": log_lifts})


def record_overlap(feedback: Feedback, ledger: Ledger, memory: Arrays) -> None:
    if feedback.column != TRIES or not len(memory.get("lifts/features", ())):
        return
    sample = np.flatnonzero(feedback.impression_key % np.uint64(_ONE_IN) == 0)
    if not len(sample):
        return
    ad_keys, features = feedback.ad_key[sample], feedback.features.take(sample)
    rows = places(memory["lifts/features"], features.values)
    rows, impression = rows[rows >= 0], features.row_of_value[rows >= 0]
    own = memory["lifts/table"][rows, places(memory["lifts/ads"], ad_keys)[impression]]
    total = np.bincount(impression, own, len(sample))
    keys = np.append(cell_keys(ad_keys[impression], memory["lifts/features"][rows]), cell_keys(ad_keys, ANY_REQUEST))
    tally = ledger.tally("overlap", 2)
    tally.add(keys, _SAMPLED, np.ones(len(keys)))
    tally.add(keys, _EXCESS, np.expm1(np.append(total[impression] - own, total).clip(-5, 5)))


def lift_from_others(ledger: Ledger, keys: Array, tries: Array) -> Array:
    """The mean lift of the other features in these cells. Tries from before the sampling began count as 1."""
    sums = ledger.tally("overlap", 2).get(keys)
    lift: Array = 1 + sums[..., _EXCESS] / np.maximum(np.maximum(sums[..., _SAMPLED], tries / _ONE_IN), 1)
    return lift

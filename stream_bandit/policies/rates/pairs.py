"""How often two features came together for an ad: the part of a regression that the shared evidence lacks."""

import numpy as np

from stream_bandit.columns.kernel import Array
from stream_bandit.evidence import Feedback, Ledger, cell_keys
from stream_bandit.policies.rates.lookup import places


def _pair(low: Array, high: Array) -> Array:
    scrambled: Array = ((low.astype(np.uint64) << np.uint64(32)) | high) * np.uint64(0x9E3779B97F4A7C15)
    return scrambled >> np.uint64(32)


def count_pairs(ledger: Ledger, feedback: Feedback, known: Array) -> None:
    """Count every pair of `known` features in these impressions, and each feature with itself."""
    features = feedback.features.padded()
    features = np.sort(features * (places(known, features) >= 0), axis=1)
    features = features[:, features.any(axis=0)]
    low, high = (features[:, side] for side in np.triu_indices(features.shape[1]))
    keys = cell_keys(feedback.ad_key[:, None], _pair(low, high))[low > 0]
    ledger.tally("pairs", 1).add(keys, 0, np.ones(len(keys)))


def gram_matrices(ledger: Ledger, ad_keys: Array, features: Array, tries: Array, cell_tries: Array) -> Array:
    """[ads, terms, terms] the sum of x xᵀ over each ad's tries, x being 1 followed by the sorted one-hot features."""
    low, high = np.triu_indices(len(features))
    counted = np.zeros((len(ad_keys), len(features), len(features)))
    keys = cell_keys(ad_keys[:, None], _pair(features[low], features[high]))
    counted[:, low, high] = counted[:, high, low] = ledger.tally("pairs", 1).get(keys)[..., 0]

    # For tries whose pairs were not counted, as under another policy, take the names to be independent.
    uncounted = np.maximum(cell_tries - counted.diagonal(axis1=1, axis2=2), 0)
    same_name = (features >> 16)[:, None] == features >> 16
    of_name = np.maximum(uncounted @ same_name, 1)
    guessed = uncounted[:, :, None] * uncounted[:, None] / np.maximum(of_name[:, :, None], of_name[:, None])
    gram = np.empty((len(ad_keys), len(features) + 1, len(features) + 1))
    gram[:, 1:, 1:] = np.where(same_name, np.eye(len(features)) * cell_tries[:, None], counted + guessed)
    gram[:, 0] = gram[:, :, 0] = np.column_stack([tries, cell_tries])
    return gram

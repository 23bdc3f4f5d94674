"""LinUCB: a ridge regression of clicks on the request's features for each ad, plus its standard error.

Features are one-hot, so the shared evidence already holds all of the regression's sums except how often two
features came together. The ridge pulls each ad toward the rate that its own features predict.
After Li, Chu, Langford and Schapire (2010).
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.random import Generator
from pydantic import Field

from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.evidence import CLICKS, TRIES, Evidence, Groups, Impressions, Ledger, cell_keys
from stream_bandit.evidence.ledger import AD_HALF
from stream_bandit.policies.base import Contribution, Model, Policy
from stream_bandit.policies.lookup import commonest_features, find_positions, sum_terms, table_columns, top_positions
from stream_bandit.policies.ranking import share_by_bounds
from stream_bandit.policies.rates import fit_prior, prior_rates

_MOST_ADS = 128  # So many ads have a regression of their own. The others have only an intercept.
_PAIRS_TALLY = "pairs"  # the tries of each ad under each pair of features


class LinUcb(Policy):
    name = "linucb"
    contextual = True
    shortlist = 128

    alpha: float = Field(1.0, gt=0, le=100)  # standard errors
    ridge: float = Field(8.0, ge=0.01, le=1e6)  # in clicks, so that one value suits any click rate
    features: int = Field(48, ge=1, le=128)  # how many of the commonest features enter the regression

    def statistics(self, column: int, impressions: Impressions, memory: Mapping[str, Array]) -> Iterable[Contribution]:
        """Count each pair of the regression's features in a try, and each of those features with itself.

        Counting the pairs of all features would be slow and take far more room. The price is that taking back is
        inexact for a feature that has entered or left the regression since the try: its pairs can be out by the
        number of tries taken back. `fit` confines the counts to what is possible.
        """
        if column != TRIES or not len(known := memory.get("features", np.empty(0))):
            return
        offsets, features = impressions.features
        keys, rows = _pair_keys(impressions.ad_key, offsets, features, find_positions(known, features) >= 0)
        yield Contribution(_PAIRS_TALLY, keys, np.ones((len(keys), 1)), rows)

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        tries, clicks, exposure = evidence.counts()
        hyperparameters = fit_prior(evidence.ad_features, clicks, exposure)
        prior, _ = prior_rates(hyperparameters, evidence.ad_features, clicks, exposure)
        noise_variance = prior.mean()  # The variance of a rare click is about its rate.
        ridge, ads = self.ridge / noise_variance, top_positions(tries, _MOST_ADS)
        features = memory["features"] = commonest_features(evidence, self.features)[0]
        sums = evidence.in_context(ads[:, None], features)
        identity, exposure_per_try = np.eye(len(features) + 1), (exposure / np.maximum(tries, 1))[ads, None, None]
        gram = _gram_matrices(evidence.ledger, evidence.ad_keys[ads], features, tries[ads], sums[..., TRIES])
        _repair_indefinite(gram, tolerance=ridge / 2 / max(1, exposure_per_try.max()))

        # The weights rest on exposure. Their variance rests on tries, so that pending tries hold back exploration.
        exposed_gram = exposure_per_try * gram
        residuals = np.column_stack([clicks[ads], sums[..., CLICKS]]) - prior[ads, None] * exposed_gram[:, 0]
        weights = np.linalg.solve(exposed_gram + ridge * identity, residuals[..., None])[..., 0]
        inverse = np.linalg.inv(gram + ridge * identity)

        rate, leverage = (clicks + ridge * prior) / (exposure + ridge), 1 / (tries + ridge)
        priority = evidence.worth(rate + self.alpha * np.sqrt(noise_variance * leverage))
        rate[ads], leverage[ads] = prior[ads], 0  # For these ads, the tables hold the rest.
        return {
            "features": features,
            "columns": table_columns(ads, evidence.ads),
            "rate": rate,
            "leverage": leverage,
            "weights": _as_table(weights),
            # Entries off the diagonal are doubled, because `probabilities` visits each pair of terms once.
            "inverse": _as_table((inverse * (2 - identity)).reshape(len(ads), -1)),
            "noise": np.array(noise_variance),
            "horizon": np.array(horizon),
            "priority": priority,
        }

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        # Term 0 is the intercept. No feature is numbered 1, so that number holds its position in the look-up.
        terms = np.pad(find_positions(np.append(np.uint32(1), model["features"]), groups.features), ((0, 0), (1, 0)))
        first, second = (terms[:, side] for side in np.triu_indices(terms.shape[1]))
        pairs = np.where(np.minimum(first, second) < 0, -1, first * len(model["weights"]) + second)
        rate = sum_terms(model["rate"], model["weights"], model["columns"], terms, groups)
        leverage = sum_terms(model["leverage"], model["inverse"], model["columns"], np.ascontiguousarray(pairs), groups)
        leverage = np.maximum(leverage, 1e-12)
        bonus = self.alpha * np.sqrt(float(model["noise"]) * leverage)
        return share_by_bounds(np.maximum(rate, 0), bonus, 1 / (leverage * int(model["horizon"])), groups)


@kernel
def _pair_hash(low: Any, high: Any) -> Any:
    """Hash two uint64 features, or arrays of them, into 32 bits that take the place of a feature in a cell key."""
    return (((low << np.uint64(32)) | high) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)


@kernel
def _pair_keys(ad_keys: Array, offsets: Array, features: Array, is_known: Array) -> tuple[Array, Array]:
    """Return a key for each pair of known features within an impression, and the row of that impression."""
    pairs = 0
    for row in range(len(ad_keys)):
        count = is_known[offsets[row] : offsets[row + 1]].sum()
        pairs += count * (count + 1) // 2
    keys, rows, filled = np.empty(pairs, np.uint64), np.empty(pairs, np.int64), 0
    for row in range(len(ad_keys)):
        for first in range(offsets[row], offsets[row + 1]):
            for second in range(first, offsets[row + 1]):
                if is_known[first] and is_known[second]:
                    one, other = np.uint64(features[first]), np.uint64(features[second])
                    keys[filled] = (ad_keys[row] & AD_HALF) | _pair_hash(min(one, other), max(one, other))
                    rows[filled] = row
                    filled += 1
    return keys, rows


def _gram_matrices(ledger: Ledger, ad_keys: Array, features: Array, tries: Array, cell_tries: Array) -> Array:
    """Return the sum of x xᵀ over each ad's tries, [ads, terms, terms], where x is 1 and then the one-hot features.

    `features` is sorted, `tries` is [ads], and `cell_tries` is [ads, features].
    """
    low, high = np.triu_indices(len(features))
    keys = cell_keys(ad_keys[:, None], _pair_hash(features[low].astype(np.uint64), features[high].astype(np.uint64)))
    # Taking back can leave a pair's count below 0, or above the tries of one of its features.
    most = np.minimum(cell_tries[:, low], cell_tries[:, high])
    counted = np.zeros((len(ad_keys), len(features), len(features)))
    counted[:, low, high] = counted[:, high, low] = ledger.tally(_PAIRS_TALLY, 1).get(keys)[..., 0].clip(0, most)

    # For tries whose pairs were not counted, as under another policy, assume that the names are independent.
    uncounted = cell_tries - counted.diagonal(axis1=1, axis2=2)
    same_name = (features >> 16)[:, None] == features >> 16
    of_name = np.maximum(uncounted @ same_name, 1)
    assumed = uncounted[:, :, None] * uncounted[:, None] / np.maximum(of_name[:, :, None], of_name[:, None])
    gram = np.empty((len(ad_keys), len(features) + 1, len(features) + 1))
    # Values of one name come together only as tags, so only the pairs that were counted are taken to have.
    gram[:, 1:, 1:] = counted + np.where(same_name, np.eye(len(features)) * uncounted[:, None], assumed)
    gram[:, 0] = gram[:, :, 0] = np.column_stack([tries, cell_tries])
    return gram


def _repair_indefinite(gram: Array, tolerance: float) -> None:
    """Replace, in place, each matrix that has an eigenvalue below -tolerance by the nearest semidefinite matrix.

    Pair counts that are assumed or inexactly taken back can contradict each other, and so imply a negative variance.
    """
    shifted = gram + tolerance * np.eye(gram.shape[1])
    if _is_positive_definite(shifted):
        return
    for ad in range(len(gram)):
        if not _is_positive_definite(shifted[ad]):
            values, vectors = np.linalg.eigh(gram[ad])
            gram[ad] = (vectors * np.maximum(values, 0)) @ vectors.T


def _is_positive_definite(matrices: Array) -> bool:
    """Test one matrix, or all of a stack, which is much quicker than finding their eigenvalues."""
    try:
        np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return False
    return True


def _as_table(by_ad: Array) -> Array:
    """Turn [modelled ads, rows] into a table for `sum_terms`, with zeros in the spare column."""
    return np.pad(by_ad.T, ((0, 0), (0, 1))).astype(np.float32, order="C")

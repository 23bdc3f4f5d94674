"""Estimates how each feature of a request lifts each ad's click rate.

A lift is the product of three parts: one common to all ads, one for the ads that share a trait, and the ad's own.
Each part has a variance for each feature name, so a name that does not matter gets lifts of 1 and no exploration.

The shared evidence counts each feature alone. But features are correlated, and an ad is shown most where it does
well, so one feature could take the credit for another. To prevent that, a sample of impressions records the lift
that their other features were estimated to give, and each cell's exposure is multiplied by the mean of that
record. This is called the overlap correction.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import CLICKS, EXPOSURE, TRIES, Evidence, Groups, Impressions, Ledger, cell_keys
from stream_bandit.policies.base import Contribution, estimates_changed
from stream_bandit.policies.lookup import find_positions, name_indicators, sum_terms, table_columns, top_positions
from stream_bandit.policies.rates.prior import (
    LIFT_VARIANCES,
    lift_variance,
    log_marginal,
    shrinkage_weight,
    shrunk_lift,
    trait_indicators,
)

ANY_REQUEST = np.zeros(1, np.uint32)  # In a cell key, this stands in for a feature and means the ad as a whole.
MOST_FEATURES = 512
_MOST_ADS = 512  # So many ads have lifts of their own. The others get only the part common to all ads.
_MOST_CELLS = 65_536
_INITIAL_OWN_VARIANCE = 0.05  # a starting value for the fit of the hyperparameters

_OVERLAP_TALLY = "overlap"
_SAMPLED, _EXCESS_LIFT = range(2)  # its columns: the sampled tries, and the sum over them of (lift - 1)
_SAMPLE_ONE_IN = 8  # Clicks are so much rarer than impressions that sampling adds little to their noise.
_MOST_LOG_LIFT = 5.0  # A recorded lift is clipped to this, in either direction.
_LEAST_LIFT = np.exp(-_MOST_LOG_LIFT)


@dataclass(frozen=True)
class ContextLifts:
    """The fitted lifts, as tables with a column for each modelled ad and a spare one for the rest."""

    features: Array  # [features] sorted
    shares: Array  # [features] the share of requests that has each
    ads: Array  # [columns - 1] the indexes of the modelled ads
    columns: Array  # [ads] every ad's column
    log_lifts: Array  # [features, columns] float32
    added_variance: Array  # [features, columns] what the feature adds to the posterior variance of the log rate
    own_variance: Array  # [features] the prior variance of an ad's own part of the lift

    def highest_lift(self) -> Array:
        """Return the highest lift that any one feature gives each ad, [ads], and at least 1."""
        lift: Array = np.exp(self.log_lifts.max(axis=0, initial=0))[self.columns]
        return lift

    def model(self, rates: Array) -> Arrays:
        """Return the part of a model that `rates_in_context` reads, given the ads' own rates, [ads]."""
        return {
            "log_rate": np.log(rates),
            "features": self.features,
            "columns": self.columns,
            "log_lifts": self.log_lifts,
        }

    def remember(self, memory: Arrays, ad_keys: Array) -> None:
        """Keep the lifts in `memory` for the overlap correction. `ad_keys` are those of all active ads."""
        memory.update({"lifts/ads": ad_keys[self.ads], "lifts/features": self.features, "lifts/table": self.log_lifts})
        estimates_changed(memory)


def rates_in_context(model: Arrays, rows: Array, groups: Groups) -> Array:
    """Return each entry's click rate, [groups, width]. `rows` locates `groups.features` in model["features"]."""
    rates: Array = np.exp(sum_terms(model["log_rate"], model["log_lifts"], model["columns"], rows, groups))
    return rates


def records_overlap(memory: Arrays) -> bool:
    """Whether the owner of this memory estimates lifts, and so keeps the sums for the overlap correction."""
    return "lifts/features" in memory


def overlap_statistics(column: int, impressions: Impressions, memory: Mapping[str, Array]) -> Iterator[Contribution]:
    """State, for each cell of a sample of tries, the lift that the impression's other features give its ad.

    The lifts are those of the latest fit. Taking a try back after a later fit therefore lowers its cells' counts,
    but leaves their mean lifts as they stand, which is the mean of all that was recorded.
    """
    if column != TRIES or not len(known := memory.get("lifts/features", np.empty(0))):
        return
    sample = np.flatnonzero(impressions.key % np.uint64(_SAMPLE_ONE_IN) == 0)
    if not len(sample):
        return
    ad_keys, features = impressions.ad_key[sample], impressions.features.take(sample)
    rows = find_positions(known, features.values)
    rows, in_sample = rows[rows >= 0], features.row_of_value[rows >= 0]
    own = memory["lifts/table"][rows, find_positions(memory["lifts/ads"], ad_keys)[in_sample]]
    total = np.bincount(in_sample, own, len(sample))
    # A cell records the lift of the other features, and the ad as a whole records the lift of them all.
    keys = np.append(cell_keys(ad_keys[in_sample], known[rows]), cell_keys(ad_keys, ANY_REQUEST))
    values = np.ones((len(keys), 2))
    values[:, _EXCESS_LIFT] = np.expm1(np.append(total[in_sample] - own, total).clip(-_MOST_LOG_LIFT, _MOST_LOG_LIFT))
    yield Contribution(_OVERLAP_TALLY, keys, values, np.append(sample[in_sample], sample), estimated=True)


def lift_from_others(ledger: Ledger, keys: Array, tries: Array) -> Array:
    """Return the mean lift that other features gave the tries of these cells, in the shape of `keys` and `tries`.

    Tries from before the sampling began count as a lift of 1.
    """
    sums = ledger.get(_OVERLAP_TALLY, 2, keys)
    # Workers that take back at the same moment can together overdraw a row, so impossible sums are guarded against.
    sampled = sums[..., _SAMPLED]
    excess = sums[..., _EXCESS_LIFT] * (sampled > 0) / np.maximum(np.maximum(sampled, tries / _SAMPLE_ONE_IN), 1)
    lift: Array = np.maximum(1 + excess, _LEAST_LIFT)
    return lift


class CellCounts:
    """The clicks of the most tried ads under each feature, and the clicks expected if the feature had no effect.

    Arrays are [modelled ads, features] unless noted. Multiplying by `_names` sums over the values of each name,
    and multiplying by its transpose copies a name's figure to each of its values.
    """

    def __init__(
        self, evidence: Evidence, hyperparameters: Arrays, tries: Array, clicks: Array, exposure: Array, prior: Array
    ) -> None:
        """Read the cells from the ledger. The last four arguments are [ads], and `prior` is the prior mean rate."""
        self._catalog_size = evidence.ads
        features = hyperparameters["features"]
        self._ads = ads = top_positions(tries, min(_MOST_ADS, _MOST_CELLS // max(1, len(features))))
        self._names = name_indicators(features)  # [features, names]
        self._traits = trait_indicators(evidence.ad_features[ads], hyperparameters["traits"])  # [modelled ads, traits]

        sums = evidence.in_context(ads[:, None], features)
        keys = cell_keys(evidence.ad_keys[ads, None], features)
        shape, tries, clicks = 1 / hyperparameters["ad_variance"], tries[ads, None], clicks[ads, None]
        exposure, prior = exposure[ads, None], prior[ads, None]
        rate = (shape + clicks) / (shape / prior + exposure)
        per_try = rate * lift_from_others(evidence.ledger, keys, sums[..., TRIES])
        scale = np.broadcast_to(evidence.exposure_scale, evidence.ads)[ads, None]
        self._clicks, self._expected = sums[..., CLICKS], sums[..., EXPOSURE] * scale * per_try
        self._expected_with_pending = sums[..., TRIES] * per_try
        # [modelled ads, names] What is known of the ad outside a name's cells: its prior, and tries without the name.
        share_without = np.maximum(1 - sums[..., TRIES] @ self._names / np.maximum(tries, 1), 0)
        self._other_clicks = shape + np.maximum(clicks - self._clicks @ self._names, 0)
        self._other_expected = rate * (shape / prior + exposure * share_without)

    def _baseline(self, expected: Array, variance: Array | float) -> tuple[Array, Array]:
        """Return an ad's rate under a typical value of a name over its overall rate, and the precision of its log.

        Both are [modelled ads, names]. The ratio is below 1 when most of the ad's tries went where it does best.
        """
        baseline: Array = np.ones(self._other_clicks.shape)
        for _ in range(2):
            weight = shrinkage_weight(expected * (baseline @ self._names.T), variance)
            effective_clicks = self._other_clicks + (weight * self._clicks) @ self._names
            baseline = effective_clicks / (self._other_expected + (weight * expected) @ self._names)
        return baseline, effective_clicks

    def _weighted_for_pooling(self, shared: Array, variance: Array | float) -> tuple[Array, Array]:
        """Return clicks, and expected clicks under the `shared` lifts, weighted so that they can be summed over ads."""
        expected = self._expected * shared
        expected *= self._baseline(expected, variance)[0] @ self._names.T
        weight = shrinkage_weight(expected, variance)
        return weight * self._clicks, weight * expected

    def _own_variance(self, shared: Array) -> Array:
        """Estimate the variance of ads' own lifts around the `shared` lifts. It is [features], equal within a name."""
        variances, expected = LIFT_VARIANCES[:, None, None], self._expected * shared
        baseline, precision = self._baseline(expected, variances)
        of_cells = log_marginal(self._clicks, expected * (baseline @ self._names.T), variances) @ self._names
        all_clicks = self._clicks @ self._names + self._other_clicks
        of_baseline = all_clicks * np.log(baseline) - self._other_expected * baseline
        # The last term integrates the baseline out, by Laplace's approximation.
        likelihood = (of_cells + of_baseline - 0.5 * np.log(precision)).sum(axis=1)
        variance: Array = self._names @ lift_variance(likelihood, self._names.shape[1])
        return variance

    def _pooled_lifts(self, clicks: Array, expected: Array, groupings: int) -> Array:
        """Return lifts from pooled counts, all [sets of ads, features], under a variance fitted for each name.

        `groupings` is the number of ways in which ads are being split into sets. More ways need stronger evidence.
        """
        likelihood = log_marginal(clicks, expected, LIFT_VARIANCES[:, None, None]).sum(axis=1) @ self._names
        return shrunk_lift(clicks, expected, self._names @ lift_variance(likelihood, self._names.shape[1] * groupings))

    def fit_hyperparameters(self, traits: Array) -> Arrays:
        """Fit the parts that change slowly, given the prior's `traits`.

        They are the "common" lifts [features], the log lifts "by_trait" [traits, features], and the "own_variance".
        """
        common = np.ones(len(self._names))
        by_trait = np.zeros((self._traits.shape[1], len(common)))
        if not len(common):
            return {"common": common, "by_trait": by_trait, "own_variance": common}
        for _ in range(2):
            clicks, expected = self._weighted_for_pooling(common, _INITIAL_OWN_VARIANCE)
            common = self._pooled_lifts(clicks.sum(axis=0)[None], expected.sum(axis=0)[None] / common, 1)[0]
        variance = self._own_variance(common)
        trait_names = name_indicators(traits).T > 0
        for name in trait_names:
            weighted = self._weighted_for_pooling(common * np.exp(self._traits @ by_trait), variance)
            clicks, expected = (self._traits[:, name].T @ part for part in weighted)
            by_trait[name] = np.log(self._pooled_lifts(clicks, expected, len(trait_names)))
        if len(trait_names):
            variance = self._own_variance(common * np.exp(self._traits @ by_trait))
        return {"common": common, "by_trait": by_trait, "own_variance": variance}

    def lifts(self, hyperparameters: Arrays) -> ContextLifts:
        """Estimate every cell's lift and its uncertainty, under hyperparameters that include those fitted here."""
        names, variance = self._names, hyperparameters["own_variance"]
        shared = hyperparameters["common"] * np.exp(self._traits @ hyperparameters["by_trait"])
        # A request may have several values of a name, as tags. They share its baseline, or each would apply it again.
        values_at_once = np.maximum(hyperparameters["shares"] @ names, 1)
        shared *= self._baseline(self._expected * shared, variance)[0] ** (1 / values_at_once) @ names.T
        lifts = shared * shrunk_lift(self._clicks, self._expected * shared, variance)

        # Pending tries lower the variance too, because there is no need to explore what they are about to show.
        expected = self._expected_with_pending * lifts
        weight = shrinkage_weight(expected, variance)
        baseline_variance = 1 / (self._other_expected + (weight * expected) @ names)
        # The variance of the ad's overall rate is left out, since policies count that separately.
        ad_variance = 1 / (self._other_expected + expected @ names)
        added = np.maximum(variance * weight + weight**2 * (baseline_variance @ names.T) - ad_variance @ names.T, 0)
        return ContextLifts(
            hyperparameters["features"],
            hyperparameters["shares"],
            self._ads,
            table_columns(self._ads, self._catalog_size),
            np.log(np.vstack([lifts, hyperparameters["common"]]).T).astype(np.float32, order="C"),
            np.vstack([added, variance]).T,
            variance,
        )

"""How each feature of a request lifts each ad's rate.

A lift has three parts: one for all ads, one for the ads that share a trait, and the ad's own. Each part
has a variance for each feature name, so a name that does not matter gets lifts of 1 and no exploration.
"""

from dataclasses import dataclass

import numpy as np

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import CLICKS, EXPOSURE, TRIES, Evidence, Groups, cell_keys
from stream_bandit.policies.rates.lookup import add_up, by_name, columns_of, highest
from stream_bandit.policies.rates.overlap import lift_from_others
from stream_bandit.policies.rates.prior import has_traits
from stream_bandit.policies.rates.shrinkage import VARIANCES, feature_variance, log_evidence, say, shrunk_lift

MOST_FEATURES = 512
_MOST_ADS = 512  # with lifts of their own; the others share the lifts common to all ads
_MOST_CELLS = 65_536
_FIRST_GUESS = 0.05  # at the variance of ads' own lifts, to start a review from


@dataclass(frozen=True)
class ContextLifts:
    features: Array  # [features]
    shares: Array  # [features] of requests
    ads: Array  # the positions of the ads that have a column of their own
    columns: Array  # [ads in the catalog]
    log_lifts: Array  # [features, columns] float32
    doubt: Array  # [features, columns] the variance that the feature adds to the logarithm of the rate
    variance: Array  # [features] between ads' own lifts

    def highest_lift(self) -> Array:
        """[ads] the most that any one feature does for each ad."""
        lift: Array = np.exp(self.log_lifts.max(axis=0, initial=0))[self.columns]
        return lift

    def model(self, rates: Array) -> Arrays:
        """What `rates_in_context` needs, given the ads' own rates."""
        return {
            "log_rate": np.log(rates),
            "features": self.features,
            "columns": self.columns,
            "log_lifts": self.log_lifts,
        }


def rates_in_context(model: Arrays, rows: Array, groups: Groups) -> Array:
    """[groups, width] click rates. `rows` are the places of the groups' features in model["features"]."""
    rates: Array = np.exp(add_up(model["log_rate"], model["log_lifts"], model["columns"], rows, groups))
    return rates


class Cells:
    """The most tried ads under each feature: their clicks, and those expected if the feature did nothing."""

    def __init__(
        self, evidence: Evidence, review: Arrays, tries: Array, clicks: Array, exposure: Array, prior: Array
    ) -> None:
        self._review, self._catalog_size = review, evidence.ads
        features = review["features"]
        self._ads = ads = highest(tries, min(_MOST_ADS, _MOST_CELLS // max(1, len(features))))
        self._names = by_name(features)
        self._has = has_traits(evidence.ad_features[ads], review["traits"])

        sums = evidence.in_context(ads[:, None], features)
        keys = cell_keys(evidence.ad_keys[ads, None], features)
        shape, tries, clicks = 1 / review["ad_variance"], tries[ads, None], clicks[ads, None]
        exposure, prior = exposure[ads, None], prior[ads, None]
        rate = (shape + clicks) / (shape / prior + exposure)
        per_try = rate * lift_from_others(evidence.ledger, keys, sums[..., TRIES])
        scale = np.broadcast_to(evidence.exposure_scale, evidence.ads)[ads, None]
        self._clicks, self._expected = sums[..., CLICKS], sums[..., EXPOSURE] * scale * per_try
        self._expected_in_the_end = sums[..., TRIES] * per_try
        # What is known of the ad apart from a name's cells: its prior, and requests that lack the name.
        lacking = np.maximum(1 - sums[..., TRIES] @ self._names / np.maximum(tries, 1), 0)
        self._other_clicks = shape + np.maximum(clicks - self._clicks @ self._names, 0)
        self._other_expected = rate * (shape / prior + exposure * lacking)

    def _centre(self, expected: Array, variance: Array | float) -> tuple[Array, Array]:
        """[ads, names] the ad's level under a typical value of the name, and its precision.

        It is below the ad's own rate when most of its tries went where it does best.
        """
        centre: Array = np.ones(self._other_clicks.shape)
        for _ in range(2):
            weight = say(expected * (centre @ self._names.T), variance)
            got = self._other_clicks + (weight * self._clicks) @ self._names
            centre = got / (self._other_expected + (weight * expected) @ self._names)
        return centre, got

    def _pooled(self, shared: Array, variance: Array | float) -> tuple[Array, Array]:
        """Clicks and expected clicks, weighted to be added up across ads."""
        expected = self._expected * shared
        expected *= self._centre(expected, variance)[0] @ self._names.T
        weight = say(expected, variance)
        return weight * self._clicks, weight * expected

    def _own_variance(self, shared: Array) -> Array:
        variances, expected = VARIANCES[:, None, None], self._expected * shared
        centre, precision = self._centre(expected, variances)
        cells = log_evidence(self._clicks, expected * (centre @ self._names.T), variances) @ self._names
        level = (self._clicks @ self._names + self._other_clicks) * np.log(centre) - self._other_expected * centre
        likelihood = (cells + level - 0.5 * np.log(precision)).sum(axis=1)
        variance: Array = self._names @ feature_variance(likelihood, self._names.shape[1])
        return variance

    def _shrunk(self, got: Array, due: Array, groupings: int) -> Array:
        """[sets of ads, features] lifts, under a variance fitted for each name. Ads are grouped in so many ways."""
        likelihood = log_evidence(got, due, VARIANCES[:, None, None]).sum(axis=1) @ self._names
        return shrunk_lift(got, due, self._names @ feature_variance(likelihood, self._names.shape[1] * groupings))

    def review(self) -> Arrays:
        """The parts that change slowly: the lifts that ads share, and the variance of their own."""
        common = np.ones(len(self._names))
        by_trait = np.zeros((self._has.shape[1], len(common)))
        if not len(common):
            return {"common": common, "by_trait": by_trait, "own_variance": common}
        for _ in range(2):
            got, due = self._pooled(common, _FIRST_GUESS)
            common = self._shrunk(got.sum(axis=0)[None], due.sum(axis=0)[None] / common, 1)[0]
        variance = self._own_variance(common)
        trait_names = by_name(self._review["traits"]).T > 0
        for name in trait_names:
            pooled = self._pooled(common * np.exp(self._has @ by_trait), variance)
            got, due = (self._has[:, name].T @ part for part in pooled)
            by_trait[name] = np.log(self._shrunk(got, due, len(trait_names)))
        if len(trait_names):
            variance = self._own_variance(common * np.exp(self._has @ by_trait))
        return {"common": common, "by_trait": by_trait, "own_variance": variance}

    def lifts(self) -> ContextLifts:
        review, names = self._review, self._names
        variance = review["own_variance"]
        shared = review["common"] * np.exp(self._has @ review["by_trait"])
        shared *= self._centre(self._expected * shared, variance)[0] @ names.T
        lifts = shared * shrunk_lift(self._clicks, self._expected * shared, variance)

        # Pending tries count here: there is no need to ask again a question that is about to be answered.
        expected = self._expected_in_the_end * lifts
        unknown = say(expected, variance)
        of_centre = 1 / (self._other_expected + (unknown * expected) @ names)
        of_ad = 1 / (self._other_expected + expected @ names)
        doubt = np.maximum(variance * unknown + unknown**2 * (of_centre @ names.T) - of_ad @ names.T, 0)
        return ContextLifts(
            review["features"],
            review["shares"],
            self._ads,
            columns_of(self._ads, self._catalog_size),
            np.log(np.vstack([lifts, review["common"]]).T).astype(np.float32, order="C"),
            np.vstack([doubt, variance]).T,
            variance,
        )

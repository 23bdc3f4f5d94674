"""Checks a log's propensities against the ads that it really shows.

Whatever the logging policy was, the sum of 1 / propensity over the rows that show an ad estimates the number of
rows on which that ad was eligible. This holds in every stratum, and the check tests it for the most shown ads.
"""

from statistics import NormalDist

import numpy as np

from stream_bandit.backtest.checks.strata import MOST_STRATA, STRETCH, Membership, Strata
from stream_bandit.backtest.log import Log
from stream_bandit.backtest.reading import Share
from stream_bandit.backtest.replay.eligibility import EligibleAds
from stream_bandit.backtest.replay.steps import Step
from stream_bandit.backtest.sums import add_rows
from stream_bandit.columns.kernel import Array

TOLERANCE = 0.02  # Propensities are often rounded, so a relative error this small is no flaw.
_MOST_ADS = 100
_LEVEL = 0.005  # At most this share of sound logs is taken for flawed.
_USER_BUCKETS = 1024
_IMPLIED, _VARIANCE, _SHOWN = range(3)
_NO_CHOICE = (
    "The log never had a choice: on every row, only the ad shown had any chance. Ads can be compared only where "
    "they ran together, so serve a share of the traffic at random."
)


def most_shown(log: Log) -> Array:
    """Return the indexes of the ads that are checked, the most shown first."""
    counts = np.array([log.shown[ad_id] for ad_id in log.catalog.ad_ids], np.int64)
    return np.argsort(-counts, kind="stable")[: min(_MOST_ADS, np.count_nonzero(counts))]


class _Tally:
    """For some sets of rows and each checked ad, what was shown and on how many rows the ad was eligible."""

    def __init__(self, sets: int, ads: int) -> None:
        self.shown, self.eligible = np.zeros((sets, ads + 1, 3)), np.zeros((sets, ads))

    def add(self, members: Membership, column: Array, terms: Array, eligible: EligibleAds, weight: Array) -> None:
        row, place = members
        cell = place * self.shown.shape[1] + column[row]
        add_rows(self.shown.reshape(-1, 3), cell, terms, row, np.ones(len(row)))
        if len(eligible.table) > 1:
            add_rows(self.eligible, place, eligible.table, eligible.group[row], weight[row])
        else:
            counts = np.bincount(place, weight[row])
            self.eligible[: len(counts)] += np.outer(counts, eligible.table[0])


class PropensityCheck:
    """Collects the sums for the check, one step at a time."""

    def __init__(self, log: Log, strata: Strata, ads: Array) -> None:
        self._log, self._strata = log, strata
        self._ad_ids = [log.catalog.ad_ids[ad] for ad in ads.tolist()]
        self._column = np.full(len(log.catalog.ad_ids) + 1, len(ads))  # The last column takes all other rows.
        self._column[ads] = np.arange(len(ads))
        self._by_stratum, self._by_user = _Tally(MOST_STRATA, len(ads)), _Tally(_USER_BUCKETS, len(ads))
        self._weights = self._squared_weights = 0.0
        self._least_chance = 1.0

    def add(self, step: Step, members: Membership, eligible: EligibleAds) -> None:
        weight, propensity = step.sample_weight, step.propensity
        implied = weight / propensity
        terms = np.column_stack([implied, implied * (implied - weight), weight])
        column = np.where(eligible.has_logged, self._column[step.ad], len(self._ad_ids))
        self._by_stratum.add(members, column, terms, eligible, weight)
        if step.user is not None:
            buckets = Membership(np.arange(len(step)), step.user % _USER_BUCKETS)
            self._by_user.add(buckets, column, terms, eligible, weight)
        self._weights += float(weight.sum())
        self._squared_weights += float((weight * weight).sum())
        # A propensity near 1 shows that the other ads' chances were small, even if none of them was ever drawn.
        others = np.where(propensity < 1, (1 - propensity) / np.maximum(eligible.size - 1, 1), 1)
        self._least_chance = min(self._least_chance, float(propensity.min()), float(others.min()))

    def shares(self) -> list[Share]:
        """Return each checked ad's share of the impressions, and the share that its propensities imply."""
        shown, eligible = (sums[: self._strata.stretches].sum(axis=0) for sums in self._sums())
        observed = shown[:, _SHOWN] / (self._weights or 1)
        expected = observed * eligible / np.maximum(shown[:, _IMPLIED], 1e-300)
        return list(map(Share, self._ad_ids, observed.tolist(), expected.clip(max=1).tolist()))

    def flaws(self) -> list[str]:
        """Return a sentence if the propensities cannot be right. It gives the plainest disagreement."""
        if self._least_chance == 1:
            return [_NO_CHOICE]
        shown, eligible, spans, tests = self._sets_of_rows()
        implied, mean_weight = shown[..., _IMPLIED], self._squared_weights / self._weights
        # Rare rows with tiny propensities may just not have come up, so a shortfall is judged by the largest
        # variance that it could have. An excess carries its own variance with it.
        most_variance = eligible * mean_weight * (1 / self._least_chance - 1)
        excess = (implied - (1 + TOLERANCE) * eligible) / np.sqrt(np.maximum(shown[..., _VARIANCE], mean_weight**2))
        shortfall = ((1 - TOLERANCE) * eligible - implied) / np.sqrt(np.maximum(most_variance, mean_weight**2))
        limits = np.array([-NormalDist().inv_cdf(_LEVEL / (2 * len(self._ad_ids) * count)) for count in tests])
        scores = np.maximum(excess, shortfall) / np.sqrt(self._design_effects()) / limits[:, None]
        if not (scores > 1).any():
            return []
        at, ad = np.unravel_index(scores.argmax(), scores.shape)
        return [self._describe(self._ad_ids[ad], implied[at, ad] / max(eligible[at, ad], 1e-300), *spans[at])]

    def users_keep_their_ads(self) -> bool:
        """Whether returning users get the same ad far more often than separate draws would give it to them."""
        if not (buckets := np.count_nonzero(self._by_user.eligible.any(axis=1))):
            return False
        effect = np.average(self._design_effects(), weights=self._by_user.shown[:, :-1, _SHOWN].sum(axis=0) + 1)
        return bool(effect > 1 + max(0.25, 4 * (2 / buckets) ** 0.5))

    def _sums(self) -> tuple[Array, Array]:
        return self._by_stratum.shown[: len(self._strata), :-1], self._by_stratum.eligible[: len(self._strata)]

    def _sets_of_rows(self) -> tuple[Array, Array, list[tuple[int, int]], list[int]]:
        """Return the sums of each set of rows to test, its first and last stratum, and how many tests share its level.

        The sets are the whole log, runs of 1, 2, 4 or more stretches, and each other stratum.
        """
        stretches, dimensions = self._strata.stretches, self._strata.dimensions
        lengths = [1 << power for power in range((stretches - 1).bit_length())]
        runs = [(first, min(first + n, stretches) - 1) for n in lengths for first in range(0, stretches, n)]
        spans = [(0, stretches - 1), *runs, *((at, at) for at in range(stretches, len(dimensions)))]
        families = np.array([0, *[STRETCH] * len(runs), *dimensions[stretches:]], np.uint64)
        _, family, sizes = np.unique(families, return_inverse=True, return_counts=True)
        shown, eligible = (np.array([sums[a : b + 1].sum(axis=0) for a, b in spans]) for sums in self._sums())
        return shown, eligible, spans, (len(sizes) * sizes[family]).tolist()

    def _design_effects(self) -> Array:
        """Return, for each ad, how many times the variance grows because users keep getting the same ad."""
        shown, eligible = self._by_user.shown[:, :-1], self._by_user.eligible
        ratio = shown[..., _IMPLIED].sum(axis=0) / np.maximum(eligible.sum(axis=0), 1e-300)
        between_users = ((shown[..., _IMPLIED] - ratio * eligible) ** 2).sum(axis=0)
        effects: Array = np.maximum(1, between_users / np.maximum(shown[..., _VARIANCE].sum(axis=0), 1))
        return effects

    def _describe(self, ad_id: str, ratio: float, first: int, last: int) -> str:
        where, in_order = self._strata.describe(first, last), first < self._strata.stretches
        if self._log.uniform:
            start, source = "The log shows its ads too unevenly for --uniform to be true", "an even share"
            fixes = ["Add the real propensities as a column."]
        else:
            start, source = "The propensities are probably wrong", "they imply"
            fixes = ["Log the probability of the ad that was finally shown, and give sampled rows a sample_weight."]
        fixes.append("If not every ad was eligible on every row, add a candidates column or pass --ads.")
        if in_order and where != "overall":
            fixes.append("If only a period is wrong, leave it out with --from or --to." * self._log.timed)
            fixes.append("If the file is sorted by ad, put it in the order of serving.")
        found = f"{ratio:.2f} times as often as {source}" if ratio else "on no row"
        return " ".join(filter(None, [f"{start}: {where}, {ad_id!r} was shown {found}.", *fixes]))

"""Predicts an ad's click rate for a request, from the evidence that all policies share.

Budgets reserve by these rates, and `predict` and `why` show them, so they mean the same under every policy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np
import pyarrow as pa

from stream_bandit.columns.bundle import nest, section
from stream_bandit.columns.hashing import keys_of
from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.event_time import EventTime
from stream_bandit.engine.join.delay import DelayCurve
from stream_bandit.engine.state import State
from stream_bandit.evidence import EXPOSURE, TRIES, Evidence, Feedback, Ledger
from stream_bandit.policies.base import add_contributions
from stream_bandit.policies.lookup import find_positions, name_indicators
from stream_bandit.policies.rates import Rates, estimate_rates, forget_changed, overlap_statistics, records_overlap

_Z = 1.959964
# The variance of log lifts, over all features, that could go unnoticed, and about how many clicks would reveal it.
_UNNOTICED_VARIANCE, _CLICKS_TO_NOTICE = 0.35, 400
_CAUTION = 0.5  # A cautious rate lies this many standard deviations above the estimate of a context's lift.
_EVERY_FITS = 4  # The cautious rates are estimated again at one fit of the policy in this many.
# The lifts for the overlap correction are estimated again when tries have grown by this share, within these bounds.
_OVERLAP_GROWTH, _OVERLAP_TRIES = 0.1, (500, 200_000)


@dataclass(frozen=True)
class Prediction:
    """Each ad's click rate for each request, with its 95% interval. The last three fields are [requests, ads]."""

    ad_ids: list[str]
    rate: Array
    low: Array
    high: Array

    def __len__(self) -> int:
        return len(self.rate)

    def to_arrow(self) -> pa.Table:
        """Return a table with a row for each request and ad. Its `row` is the request's position."""
        rows, ads = np.indices(self.rate.shape).reshape(2, -1)
        figures = {name: getattr(self, name).ravel() for name in ("rate", "low", "high")}
        return pa.table({"row": rows, "ad_id": pa.array(self.ad_ids, pa.string()).take(ads), **figures})


@kernel
def _sum_for_pairs(base: Array, table: Array, columns: Array, ads: Array, offsets: Array, rows: Array) -> Array:
    """Return for each request the base of its ad, plus that ad's entry in the table for each known feature."""
    total = np.empty(len(ads))
    for request, ad in enumerate(ads):
        total[request] = base[ad]
        for at in range(offsets[request], offsets[request + 1]):
            if rows[at] >= 0:
                total[request] += table[rows[at], columns[ad]]
    return total


@kernel
def _sum_for_all(base: Array, table: Array, columns: Array, offsets: Array, rows: Array) -> Array:
    """Return the same sums for every ad, as [requests, ads]."""
    total, by_column = np.empty((len(offsets) - 1, len(base))), np.empty(table.shape[1])
    for request in range(len(total)):
        by_column[:] = 0
        for row in rows[offsets[request] : offsets[request + 1]]:
            for column in range(len(by_column) if row >= 0 else 0):
                by_column[column] += table[row, column]
        for ad in range(len(base)):
            total[request, ad] = base[ad] + by_column[columns[ad]]
    return total


def _variances(rates: Rates) -> tuple[Array, Array]:
    """Return the variance of each ad's log rate, [ads], and what each feature adds to it, [features, columns].

    The model takes its fitted priors as certain. While clicks are few they are not, so both parts are widened.
    """
    lifts, all_clicks = rates.context, max(rates.clicks.sum(), 0)
    weight = rates.prior_clicks + rates.clicks
    of_prior = np.minimum(rates.prior_clicks / weight, 1) ** 2 / (1 + all_clicks)
    names = max(name_indicators(lifts.features).shape[1], 3)
    unnoticed = _UNNOTICED_VARIANCE / names / (1 + all_clicks / _CLICKS_TO_NOTICE) ** 2
    added = lifts.added_variance + unnoticed * np.maximum(1 - lifts.shares, 0)[:, None]
    return 1 / weight + of_prior, np.ascontiguousarray(added)


class Predictor:
    """Ads are given by ad index, so paused and removed ones have rates too."""

    scope: Final = "snapshot_only"

    def __init__(self, catalog: Catalog, ledger: Ledger, delays: DelayCurve, time: EventTime) -> None:
        self._catalog, self._ledger, self._delays, self._time = catalog, ledger, delays, time
        self._model: Arrays = {}
        self._memory: Arrays = {}
        self._catalog_version, self._fits_left = -1, 0
        self._overlap_memory: Arrays = {}  # This stays empty if the policy records the overlap itself.

    def predict(self, features: Ragged, policy_memory: Arrays, ad_ids: Sequence[str]) -> Prediction:
        """Return the rates of these ads of the catalog. The past of one that has changed is discounted."""
        ads = self._catalog.index.find(keys := keys_of(list(self._catalog.ads)))
        if not len(ads):
            return Prediction([], *np.empty((3, len(features.lengths), 0)))
        evidence, memory = self._evidence(ads), {name: array.copy() for name, array in policy_memory.items()}
        rates = estimate_rates(evidence, memory)
        rates, _ = forget_changed(rates, evidence.ad_keys, self._ledger.lifetime_totals()[1][EXPOSURE], memory)
        lifts = rates.context
        rows = features.offsets, find_positions(lifts.features, features.values)
        wanted = find_positions(keys, keys_of(list(ad_ids)))
        log_rate = _sum_for_all(np.log(rates.mean[wanted]), lifts.log_lifts.astype(float), lifts.columns[wanted], *rows)
        own_variance, added = _variances(rates)
        reach = _Z * np.sqrt(_sum_for_all(own_variance[wanted], added, lifts.columns[wanted], *rows))
        # These arrays can be large, so they are reused.
        logs = log_rate, log_rate - reach, np.add(log_rate, reach, out=reach)
        return Prediction(list(ad_ids), *(np.exp(np.minimum(log, 0, out=log), out=log) for log in logs))

    def cautious_rates(self, ads: Array, features: Ragged | None = None) -> Array:
        """Return the rate of each ad with its own row of features, or else its rate over all requests.

        These err high while the deployment is young, so that no budget is spent on a guess.
        """
        if not self._is_current():
            self._fit()
        model = self._model
        if features is None:
            log_rate = model["log_rate"][ads]
        else:
            rows = features.offsets, find_positions(model["features"], features.values)
            log_rate = _sum_for_pairs(model["log_rate"], model["log_lifts"], model["columns"], ads, *rows)
            variance = _sum_for_pairs(model["no_variance"], model["added_variance"], model["columns"], ads, *rows)
            log_rate += _CAUTION * np.sqrt(variance)
        rates: Array = np.minimum((np.exp(log_rate) + model["margin"]) / model["maturity"], 1)
        return rates

    def learn(self, feedback: Feedback) -> None:
        """Record the overlap of features for a policy that does not, or correlated ones would each take the credit."""
        if memory := self._overlap_memory:
            parts = overlap_statistics(feedback.column, feedback.impressions, memory)
            add_contributions(parts, feedback, self._ledger, memory)

    def evidence_has_moved(self, policy_memory: Arrays) -> None:
        """Note a fit of the policy, and estimate again the lifts that `learn` records, if that is due."""
        self._fits_left -= 1
        memory = self._overlap_memory
        # With one cell for each ad, requests have no feature but their one placement.
        if records_overlap(policy_memory) or len(self._ledger.context.keys) <= len(self._ledger.ads.keys):
            memory.clear()
            return
        tries = self._ledger.lifetime_totals()[1][TRIES]
        if abs(tries - memory.get("tries", 0)) > np.clip(_OVERLAP_GROWTH * tries, *_OVERLAP_TRIES):
            estimate_rates(self._evidence(np.arange(len(self._catalog.index))), memory)
            memory["tries"] = np.array(tries)

    def save(self, changes_only: bool) -> State:
        model = self._model if self._is_current() else {}
        return {
            "fits_left": max(self._fits_left, 0),
            **nest(model=model, memory=self._memory, overlap=self._overlap_memory),
        }

    def load(self, state: State) -> None:
        self._model, self._memory = section(state, "model"), section(state, "memory")
        self._overlap_memory = section(state, "overlap")
        self._catalog_version, self._fits_left = self._catalog.version, state["fits_left"] * bool(self._model)

    def _is_current(self) -> bool:
        is_recent = self._fits_left > 0 and self._catalog_version == self._catalog.version
        return is_recent and len(self._model["log_rate"]) == len(self._catalog.index)

    def _fit(self) -> None:
        rates = estimate_rates(self._evidence(np.arange(len(self._catalog.index))), self._memory)
        # The margin is one more click than all ads have had. Until delays are known, most clicks may be still to come.
        margin = 1 / (max(self._ledger.ads.sums[:, EXPOSURE].sum(), 0) + 1)
        maturity = self._delays.maturity(self._time.watermark)
        self._model = {**rates.context.model(rates.mean), "margin": np.array(margin), "maturity": np.array(maturity)}
        self._model["added_variance"] = rates.context.added_variance.astype(np.float32, order="C")
        self._model["no_variance"] = np.zeros(len(rates.mean))
        # A young deployment's figures change quickly, and are cheap to estimate.
        self._catalog_version, self._fits_left = self._catalog.version, _EVERY_FITS if margin < 1e-3 else 1

    def _evidence(self, ads: Array) -> Evidence:
        keys, features, ones = self._catalog.index.keys[ads], self._catalog.features[ads], np.ones(len(ads))
        scale = self._delays.exposure_scale(Evidence(self._ledger, keys, features, ones, 0 * ones))
        return Evidence(self._ledger, keys, features, ones, 0 * ones, scale)

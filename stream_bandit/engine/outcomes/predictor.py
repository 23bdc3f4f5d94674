"""Predicts an ad's click rate for a request, from the evidence that all policies share.

Budgets reserve by these rates, and `predict` and `why` show them, so they mean the same under every policy.
"""

from typing import Final, NamedTuple

import numpy as np

from stream_bandit.columns.bundle import nest, section
from stream_bandit.columns.hashing import keys_of
from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.event_time import EventTime
from stream_bandit.engine.join.delay import DelayCurve
from stream_bandit.engine.state import State
from stream_bandit.evidence import EXPOSURE, Evidence, Ledger
from stream_bandit.policies.lookup import find_positions
from stream_bandit.policies.rates import estimate_rates, forget_changed

_Z = 1.959964
_EVERY_FITS = 4  # The cautious rates are estimated again at one fit of the policy in this many.


class Prediction(NamedTuple):
    """Each ad's click rate for each request, with its 95% interval. The last three fields are [requests, ads]."""

    ad_ids: list[str]
    rate: Array
    low: Array
    high: Array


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


class Predictor:
    """Ads are given by ad index, so paused and removed ones have rates too."""

    scope: Final = "snapshot_only"

    def __init__(self, catalog: Catalog, ledger: Ledger, delays: DelayCurve, time: EventTime) -> None:
        self._catalog, self._ledger, self._delays, self._time = catalog, ledger, delays, time
        self._model: Arrays = {}
        self._memory: Arrays = {}
        self._catalog_version, self._fits_left = -1, 0

    def predict(self, features: Ragged, policy_memory: Arrays) -> Prediction:
        """Return the rates of the catalog's ads. If the policy has found that one changed, its past is discounted."""
        ads = self._catalog.index.find(keys_of(list(self._catalog.ads)))
        if not len(ads):
            return Prediction([], *np.empty((3, len(features.lengths), 0)))
        evidence, memory = self._evidence(ads), {name: array.copy() for name, array in policy_memory.items()}
        rates = estimate_rates(evidence, memory)
        rates, _ = forget_changed(rates, evidence.ad_keys, self._ledger.lifetime_totals()[1][EXPOSURE], memory)
        lifts = rates.context
        rows = features.offsets, find_positions(lifts.features, features.values)
        log_rate = _sum_for_all(np.log(rates.mean), lifts.log_lifts.astype(float), lifts.columns, *rows)
        own_variance, added = 1 / (rates.prior_clicks + rates.clicks), np.ascontiguousarray(lifts.added_variance)
        reach = _Z * np.sqrt(_sum_for_all(own_variance, added, lifts.columns, *rows))
        bounds = (np.exp(np.minimum(log_rate + side * reach, 0)) for side in (0, -1, 1))
        return Prediction(list(self._catalog.ads), *bounds)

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
        rates: Array = np.minimum((np.exp(log_rate) + model["margin"]) / model["maturity"], 1)
        return rates

    def evidence_has_moved(self) -> None:
        self._fits_left -= 1

    def save(self, changes_only: bool) -> State:
        model = self._model if self._is_current() else {}
        return {"fits_left": max(self._fits_left, 0), **nest(model=model, memory=self._memory)}

    def load(self, state: State) -> None:
        self._model, self._memory = section(state, "model"), section(state, "memory")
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
        # A young deployment's figures change quickly, and are cheap to estimate.
        self._catalog_version, self._fits_left = self._catalog.version, _EVERY_FITS if margin < 1e-3 else 1

    def _evidence(self, ads: Array) -> Evidence:
        keys, features, ones = self._catalog.index.keys[ads], self._catalog.features[ads], np.ones(len(ads))
        scale = self._delays.exposure_scale(Evidence(self._ledger, keys, features, ones, 0 * ones))
        return Evidence(self._ledger, keys, features, ones, 0 * ones, scale)

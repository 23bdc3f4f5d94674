"""Fits the policy to the active ads, and asks it for the probabilities of groups of like requests."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Final

import numpy as np

from stream_bandit.columns.bundle import nest, section
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.batches import NO_AD, DecisionRows, Reason, Requests
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.catalog.prices import NANOS
from stream_bandit.engine.join.delay import DelayCurve
from stream_bandit.engine.outcomes.learning import Learner
from stream_bandit.engine.rules.eligibility import Eligibility, group_alike, shortlists
from stream_bandit.engine.rules.rulebook import HeldBack, Rulebook
from stream_bandit.engine.select.placements import PlacementLifts, lifts_at
from stream_bandit.engine.select.probabilities import AdColumns, ChoiceSet, Probabilities, apply_floor
from stream_bandit.engine.select.schedule import FitSchedule
from stream_bandit.engine.state import State
from stream_bandit.evidence import Evidence, Groups, Ledger, RequestValues
from stream_bandit.policies import Model

_MOST_ENTRIES = 65_536  # Groups times ads in one call to the policy. This much stays in the processor's cache.
_ALL_FEATURES = 256
_TYPICAL_RATE = 0.02  # Where no ad is priced by the click, this sets the unit of value and nothing else.
# Callers often seed their own generator with the engine's seed. A separate stream keeps their draws independent.
_STREAM = 0x5B_A4D1_7000


def _relative_values(per_click: Array, per_impression: Array) -> tuple[Array, Array]:
    """Return what a click and an impression of each ad are worth, in a unit that makes the mean click about 1."""
    is_paid = (per_click > 0) | (per_impression > 0)
    unit = 1.0
    if per_click.any():
        unit = per_click[per_click > 0].mean()
    elif is_paid.any():
        unit = per_impression[is_paid].mean() / _TYPICAL_RATE
    # Unpriced ads compete only with each other, for clicks.
    return np.where(is_paid, per_click / unit, 1.0), per_impression / unit


def _values_of(requests: Requests) -> RequestValues:
    return RequestValues._make(getattr(requests, name) for name in RequestValues._fields)


class ActiveAds:
    """The ads that are not paused, in one version of the catalog. An ad's place among them is its active index."""

    def __init__(self, catalog: Catalog, ledger: Ledger) -> None:
        self._catalog, self.catalog_version = catalog, catalog.version
        indexes = np.flatnonzero(catalog.is_active).astype(np.int32)
        # Each of these two maps has a spare last entry, so that -1 maps to -1.
        self.ad_index = np.append(indexes, np.int32(NO_AD))
        self.active_index = np.full(len(catalog.index) + 1, -1, np.int32)
        self.active_index[indexes] = np.arange(len(indexes))
        keys, price = catalog.index.keys[indexes], catalog.price[indexes]
        per_click, per_impression = catalog.prices.per_click[price], catalog.prices.per_impression[price]
        self.columns = AdColumns(keys, per_click / NANOS, per_impression / NANOS, self.find)
        self.rules = (
            Rulebook(catalog, self.active_index, per_click + per_impression > 0) if catalog.with_rules else None
        )
        values = _relative_values(per_click, per_impression)
        self.evidence = Evidence(ledger, keys, catalog.features[indexes], *values, ad_ids=catalog.ids[indexes])
        self.placement_lifts = PlacementLifts(ledger.context, keys)
        # A placement lifts all click rates alike, so it changes the ranking only against a price per impression.
        self.placement_matters = bool(per_click.any() and per_impression.any())
        self._all_allowed = np.ones((1, len(keys)), bool)
        self._one_tier = np.zeros(len(keys), np.int32)
        self._no_ads = self.active_index[:0]

    def find(self, ad_keys: Array) -> Array:
        """Return the active index for each ad key, or -1."""
        if not len(ad_keys):
            return self._no_ads
        return self.active_index[np.minimum(self._catalog.index.find(ad_keys), len(self.active_index) - 1)]

    def eligibility(self, requests: Requests, held_back: HeldBack | None) -> Eligibility:
        eligibility = Eligibility(
            self._all_allowed,
            np.zeros(count := len(requests.key), np.int64),
            self._one_tier,
            tiers := np.zeros(count, np.int32),
            tiers + len(self._one_tier),
            requests.restricted,
            requests.candidates.offsets,
            self.find(requests.candidates.values),
            requests.exclude.offsets,
            self.find(requests.exclude.values),
        )
        return self.rules.narrow(eligibility, requests, held_back) if self.rules else eligibility


class Selector:
    """Holds the fitted model and the random generator."""

    scope: Final = "snapshot_only"

    def __init__(
        self, catalog: Catalog, ledger: Ledger, learner: Learner, schedule: FitSchedule, floor: float, seed: int | None
    ) -> None:
        self._catalog, self._ledger, self._learner, self._schedule = catalog, ledger, learner, schedule
        self._policy, self._floor = learner.policy, floor
        self._rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_STREAM,)))
        self._active = ActiveAds(catalog, ledger)
        self._model: Model = {}

    def active_ads(self) -> ActiveAds:
        """Return the active ads of the catalog as it is now. If they have changed, the model must be fitted again."""
        if self._active.catalog_version != self._catalog.version:
            self._active, self._model = ActiveAds(self._catalog, self._ledger), {}
            self._schedule.catalog_changed()
        return self._active

    def needs_fit(self, requests: int, watermark: int) -> bool:
        self.active_ads()
        return not self._model or self._schedule.is_due(requests, watermark)

    def fit(self, requests: int, watermark: int, delays: DelayCurve) -> None:
        """Fit a model that will serve at least the next so many requests."""
        active, policy = self.active_ads(), self._policy
        ads = active.evidence.ads
        horizon = self._schedule.begin(requests, ads, watermark)
        lifts = {} if policy.contextual else active.placement_lifts.fit()
        scale = delays.exposure_scale(active.evidence) * lifts.get("exposure_scale", 1)
        evidence = replace(active.evidence, exposure_scale=scale)
        model = policy.fit(evidence, self._learner.memory, horizon, self._rng) if ads else {}
        order = np.arange(ads)
        if ads > policy.shortlist:
            # Shuffle first, so that equal ads take turns on the shortlist.
            order = self._rng.permutation(ads)
            order = order[np.argsort(-model["priority"][order])]
        self._model = {**model, **lifts, "shortlist_order": order.astype(np.int32)}

    def choice_set(self, requests: Requests, features: Ragged, held_back: HeldBack | None = None) -> ChoiceSet:
        """Work out what each request may be shown, and how likely each ad is. The model must have been fitted."""
        eligibility = self._active.eligibility(requests, held_back)
        blocks = self._blocks(eligibility, features, _values_of(requests) if self._policy.reads_requests else None)
        return ChoiceSet(self._active.columns, features, eligibility, self._floor, blocks)

    def draw(self, requests: Requests, features: Ragged, held_back: HeldBack | None = None) -> DecisionRows:
        """Draw an ad for each request. Nothing is counted yet, so a caller may discard draws."""
        choices = self.choice_set(requests, features, held_back)
        decisions = None
        for block in choices.blocks:
            drawn, propensity, reason = choices.draw(block, self._rng)
            part = DecisionRows.one_each(self._active.ad_index.take(drawn), propensity, reason, self._catalog.ids)
            if len(drawn) == len(requests.key):
                return part
            decisions = decisions or self.no_ads(len(requests), Reason.no_eligible_ad)
            decisions.put(block.requests, part)
        assert decisions is not None
        return decisions

    def no_ads(self, requests: int, reason: Reason) -> DecisionRows:
        """Return empty decisions for so many requests, with every column that `put` may later fill."""
        catalog = self._catalog
        # A retry repeats its first price, even if no ad in the catalog has one any longer.
        price = np.zeros(requests if catalog.with_rules or catalog.prices.has_any else 0, np.uint32)
        held_back = np.full(requests if catalog.with_rules else 0, "", object)
        ad, reasons = np.full(requests, NO_AD, np.int32), np.full(requests, reason.value, np.int8)
        return DecisionRows.one_each(ad, np.zeros(requests), reasons, catalog.ids, catalog.prices, price, held_back)

    def save(self, changes_only: bool) -> State:
        self.active_ads()
        return {"rng": self._rng.bit_generator.state, **nest(model=self._model)}

    def load(self, state: State) -> None:
        self.active_ads()
        self._rng.bit_generator.state, self._model = state["rng"], section(state, "model")

    @property
    def _uses_placement(self) -> bool:
        return self._active.placement_matters and "placement_lifts" in self._model

    def _blocks(
        self, eligibility: Eligibility, features: Ragged, values: RequestValues | None
    ) -> Iterator[Probabilities]:
        """Yield the probabilities for all requests, a bounded number of groups at a time."""
        features_used = _ALL_FEATURES if self._policy.contextual else int(self._uses_placement)
        group, first = group_alike(eligibility, *features, features_used)
        if values:  # Requests with the same features may still differ in their values, so each is its own group.
            group = first = np.arange(len(group), dtype=group.dtype)
        width = min(self._active.evidence.ads, self._policy.shortlist)
        if len(eligibility.candidates):
            listed = int(np.diff(eligibility.candidate_offsets).max())
            width = listed if eligibility.restricted.all() else max(width, listed)
        step = max(1, _MOST_ENTRIES // max(1, width))
        if len(first) <= step:
            columns = self._group_columns(first, eligibility, features, values)
            yield Probabilities(np.arange(len(group)), group, *columns)
            return
        parts = np.split(np.argsort(group, kind="stable"), np.cumsum(np.bincount(group // step))[:-1])
        for start, rows in zip(range(0, len(first), step), parts, strict=True):
            columns = self._group_columns(first[start : start + step], eligibility, features, values)
            yield Probabilities(rows, group[rows] - start, *columns)

    def _group_columns(
        self, examples: Array, eligibility: Eligibility, features: Ragged, values: RequestValues | None
    ) -> tuple[Array, ...]:
        """Return the fields of Probabilities that have a row for each group, given one request of each group."""
        ads, count, eligible = shortlists(eligibility, examples, self._model["shortlist_order"], self._policy.shortlist)
        if np.count_nonzero(count) == len(count) > 0:
            wanted = self._ask_policy(ads, count, examples, features, values)
        else:
            wanted = np.zeros(ads.shape)
            if len(served := np.flatnonzero(count)):
                wanted[served] = self._ask_policy(ads[served], count[served], examples[served], features, values)
        return ads, count, eligible, *apply_floor(wanted, count, self._floor)

    def _ask_policy(
        self, ads: Array, count: Array, examples: Array, features: Ragged, values: RequestValues | None
    ) -> Array:
        policy, evidence = self._policy, self._active.evidence
        context = features.padded(examples) if policy.contextual else np.empty((len(examples), 0), np.uint32)
        lifts = np.ones(len(examples))
        if self._uses_placement:
            lifts = lifts_at(self._model, features.values[features.offsets[examples]])
        own = values.take(examples) if values else None
        groups = Groups(ads, count, context, evidence.per_click, evidence.per_impression, lifts, own)
        return np.ascontiguousarray(policy.probabilities(self._model, evidence, groups), np.float64)

"""Puts groups of like requests to the policy, and draws their ads."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.batches import NO_AD, Choices, Reason, Requests
from stream_bandit.engine.catalog import Catalog
from stream_bandit.engine.eligibility import Eligibility, contenders, group_alike
from stream_bandit.engine.odds import Odds, draw, leave_room
from stream_bandit.engine.rules.placements import PlacementLifts, lifts_at
from stream_bandit.engine.rules.rulebook import Rulebook
from stream_bandit.engine.rules.value import worth_of
from stream_bandit.evidence import Evidence, Groups, Ledger
from stream_bandit.policies import Model, Policy

_MOST_ENTRIES = 262_144  # in one call to the policy: small enough to stay in the processor's cache
_ALL_FEATURES = 256


class Chooser:
    """Holds the fitted model. It serves one version of the catalog, and is replaced when that changes."""

    def __init__(self, policy: Policy, floor: float, catalog: Catalog, ledger: Ledger) -> None:
        self._policy, self._floor, self._catalog = policy, floor, catalog
        self.catalog_version = catalog.version
        self.slots = np.flatnonzero(catalog.active).astype(np.int32)
        ads = len(self.slots)
        self._slot_or_none = np.append(self.slots, np.int32(NO_AD))
        self.position_of_slot = np.full(len(catalog.index) + 1, -1, np.int32)
        self.position_of_slot[self.slots] = np.arange(ads)
        terms = catalog.terms_of[self.slots]
        per_click, per_impression = catalog.terms.click_price[terms], catalog.terms.impression_price[terms]
        paid = per_click + per_impression > 0
        self.rules = Rulebook(catalog, self.position_of_slot, paid) if catalog.ruled else None
        self.evidence = Evidence(
            ledger, catalog.index.keys[self.slots], catalog.features[self.slots], *worth_of(per_click, per_impression)
        )
        self._lifts = PlacementLifts(ledger.context, self.evidence.ad_keys)
        # A placement lifts all click rates alike, so it changes the ranking only against a price per impression.
        self._lift_matters = bool(per_click.any() and per_impression.any())
        self._all_allowed = np.ones((1, ads), bool), np.array([ads])
        self._no_ads = self.position_of_slot[:0]
        self.model: Model = {}

    def fit(self, memory: Arrays, horizon: int, rng: Generator, exposure_scale: Array) -> None:
        ads = self.evidence.ads
        lifts = {} if self._policy.contextual else self._lifts.fit()
        evidence = replace(self.evidence, exposure_scale=exposure_scale * lifts.get("exposure_scale", 1))
        model = self._policy.fit(evidence, memory, horizon, rng) if ads else {}
        order = np.arange(ads)
        if ads > self._policy.shortlist:
            # Shuffled first, so that equal ads take turns on the shortlist.
            order = rng.permutation(ads)
            order = order[np.argsort(-model["priority"][order])]
        self.model = {**model, **lifts, "shortlist_order": order.astype(np.int32)}

    def positions(self, ad_keys: Array) -> Array:
        """Where these ads are among the active ones, or -1."""
        if not len(ad_keys):
            return self._no_ads
        return self.position_of_slot[np.minimum(self._catalog.index.find(ad_keys), len(self.position_of_slot) - 1)]

    def eligibility(self, requests: Requests, closed: Array | None = None, held: Ragged | None = None) -> Eligibility:
        """Limits and caps depend on history, so the caller says which ads they hold back: see Rulebook.narrow."""
        eligibility = Eligibility(
            *self._all_allowed,
            np.zeros(len(requests), np.int64),
            requests.restricted,
            requests.candidates.offsets,
            self.positions(requests.candidates.values),
            requests.exclude.offsets,
            self.positions(requests.exclude.values),
        )
        return self.rules.narrow(eligibility, requests, closed, held) if self.rules else eligibility

    def odds(self, eligibility: Eligibility, features: Ragged) -> Iterator[Odds]:
        """The odds for every request, a bounded number of groups at a time. Changes nothing."""
        used = _ALL_FEATURES if self._policy.contextual else int(self._by_placement)
        group, first = group_alike(eligibility, *features, used)
        width = min(len(self.slots), self._policy.shortlist)
        if len(eligibility.candidates):
            listed = int(np.diff(eligibility.candidate_offsets).max())
            width = listed if eligibility.restricted.all() else max(width, listed)
        step = max(1, _MOST_ENTRIES // max(1, width))
        if len(first) <= step:
            yield Odds(np.arange(len(group)), group, *self._odds_like(first, eligibility, features))
            return
        parts = np.split(np.argsort(group, kind="stable"), np.cumsum(np.bincount(group // step))[:-1])
        for start, rows in zip(range(0, len(first), step), parts, strict=True):
            yield Odds(rows, group[rows] - start, *self._odds_like(first[start : start + step], eligibility, features))

    @property
    def _by_placement(self) -> bool:
        return self._lift_matters and "placement_lifts" in self.model

    def _odds_like(self, examples: Array, eligibility: Eligibility, features: Ragged) -> tuple[Array, ...]:
        """The fields of Odds that have a row for each group, given one request of each."""
        ads, count, eligible = contenders(eligibility, examples, self.model["shortlist_order"], self._policy.shortlist)
        if np.count_nonzero(count) == len(count) > 0:
            wanted = self._ask_policy(ads, count, examples, features)
        else:
            wanted = np.zeros(ads.shape)
            if len(served := np.flatnonzero(count)):
                wanted[served] = self._ask_policy(ads[served], count[served], examples[served], features)
        return ads, count, eligible, *leave_room(wanted, count, self._floor)

    def _ask_policy(self, ads: Array, count: Array, examples: Array, features: Ragged) -> Array:
        policy, evidence = self._policy, self.evidence
        context = features.padded(examples) if policy.contextual else np.empty((len(examples), 0), np.uint32)
        lifts = np.ones(len(examples))
        if self._by_placement:
            lifts = lifts_at(self.model, features.values[features.offsets[examples]])
        groups = Groups(ads, count, context, evidence.per_click, evidence.per_impression, lifts)
        return np.ascontiguousarray(policy.probabilities(self.model, evidence, groups), np.float64)

    def choose(self, eligibility: Eligibility, features: Ragged, rng: Generator) -> Choices:
        parts = []
        for odds in self.odds(eligibility, features):
            luck = rng.bit_generator.random_raw(len(odds.requests))
            position, propensity, reason = draw(odds, eligibility, self._floor, luck)
            parts.append((odds.requests, Choices(self._slot_or_none.take(position), propensity, reason)))
        if len(parts) == 1:
            return parts[0][1]
        choices = Choices.none(len(eligibility.audience), Reason.no_eligible_ad)
        for rows, part in parts:
            choices.put(rows, part)
        return choices

"""Puts groups of like requests to the policy, and draws their ads."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.columns.key_index import group_equal
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.batches import NO_AD, Choices, Reason, Requests
from stream_bandit.engine.catalog import Catalog
from stream_bandit.engine.eligibility import Eligibility, contenders, signatures
from stream_bandit.engine.odds import Odds, draw, leave_room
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
        self._position = np.full(len(catalog.index) + 1, -1, np.int32)
        self._position[self.slots] = np.arange(ads)
        self.evidence = Evidence(
            ledger, catalog.index.keys[self.slots], catalog.features[self.slots], np.ones(ads), np.zeros(ads)
        )
        self._all_allowed = np.ones((1, ads), bool), np.array([ads])
        self.model: Model = {}

    def fit(self, memory: Arrays, horizon: int, rng: Generator) -> None:
        ads = self.evidence.ads
        model = self._policy.fit(self.evidence, memory, horizon, rng) if ads else {}
        order = np.arange(ads)
        if ads > self._policy.shortlist:
            # Shuffled first, so that equal ads take turns on the shortlist.
            order = rng.permutation(ads)
            order = order[np.argsort(-model["priority"][order])]
        self.model = {**model, "shortlist_order": order.astype(np.int32)}

    def positions(self, ad_keys: Array) -> Array:
        """Where these ads are among the active ones, or -1."""
        if not len(ad_keys):
            return self._position[:0]
        return self._position[np.minimum(self._catalog.index.find(ad_keys), len(self._position) - 1)]

    def eligibility(self, requests: Requests) -> Eligibility:
        return Eligibility(
            *self._all_allowed,
            np.zeros(len(requests), np.int64),
            requests.restricted,
            requests.candidates.offsets,
            self.positions(requests.candidates.values),
            requests.exclude.offsets,
            self.positions(requests.exclude.values),
        )

    def odds(self, eligibility: Eligibility, features: Ragged) -> Iterator[Odds]:
        """The odds for every request, a bounded number of groups at a time. Changes nothing."""
        policy, evidence = self._policy, self.evidence
        group, first = group_equal(signatures(eligibility, *features, _ALL_FEATURES * policy.contextual))
        width = min(evidence.ads, policy.shortlist)
        if len(eligibility.candidates):
            listed = int(np.diff(eligibility.candidate_offsets).max())
            width = listed if eligibility.restricted.all() else max(width, listed)
        step = max(1, _MOST_ENTRIES // max(1, width))
        by_group = np.argsort(group, kind="stable") if len(first) > step else np.arange(len(group))
        ends = np.cumsum(np.bincount(group // step)).tolist() if len(first) > step else [len(group)]
        for part, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            examples, rows = first[part * step : (part + 1) * step], by_group[start:end]
            ads, count, eligible = contenders(eligibility, examples, self.model["shortlist_order"], policy.shortlist)
            wanted = np.zeros(ads.shape)
            if len(served := np.flatnonzero(count)):
                context = features.take(examples[served]).padded() if policy.contextual else None
                groups = Groups(
                    ads[served],
                    count[served],
                    np.empty((len(served), 0), np.uint32) if context is None else context,
                    evidence.per_click,
                    evidence.per_impression,
                    np.ones(len(served)),
                )
                wanted[served] = policy.probabilities(self.model, evidence, groups)
            chance, even = leave_room(wanted, count, self._floor)
            yield Odds(rows, group[rows] - part * step, ads, count, eligible, chance, even)

    def choose(self, eligibility: Eligibility, features: Ragged, rng: Generator) -> Choices:
        choices = Choices.none(len(eligibility.audience), Reason.no_eligible_ad)
        for odds in self.odds(eligibility, features):
            luck = rng.bit_generator.random_raw(len(odds.requests))
            position, propensity, by_floor = draw(odds, eligibility, self._floor, luck)
            reason = np.where(position < 0, Reason.no_eligible_ad.value, by_floor * Reason.floor.value)
            choices.put(odds.requests, Choices(self._slot_or_none[position], propensity, reason))
        return choices

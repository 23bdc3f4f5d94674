"""Draws ads under budgets and frequency caps, which can fill in the middle of a batch.

Draws are accepted up to the one that fills a limit, and the rest are drawn again with that ad held back. Whether a
draw is accepted depends only on the draws before it, never on itself, so every logged propensity is the true one.
"""

from collections import Counter

import numpy as np

from stream_bandit.columns.hashing import MISSING
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.batches import DecisionRows, Reason, Requests
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.event_time import EventTime
from stream_bandit.engine.outcomes.predictor import Predictor
from stream_bandit.engine.periods import Hour
from stream_bandit.engine.rules.budget_controller import BudgetController
from stream_bandit.engine.rules.frequency_log import FrequencyLog
from stream_bandit.engine.rules.headroom import Headroom
from stream_bandit.engine.rules.rulebook import HeldBack, Rulebook
from stream_bandit.engine.select.selector import Selector

_FIRST_ROUND = 512
_LEAST_ROUND = 128  # At least this many requests are drawn at once after a limit has filled.


class LimitEnforcer:
    def __init__(
        self,
        selector: Selector,
        catalog: Catalog,
        budgets: BudgetController,
        frequency_log: FrequencyLog,
        predictor: Predictor,
        time: EventTime,
        counts: Counter[str],
    ) -> None:
        self._selector, self._catalog, self._time, self._counts = selector, catalog, time, counts
        self._budgets, self._frequency_log, self._predictor = budgets, frequency_log, predictor

    def draw(self, rules: Rulebook, requests: Requests, features: Ragged, hour: Hour) -> DecisionRows:
        """Draw an ad for each request, and take it from the limits. All requests must lie in this hour."""
        headroom = self.headroom(requests, hour)
        decisions = self._selector.no_ads(len(requests), Reason.no_eligible_ad)
        # Draws after a limit fills are wasted, so a batch starts small if one is nearly full.
        pending, size = (
            np.arange(len(requests)),
            int(min(len(requests), _FIRST_ROUND + 2 * headroom.fewest_impressions())),
        )
        while len(pending):
            rows = pending[:size]
            part = requests if len(rows) == len(requests) else requests.take(rows)
            size = min(rules.targeting.most_at_once(part), self._frequency_log.most_at_once(rules.caps, part))
            if size < len(rows):
                continue
            accepted = self._draw_once(rules, headroom, part, features if part is requests else features.take(rows))
            if len(accepted.ad) == len(requests):
                return accepted
            decisions.put(rows[accepted.request], accepted)
            pending = np.concatenate([np.delete(rows, accepted.request), pending[len(rows) :]])
            size = max(_LEAST_ROUND, 2 * len(accepted.ad), int(min(len(pending), headroom.fewest_impressions())))
        return decisions

    def headroom(self, requests: Requests, hour: Hour) -> Headroom:
        # Pacing goes by nearly the latest time, so that one wild timestamp cannot release the hour's budget.
        nearly_last = (len(requests) - 1) * 99 // 100
        return self._budgets.headroom(hour, int(np.partition(requests.time, nearly_last)[nearly_last]))

    def held_back(self, rules: Rulebook, headroom: Headroom, requests: Requests) -> HeldBack:
        if not rules.has_caps:
            capped = Ragged.empty(len(requests), np.int32)
        elif self._frequency_log.make_room(len(requests) * len(rules.caps.scopes), self._time.certain):
            capped = self._frequency_log.reached(rules.caps, requests)
        else:
            # The frequency log is full, so capped ads are excluded for every known user.
            has_user, ads = requests.user != MISSING, rules.caps.all_held
            self._counts["caps_full"] += int(has_user.sum())
            capped = Ragged.from_lengths(has_user * len(ads), np.tile(ads, has_user.sum()))
        return HeldBack(headroom.closed, capped, headroom.overdue)

    def _draw_once(self, rules: Rulebook, headroom: Headroom, requests: Requests, features: Ragged) -> DecisionRows:
        """Draw for all these requests, and return the draws that are accepted."""
        catalog, held_back = self._catalog, self.held_back(rules, headroom, requests)
        drawn = self._selector.draw(requests, features, held_back)
        text = rules.held_back_text.write(held_back)
        drawn = drawn._replace(offers=catalog.prices, price=catalog.price[drawn.ad], held_back=text)
        active, fills_cap = self._selector.active_ads().active_index[drawn.ad], np.zeros(len(text), bool)
        if rules.has_caps:
            fills_cap = self._frequency_log.may_fill(rules.caps, requests.user, active)
        rates = self._predictor.cautious_rates(drawn.ad, features) if rules.budgets.has_cpc else np.zeros(len(text))
        is_accepted, count = headroom.accept(active, rates, requests.user, fills_cap)
        accepted = drawn if count == len(requests) else drawn.take(is_accepted)
        if rules.has_caps:
            self._frequency_log.record(rules.caps, requests, accepted)
        return accepted

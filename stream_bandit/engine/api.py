"""The public Python interface to the engine."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import ValidationError

from stream_bandit.columns.hashing import keys_of
from stream_bandit.columns.kernel import Array
from stream_bandit.engine import report, snapshot
from stream_bandit.engine.ad import parse_ad
from stream_bandit.engine.bandit import DEFAULT_FLOOR, DEFAULT_WINDOW_S, HOLD_MS, Bandit, Options
from stream_bandit.engine.batches import REASON_NAMES
from stream_bandit.engine.inputs import clicks_from, milliseconds, refuse_faults, requests_from, texts
from stream_bandit.engine.rules.why import explain_request
from stream_bandit.errors import InvalidInput, explain
from stream_bandit.evidence import CLICKS, EXPOSURE
from stream_bandit.policies import DEFAULT_POLICY


@dataclass(frozen=True)
class Decisions:
    """A row for each request."""

    ad_id: Array  # None where there is no ad
    propensity: Array  # the probability with which that ad was drawn; 0 where there is no ad
    reason: Array  # "policy", "floor", "retry", "no_eligible_ad" or "stale"
    campaign_id: Array  # These three are the ad's when it was chosen, and None where it has none.
    pricing: Array
    bid_micros: Array

    def __len__(self) -> int:
        return len(self.ad_id)


class Engine:
    """Chooses ads and learns from their clicks. Times are epoch milliseconds; the engine reads no clock.

    Arguments named after a record's fields are columns: a list, a NumPy or Arrow array, or one value for
    all rows. An engine is not safe to share between threads.
    """

    def __init__(
        self,
        policy: str = DEFAULT_POLICY,
        *,
        window_s: float = DEFAULT_WINDOW_S,
        floor: float = DEFAULT_FLOOR,
        seed: int | None = None,
        timezone: str = "UTC",
        renders: bool = False,
    ) -> None:
        try:
            self._bandit = Bandit(
                Options(policy=policy, window_s=window_s, floor=floor, seed=seed, timezone=timezone, renders=renders)
            )
        except ValidationError as error:
            raise InvalidInput(explain(error)) from None

    def upsert_ads(self, ads: Iterable[Mapping[str, Any]]) -> None:
        """Add ads, or replace them whole. What was learned about an id is kept. One bad ad refuses all."""
        parsed = []
        for row, record in enumerate(ads):
            try:
                parsed.append(parse_ad(record))
            except InvalidInput as error:
                raise InvalidInput(f"Ad {row}: {error}") from None
        self._bandit.catalog.upsert(parsed)

    def remove_ads(self, ad_ids: Iterable[str]) -> None:
        """Stop serving these ads. Clicks on their open impressions still count."""
        self._bandit.catalog.remove(texts("ad_ids", ad_ids))

    def decide(
        self,
        request_id: Any,
        time: Any,
        *,
        placement: Any = None,
        user_id: Any = None,
        context: Any = None,
        numbers: Any = None,
        candidates: Any = None,
        exclude: Any = None,
        expires_at: Any = None,
    ) -> Decisions:
        """Choose an ad for each request. `context` and `numbers` are a dict of columns or a column of dicts."""
        requests = requests_from(
            request_id, time, placement, user_id, context, numbers, candidates, exclude, expires_at
        )
        refuse_faults(requests)
        bandit = self._bandit
        choices = bandit.decide(requests)
        for held in (bandit.join.held, bandit.join.held_renders):
            if len(held) and not requests.stale.all():
                held.bring_forward(bandit.clock.now + bandit.join.window.ms)
                held.release(bandit.clock.now - HOLD_MS)
        terms = [np.empty(len(choices.ad), object) for _ in range(3)]  # None throughout
        if len(choices.terms):
            described, rows = bandit.catalog.terms.describe(choices.terms, len(choices.ad))
            terms = [np.array(column, object)[rows] for column in described.values()]
        ad_ids, reasons = bandit.catalog.ids.take(choices.ad), REASON_NAMES.take(choices.reason)
        return Decisions(ad_ids, choices.propensity, reasons, *terms)

    def observe_clicks(self, request_id: Any, time: Any, *, ad_id: Any = None) -> None:
        """Report clicks, in any order. `ad_id`, where given, must be the ad that was decided."""
        clicks = clicks_from(request_id, time, ad_id)
        refuse_faults(clicks)
        if len(clicks):
            self._bandit.counts["clicks_read"] += len(clicks)
            self._bandit.observe(clicks)

    def observe_renders(self, request_id: Any, time: Any, *, ad_id: Any = None) -> None:
        """Report that ads were displayed, in any order and any number of times. Needs `renders=True`."""
        if not self._bandit.options.renders:
            raise InvalidInput("This engine counts every decision as shown. Make it with Engine(renders=True).")
        renders = clicks_from(request_id, time, ad_id)
        refuse_faults(renders)
        if len(renders):
            self._bandit.observe_renders(renders)

    def explain(self, time: Any, **request: Any) -> list[dict[str, Any]]:
        """For one request, given as to `decide`: each ad's excluded_by, rate, value_micros and probability."""
        requests = requests_from("sample", time, **request)
        refuse_faults(requests)
        return explain_request(snapshot.from_bytes(self.snapshot()), requests)

    def advance(self, clicks_through: Any) -> None:
        """Say that all clicks and renders up to this time have been reported.

        Until the first call, clicks are taken to be as current as requests. After it, only this moves them.
        """
        bandit = self._bandit
        through = int(milliseconds("clicks_through", clicks_through, 1)[0])
        bandit.advance(through if bandit.follows_requests else max(through, bandit.join.clicks_through))
        for held in (bandit.join.held, bandit.join.held_renders):
            held.release(through - bandit.join.window.ms - HOLD_MS)

    def arms(self) -> list[dict[str, Any]]:
        """For each ad in the catalog: ad_id, impressions, clicks, rate with its 95% interval, and spend_micros."""
        bandit = self._bandit
        ad_ids = list(bandit.catalog.ads)
        keys = keys_of(ad_ids)
        learned = bandit.ledger.ads.get(keys)
        # Looking must not change later decisions, so exposure that is due is worked out on the side.
        slots, amounts = bandit.join.exposure_due()
        due = np.bincount(slots, amounts, len(bandit.catalog.index))[bandit.catalog.index.find(keys)]
        return report.arms(ad_ids, bandit.ledger.books.get(keys), learned[:, CLICKS], learned[:, EXPOSURE] + due)

    def totals(self) -> dict[str, int]:
        """Counts of requests and of clicks by outcome. `held_clicks` are still waiting for their request."""
        waiting = self._bandit.join.held.waiting
        return {**report.totals(self._bandit.counts, waiting), "held_clicks": waiting}

    def snapshot(self) -> bytes:
        return snapshot.to_bytes(self._bandit)

    @classmethod
    def restore(cls, data: bytes) -> Self:
        engine = cls.__new__(cls)
        engine._bandit = snapshot.from_bytes(data)
        return engine

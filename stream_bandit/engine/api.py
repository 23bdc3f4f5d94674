"""The public Python interface to the engine."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pydantic import ValidationError

from stream_bandit import limits
from stream_bandit.columns.convert import TEXT
from stream_bandit.columns.kernel import Array
from stream_bandit.engine.batches import REASON_NAMES, Events, Offer, Requests
from stream_bandit.engine.catalog.ad import ads_from
from stream_bandit.engine.core import DEFAULT_FLOOR, DEFAULT_WINDOW_S, Core, Options
from stream_bandit.engine.event_time import AFTER_TIME, Watermarks
from stream_bandit.engine.inputs import (
    events_from,
    milliseconds,
    refuse_faults,
    refuse_other_units,
    requests_from,
    rows_in,
    texts,
)
from stream_bandit.engine.join.click_filter import DEFAULT_FACTOR
from stream_bandit.engine.join.events import CLICK, RENDER, EventKind
from stream_bandit.engine.metrics import totals
from stream_bandit.engine.outcomes.predictor import Prediction
from stream_bandit.engine.storage import read_snapshot
from stream_bandit.errors import InvalidInput, explain
from stream_bandit.policies import DEFAULT_POLICY, PolicyLike, load_policy

_DECISION_TYPES = {
    "ad_id": TEXT,
    "propensity": pa.float64(),
    "reason": TEXT,
    "campaign_id": TEXT,
    "advertiser_id": TEXT,
    "pricing": TEXT,
    "bid_micros": pa.int64(),
}


@dataclass(frozen=True)
class Decisions:
    """A row for each request."""

    _request_ids: Any = field(repr=False)  # Most callers never read these, so they are converted only when asked for.
    ad_id: Array  # None where there is no ad.
    propensity: Array  # The probability with which that ad was drawn, or 0 where there is no ad.
    reason: Array  # "policy", "floor", "retry", "no_eligible_ad" or "stale"
    campaign_id: Array  # These four are the ad's when it was chosen, and None where it has none.
    pricing: Array
    bid_micros: Array
    advertiser_id: Array

    def __len__(self) -> int:
        return len(self.ad_id)

    @cached_property
    def request_id(self) -> Array:
        """Each row's request id, as text."""
        ids: Array = texts("request_id", self._request_ids).to_numpy(zero_copy_only=False)
        return ids

    def to_arrow(self) -> pa.Table:
        """Return the decisions as a table, which pandas and polars both read."""
        columns = {name: pa.array(getattr(self, name), kind) for name, kind in _DECISION_TYPES.items()}
        return pa.table({"request_id": texts("request_id", self._request_ids), **columns})


class Engine:
    """Chooses ads and learns from their clicks. Times are epoch milliseconds; the engine reads no clock.

    Arguments named after a record's fields are columns: a list, a NumPy or Arrow array, a pandas or polars
    Series, or one value for all rows. An engine is not safe to share between threads.
    """

    def __init__(
        self,
        policy: PolicyLike = DEFAULT_POLICY,
        *,
        window_s: float = DEFAULT_WINDOW_S,
        floor: float = DEFAULT_FLOOR,
        seed: int | None = None,
        timezone: str = "UTC",
        renders: bool = False,
        invalid_click_factor: float = DEFAULT_FACTOR,
    ) -> None:
        try:
            options = Options(
                window_s=window_s,
                floor=floor,
                seed=seed,
                timezone=timezone,
                renders=renders,
                invalid_click_factor=invalid_click_factor,
            )
        except ValidationError as error:
            raise InvalidInput(explain(error)) from None
        self._core = Core(options, policy=load_policy(policy))

    def upsert_ads(self, ads: Iterable[Mapping[str, Any]] | Any) -> None:
        """Add ads, from dicts or a frame, or replace them whole. One bad ad refuses all.

        What was learned about an id is kept.
        """
        self._core.update_catalog({ad.ad_id: ad for ad in ads_from(ads)})

    def remove_ads(self, ad_ids: Iterable[str]) -> None:
        """Stop serving these ads. Clicks on their open impressions still count.

        After 30 days of event time an ad is forgotten, with its counts and spend. Pause it to keep them.
        """
        self._core.update_catalog(dict.fromkeys(texts("ad_ids", ad_ids).drop_null().to_pylist()))

    def decide(
        self,
        request_id: Any,
        time: Any,
        *,
        placement: Any = None,
        user_id: Any = None,
        context: Any = None,
        tags: Any = None,
        numbers: Any = None,
        candidates: Any = None,
        exclude: Any = None,
        expires_at: Any = None,
    ) -> Decisions:
        """Choose an ad for each request.

        `context`, `tags` and `numbers` are each a frame, a dict of columns or a column of dicts.
        """
        if type(request_id) is not str:  # The result keeps the ids, which the caller must be free to change.
            request_id = request_id.copy() if type(request_id) is list else texts("request_id", request_id)
        requests = requests_from(
            request_id, time, placement, user_id, context, numbers, candidates, exclude, expires_at, tags
        )
        self._check(requests)
        if expires_at is not None:
            self._check_unit("expires_at", milliseconds("expires_at", expires_at, len(requests), missing=AFTER_TIME))
        decided = self._core.decide(requests)
        if len(decided.price):
            offers, places = decided.distinct_offers()
            prices = [np.array(column, object)[places] for column in zip(*offers, strict=True)]
        else:
            prices = [np.empty(len(decided.ad), object) for _ in Offer._fields]  # An empty object array holds None.
        return Decisions(request_id, decided.ad_id, decided.propensity, REASON_NAMES.take(decided.reason), *prices)

    def observe_clicks(self, request_id: Any, time: Any, *, ad_id: Any = None) -> None:
        """Report clicks, in any order. `ad_id`, where given, must be the ad that was decided."""
        self._observe(CLICK, request_id, time, ad_id)

    def observe_renders(self, request_id: Any, time: Any, *, ad_id: Any = None) -> None:
        """Report that ads were displayed, in any order and any number of times. Needs `renders=True`."""
        if not self._core.options().renders:
            raise InvalidInput("This engine counts every decision as shown. Make it with Engine(renders=True).")
        self._observe(RENDER, request_id, time, ad_id)

    def explain(self, time: Any, **request: Any) -> list[dict[str, Any]]:
        """Return each ad's excluded_by, rate, value_micros and probability for one request, given as to `decide`."""
        requests = requests_from("sample", time, **request)
        self._check(requests)
        return self._copy().explain(requests)

    def predict(
        self, *, placement: Any = None, context: Any = None, tags: Any = None, numbers: Any = None, ad_ids: Any = None
    ) -> Prediction:
        """Return each ad's click rate and its 95% interval for each row, given as to `decide`. Nothing changes.

        The rates come from all that was learned, whatever the policy. `ad_ids` is by default the whole catalog.
        """
        catalog, rows = self._core.metrics().ads, rows_in(placement, context, tags, numbers)
        wanted = list(catalog) if ad_ids is None else texts("ad_ids", ad_ids).to_pylist()
        if unknown := [ad_id for ad_id in wanted if ad_id not in catalog]:
            raise InvalidInput(f"The ad {unknown[0]!r} is not in the catalog.")
        if rows * len(wanted) > limits.MAX_PREDICTIONS:
            raise InvalidInput(
                f"{rows:,} rows times {len(wanted):,} ads is over {limits.MAX_PREDICTIONS:,} predictions. "
                "Pass fewer rows at a time, or name some ad_ids."
            )
        requests = requests_from(pa.repeat("sample", rows), 0, placement, context=context, tags=tags, numbers=numbers)
        refuse_faults(requests)
        return self._copy().predict(requests, wanted)

    def advance(self, clicks_through: Any) -> None:
        """Say that all clicks and renders up to this time have been reported.

        Until the first call, clicks are taken to be as current as requests. After it, only this moves them.
        """
        self._check_unit("clicks_through", times := milliseconds("clicks_through", clicks_through, 1))
        through, metrics = int(times[0]), self._core.metrics()
        self._core.advance(Watermarks(through if metrics.follows_requests else max(through, metrics.watermarks.events)))

    def arms(self) -> list[dict[str, Any]]:
        """Return for each ad in the catalog its counts, its rate with a 95% interval, spend and overdelivery."""
        return self._core.metrics().arms()

    def totals(self) -> dict[str, int]:
        """Return counts of requests and of clicks by outcome. `held_clicks` are still waiting for their request."""
        metrics = self._core.metrics()
        waiting, _ = metrics.pending_events(CLICK)
        return {**totals(metrics.counts, waiting), "held_clicks": waiting}

    def goals_at_risk(self) -> list[dict[str, Any]]:
        """Return the impression goals that the traffic will not meet, with their delivery and a forecast."""
        return self._core.metrics().goals_at_risk()

    @property
    def learning_paused(self) -> bool:
        """Whether clicks have evidently stopped arriving. Ads are still served, from what was learned before."""
        return self._core.metrics().learning_paused

    def snapshot(self) -> bytes:
        """Return all state as versioned bytes, for `restore`."""
        return self._core.snapshot()

    @classmethod
    def restore(cls, data: bytes, *, policy: PolicyLike | None = None) -> Self:
        """Return an engine that goes on exactly as the one that made the snapshot would have.

        A snapshot never loads code, so a policy of your own must be given again. Another policy keeps the evidence.
        """
        engine = cls.__new__(cls)
        engine._core = Core.from_state(read_snapshot(data), None if policy is None else load_policy(policy))
        return engine

    def _observe(self, kind: EventKind, request_id: Any, time: Any, ad_id: Any) -> None:
        events = events_from(request_id, time, ad_id)
        self._check(events)
        if len(events):
            self._core.observe(kind, events)

    def _copy(self) -> Core:
        """Return a core to ask questions of. Answering fits and ages it, which would change later decisions."""
        return Core.from_state(read_snapshot(self.snapshot()), self._core.policy())

    def _check(self, batch: Requests | Events) -> None:
        self._check_unit("time", batch.time)
        refuse_faults(batch)

    def _check_unit(self, name: str, times: Array) -> None:
        refuse_other_units(name, times, self._core.metrics().now)

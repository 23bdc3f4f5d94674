"""Joins the decisions topic to the clicks topic in event time, by the engine's own rules."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit.backtest.log import NEVER
from stream_bandit.backtest.sources.external_sort import Cursor, ExternalSort, looked_up
from stream_bandit.columns.hashing import keys_of, mix
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.key_index import KeyIndex, group_equal
from stream_bandit.engine import (
    BEFORE_TIME,
    CLICK,
    Core,
    DecisionRows,
    Options,
    OutcomeKind,
    Outcomes,
    Reason,
    Watermarks,
    events_from,
    requests_from,
)
from stream_bandit.kafka.broker import places_of


def _identities(key: Array, number: Array, shard: Array) -> Array:
    """Return a hash of each request's key, its shard, and one more number: its offset or its time."""
    identities: Array = key ^ mix(mix(number.astype(np.uint64)) + shard.astype(np.uint64))
    return identities


def _shards(records: pa.RecordBatch) -> Array:
    """Return each record's partition. Its `order` column holds its partition and its offset."""
    return places_of(records["order"].to_numpy())[0].astype(np.int16)


def impressions_in(decisions: ExternalSort) -> Iterator[pa.RecordBatch]:
    """Yield the decisions that showed an ad. If a request was decided twice, only the first decision counts."""
    seen, seen_at = KeyIndex(), None
    for block in decisions:
        time = block["time"].to_numpy()
        identities = _identities(keys_of(block["request_id"]), block["request_offset"].to_numpy(), _shards(block))
        first = group_equal(identities)[1]
        first = first[(seen.find(identities[first]) < 0) & block["shown"].to_numpy(zero_copy_only=False)[first]]
        if time[-1] != seen_at:
            seen, seen_at = KeyIndex(), time[-1]
        seen.add(identities[time == seen_at])
        if len(first):
            yield block.take(first)


class _Rewards:
    """An outcome sink that collects the credited clicks."""

    kinds: ClassVar[tuple[OutcomeKind, ...]] = (OutcomeKind.CLICKED,)
    takes_corrections: ClassVar[bool] = False

    def __init__(self) -> None:
        self._batches: list[pa.RecordBatch] = []

    def apply(self, outcomes: Outcomes) -> None:
        assert outcomes.event_time is not None
        time = outcomes.column("time")
        identities = _identities(outcomes.column("key"), time, outcomes.column("shard")).view(np.int64)
        clicked_at = np.maximum(outcomes.event_time, time)
        self._batches.append(pa.record_batch({"time": time, "order": identities, "click_time": clicked_at}))

    def take(self) -> list[pa.RecordBatch]:
        batches, self._batches = self._batches, []
        return batches


def rewards_of(
    impressions: Iterable[pa.RecordBatch],
    clicks: ExternalSort,
    window_s: float,
    invalid_click_factor: float = 0,
    counts: Counter[str] | None = None,
) -> Iterator[pa.RecordBatch]:
    """Yield a row for each clicked impression: its `time`, its identity as `order`, and its `click_time`.

    The engine's counts, such as "invalid_clicks", are added to `counts` at the end.
    """
    cursor, rewards = Cursor(clicks), _Rewards()
    options = Options(policy="random", window_s=window_s, floor=0, invalid_click_factor=invalid_click_factor)
    core = Core(options, sinks=[rewards], watches_tracker=False)
    core.advance(Watermarks(BEFORE_TIME))

    def observe(before: int) -> Iterator[pa.RecordBatch]:
        for records in cursor.before(before):
            events = events_from(records["request_id"], records["time"], records["ad_id"])
            core.observe(CLICK, events, arrived=events.time)
            core.advance(Watermarks(int(events.time[-1])))
            yield from rewards.take()

    for block in impressions:
        requests = requests_from(block["request_id"], block["time"], block["placement"], block["user_id"])
        requests.shard = _shards(block)
        reasons = np.full(len(block), Reason.policy.value, np.int8)
        core.replay(requests, DecisionRows.logged(block["ad_id"], np.zeros(len(block)), reasons))
        yield from rewards.take()
        yield from observe(int(requests.time[-1]))
        core.advance(Watermarks(int(requests.time[-1])))
        core.fit()  # This also forgets the impressions whose window has closed.
    yield from observe(NEVER)
    if counts is not None:
        counts.update(core.metrics().counts)


def joined(impressions: Iterable[pa.RecordBatch], rewards: ExternalSort) -> Iterator[pa.RecordBatch]:
    """Yield the impressions with a `click_time` column, which is null for those that have no reward."""

    def identities(block: pa.RecordBatch) -> Array:
        return _identities(keys_of(block["request_id"]), block["time"].to_numpy(), _shards(block))

    for block, click_time in looked_up(impressions, identities, rewards, "click_time"):
        yield block.append_column("click_time", click_time)


def rendered(decisions: ExternalSort, renders: ExternalSort, clicks: ExternalSort) -> Iterator[pa.RecordBatch]:
    """Yield the impressions that had a render or a click.

    Both `renders` and `clicks` come from `rewards_of`, since a render is matched in the same way as a click.
    """
    for block, clicked in zip(*(joined(impressions_in(decisions), rows) for rows in (renders, clicks)), strict=True):
        seen = pc.or_(block["click_time"].is_valid(), clicked["click_time"].is_valid())
        if seen.true_count:
            yield block.drop_columns("click_time").filter(seen)

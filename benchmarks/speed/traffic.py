"""Seeded requests, clicks and catalogs, in the shapes that are timed."""

import time
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from stream_bandit.wire import Codec
from stream_bandit.wire.avro.schemas import own_schema

CLICK_RATE = 0.03
MEAN_DELAY_MS = 10_000
_VALUES_OF_FEATURES = (20, 3, 10, 24)  # such as country, device, section and hour: 14,400 contexts
_TOPICS = 20


@dataclass(frozen=True)
class Shape:
    """The defaults are the standard load."""

    ads: int = 100
    features: int = 4
    partitions: int = 4
    candidates: int = 0
    numbers: int = 0
    tags: int = 0
    unique_contexts: bool = False
    bad_share: float = 0
    registry: bool = False
    changing_catalog: bool = False
    rules: bool = False
    keyed: bool = True
    settings: dict = field(default_factory=dict)

    @property
    def ad_ids(self):
        return [f"ad-{number}" for number in range(self.ads)]

    def catalog(self):
        return [{"ad_id": ad_id, **(_rules(at) if self.rules else {})} for at, ad_id in enumerate(self.ad_ids)]


def _rules(number):
    # One campaign in ten has a goal, and one a higher priority. Pacing lets those take only a part of the traffic.
    tier = {0: {"impression_goal": 10**8}, 1: {"priority": 1, "daily_budget_micros": 10**10}}.get(number // 5 % 10, {})
    return {
        "name": f"Ad number {number}",
        "advertiser_id": f"advertiser-{number // 10}",
        "campaign_id": f"campaign-{number // 5}",
        "placements": ["default"],
        "targeting": {"f0": [f"v{(number + step) % 20}" for step in range(10)]},
        "targeting_not": {"f1": [f"v{number % 30}"], "topic": [f"t{number % 20}"]},
        # The ad is off for one hour a day, and other ads are off at other hours.
        "schedule": [f"{(number + 1) % 24:02}:00-{number % 24:02}:00"],
        "starts_at": 10**12,
        "ends_at": (int(time.time()) // 86_400 + 10) * 86_400_000,
        "pricing": "cpm" if number % 2 else "cpc",
        "bid_micros": 1_500_000 if number % 2 else 50_000,
        "daily_budget_micros": 10**13,
        "total_budget_micros": 10**14,
        "max_impressions": 10**8,
        "frequency_cap": 3,
        "frequency_window_s": 3600,
        "frequency_scope": ("ad", "campaign", "advertiser")[number // 10 % 3],
    } | tier


def uuids(rng, count):
    digits = np.frombuffer(b"0123456789abcdef", np.uint8)[rng.integers(16, size=(count, 36), dtype=np.uint8)]
    digits[:, [8, 13, 18, 23]] = ord("-")
    return pa.array(digits.view("S36").ravel()).cast(pa.string())


def _labels(prefix, numbers):
    return pa.array([f"{prefix}{number}" for number in range(numbers.max() + 1)]).take(numbers.ravel())


def context_codes(rng, count, features):
    return rng.integers(np.resize(_VALUES_OF_FEATURES, features), size=(count, features))


def _maps(prefix, count, width, items):
    keys = _labels(prefix, np.tile(np.arange(width), count))
    return pa.MapArray.from_arrays(np.arange(count + 1) * width, keys, items)


def _records(kind, count, **columns):
    own = own_schema(kind)
    arrays = [
        columns[column.name].cast(column.type)
        if column.name in columns
        else pa.repeat(pa.scalar(own.fields[column.name]["default"], column.type), count)
        for column in own.arrow
    ]
    return pa.RecordBatch.from_arrays(arrays, schema=own.arrow)


def requests(shape, rng, times):
    count = len(times)
    codes = context_codes(rng, count, shape.features)
    if shape.unique_contexts:
        codes[:, -1] = rng.permutation(count)
    columns = {"context": _maps("f", count, shape.features, _labels("v", codes))}
    if shape.numbers:
        columns["numbers"] = _maps("n", count, shape.numbers, pa.array(rng.lognormal(size=count * shape.numbers)))
    if shape.candidates:
        listed = _labels("ad-", rng.integers(shape.ads, size=count * shape.candidates))
        columns["candidates"] = pa.ListArray.from_arrays(np.arange(count + 1) * shape.candidates, listed)
    if shape.rules:
        columns["user_id"] = _labels("user-", rng.integers(count // 5 + 1, size=count))
    if shape.tags:
        topics = _labels("t", rng.integers(_TOPICS, size=count * shape.tags))
        lists = pa.ListArray.from_arrays(np.arange(count + 1) * shape.tags, topics)
        columns["tags"] = pa.MapArray.from_arrays(np.arange(count + 1), pa.repeat("topic", count), lists)
    return _records("request", count, request_id=uuids(rng, count), time=pa.array(times), **columns)


def events(kind, request_ids, times):
    return Codec().encode(kind, _records(kind, len(times), request_id=request_ids, time=pa.array(times)))


def clicks(rng, records, mean_delay_ms=MEAN_DELAY_MS):
    """Their times, in order, and their messages. No ad is better than another, so none drops out of the running."""
    clicked = np.flatnonzero(rng.random(len(records)) < CLICK_RATE)
    delays = rng.exponential(mean_delay_ms, len(clicked)).astype(np.int64)
    times = records["time"].to_numpy().view(np.int64)[clicked] + delays
    order = times.argsort()
    return times[order], events("click", records["request_id"].take(clicked[order]), times[order])

"""What goes into the engine and what comes out: columns of numbers, with text reduced to 64-bit keys."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa

from stream_bandit import limits
from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.columns.key_index import group_equal
from stream_bandit.columns.ragged import Ragged

NO_AD = -1
_END_OF_TIME = 2**60  # Within this, sums and differences of times cannot overflow.


class Reason(IntEnum):
    policy = 0
    floor = 1
    retry = 2
    no_eligible_ad = 3
    stale = 4


REASON_NAMES = np.array([reason.name for reason in Reason], object)


class Offer(NamedTuple):
    """The fields of an ad that say what an impression costs and who pays."""

    campaign_id: str | None = None
    pricing: str | None = None
    bid_micros: int | None = None
    advertiser_id: str | None = None


class Offers(Protocol):
    def __getitem__(self, number: int, /) -> Offer: ...


class DecisionRows(NamedTuple):
    """A row for each slot of each request, in order of request and then of slot. Every request has one slot today.

    Ads and prices are dictionary-encoded: each row holds a number, which `ad_ids` or `offers` spells out.
    """

    request: Array  # The request's row in its batch.
    slot: Array
    ad: Array  # NO_AD where the slot is empty.
    propensity: Array  # 0 where the slot is empty.
    reason: Array
    ad_ids: Array  # Its last entry is None, so that NO_AD reads as None.
    offers: Offers = (Offer(),)
    price: Array = np.empty(0, np.uint32)  # It may be empty if every row has offer 0, which is free.
    held_back: Array = np.empty(0, object)  # The text of a decision's `held_back`. It is empty if no ad has rules.

    @classmethod
    def one_each(cls, ad: Array, propensity: Array, reason: Array, ad_ids: Array, *more: Any) -> "DecisionRows":
        """Make the decisions for a batch of requests that have one slot each."""
        return cls(np.arange(len(ad)), np.zeros(len(ad), np.uint8), ad, propensity, reason, ad_ids, *more)

    @classmethod
    def logged(cls, ad_id: pa.Array, propensity: Array, reason: Array) -> "DecisionRows":
        """Make decisions for `Core.replay` from the columns of decision records."""
        encoded = ad_id.dictionary_encode()
        ad_ids = np.array([*encoded.dictionary.to_pylist(), None], object)
        return cls.one_each(encoded.indices.fill_null(NO_AD).to_numpy(), propensity, reason, ad_ids)

    @property
    def ad_id(self) -> Array:
        return self.ad_ids.take(self.ad)

    def distinct_offers(self) -> tuple[list[Offer], Array]:
        """Return the offers that occur, and for each row the place of its own among them."""
        if not len(self.price):
            return [Offer()], np.zeros(len(self.ad), np.int64)
        places, first = group_equal(self.price.astype(np.uint64))
        return [self.offers[number] for number in self.price[first].tolist()], places

    def take(self, rows: Array) -> "DecisionRows":
        """Return these rows. Their `request` still refers to the whole batch."""
        price, held_back = (column[rows] if len(column) else column for column in (self.price, self.held_back))
        request, slot, ad, propensity, reason = (column[rows] for column in self[:5])
        return DecisionRows(request, slot, ad, propensity, reason, self.ad_ids, self.offers, price, held_back)

    def put(self, rows: Array, other: "DecisionRows") -> None:
        """Fill these rows with the answers in `other`, which numbers its ads and prices in the same way."""
        for name in ("ad", "propensity", "reason", "price", "held_back"):
            if len(answers := getattr(other, name)):
                getattr(self, name)[rows] = answers


@kernel
def _extremes(id_bytes: Array, time: Array) -> tuple[int, int, int, int]:
    shortest, longest, earliest, latest = 1, 1, 0, 0
    for row in range(len(time)):
        shortest, longest = min(shortest, id_bytes[row]), max(longest, id_bytes[row])
        earliest, latest = min(earliest, time[row]), max(latest, time[row])
    return shortest, longest, earliest, latest


@dataclass
class _Batch:
    key: Array  # The hash of the request id.
    id_bytes: Array  # The length of the request id, or 0 if it is blank.
    time: Array

    def __len__(self) -> int:
        return len(self.key)

    def take(self, rows: Array) -> Self:
        return type(self)(*(getattr(self, field.name).take(rows) for field in fields(self)))

    def faults(self) -> Iterator[tuple[Array, str]]:
        """Yield each way in which rows are unusable, as a mask of those rows and the cause."""
        shortest, longest, earliest, latest = _extremes(self.id_bytes, self.time)
        if not shortest:
            yield self.id_bytes == 0, "request_id is empty"
        if longest > limits.MAX_ID_BYTES:
            yield self.id_bytes > limits.MAX_ID_BYTES, f"request_id is longer than {limits.MAX_ID_BYTES} bytes"
        if earliest < -_END_OF_TIME or latest > _END_OF_TIME:
            yield (self.time < -_END_OF_TIME) | (self.time > _END_OF_TIME), "time is not in epoch milliseconds"


@dataclass
class Requests(_Batch):
    shard: Array  # The partition that the request came from.
    stale: Array  # Whether it is past its deadline, and so gets no ad.
    placement: Array
    user: Array  # MISSING where the request has no user.
    context_names: Ragged
    context_values: Ragged  # MISSING where a request lacks the feature.
    number_names: Ragged  # MISSING where a request lacks the number.
    number_values: Ragged
    restricted: Array  # Whether `candidates` applies. If so, an empty list allows no ad.
    candidates: Ragged
    exclude: Ragged
    tag_names: Ragged  # A name comes once for each of its values, and those are next to each other.
    tag_values: Ragged  # MISSING where a value is null or blank.

    def faults(self) -> Iterator[tuple[Array, str]]:
        yield from super().faults()
        for name, column, most in (
            ("context", self.context_names, limits.MAX_FEATURES),
            ("numbers", self.number_names, limits.MAX_FEATURES),
            ("tags", self.tag_names, limits.MAX_TAG_VALUES),
            ("candidates", self.candidates, limits.MAX_CANDIDATES),
            ("exclude", self.exclude, limits.MAX_CANDIDATES),
        ):
            if len(column.values) > most:
                yield column.lengths > most, f"{name} has more than {most} entries"
        if len(self.number_values.values) and not (finite := np.isfinite(self.number_values.values)).all():
            rows = self.number_values.row_of_value[~finite]
            yield np.bincount(rows, minlength=len(self)) > 0, "numbers holds NaN or infinity"


@dataclass
class Events(_Batch):
    """Clicks or renders, each naming the request that it belongs to."""

    ad_key: Array  # MISSING where the event names no ad.
    receipt: Array  # The caller's own number for this delivery of the event. The engine only hands it back.

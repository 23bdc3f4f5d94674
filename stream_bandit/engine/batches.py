"""Requests and clicks as the engine takes them: columns of numbers, with text reduced to keys."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from stream_bandit import limits
from stream_bandit.columns.kernel import Array, kernel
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


class Choices(NamedTuple):
    ad: Array  # catalog slot, or NO_AD
    propensity: Array  # 0 where there is no ad
    reason: Array
    # Both may be left empty where no ad has rules.
    terms: Array = np.empty(0, np.uint32)  # numbered by the catalog's Terms
    held_back: Array = np.empty(0, object)  # a text for each request: see HeldBack

    @classmethod
    def none(cls, rows: int, reason: Reason, with_rules: bool = False) -> "Choices":
        none = cls(np.full(rows, NO_AD, np.int32), np.zeros(rows), np.full(rows, reason.value, np.int8))
        if not with_rules:
            return none
        return none._replace(terms=np.zeros(rows, np.uint32), held_back=np.full(rows, "", object))

    def take(self, rows: Array) -> "Choices":
        return Choices(*(column[rows] if len(column) else column for column in self))

    def put(self, rows: Array, other: "Choices") -> None:
        for column, values in zip(self, other, strict=True):
            if len(values):
                column[rows] = values


@kernel
def _extremes(id_bytes: Array, time: Array) -> tuple[int, int, int, int]:
    shortest, longest, earliest, latest = 1, 1, 0, 0
    for row in range(len(time)):
        shortest, longest = min(shortest, id_bytes[row]), max(longest, id_bytes[row])
        earliest, latest = min(earliest, time[row]), max(latest, time[row])
    return shortest, longest, earliest, latest


@dataclass
class _Batch:
    key: Array  # of the request id
    id_bytes: Array
    time: Array

    def __len__(self) -> int:
        return len(self.key)

    def take(self, rows: Array) -> Self:
        return type(self)(*(getattr(self, field.name).take(rows) for field in fields(self)))

    def faults(self) -> Iterator[tuple[Array, str]]:
        """Each way in which rows can be unusable: a mask of those rows, and the cause."""
        shortest, longest, earliest, latest = _extremes(self.id_bytes, self.time)
        if not shortest:
            yield self.id_bytes == 0, "request_id is empty"
        if longest > limits.MAX_ID_BYTES:
            yield self.id_bytes > limits.MAX_ID_BYTES, f"request_id is longer than {limits.MAX_ID_BYTES} bytes"
        if earliest < -_END_OF_TIME or latest > _END_OF_TIME:
            yield (self.time < -_END_OF_TIME) | (self.time > _END_OF_TIME), "time is not in epoch milliseconds"


@dataclass
class Requests(_Batch):
    shard: Array
    stale: Array
    placement: Array
    user: Array  # MISSING where there is none
    context_names: Ragged
    context_values: Ragged  # MISSING where a request lacks the feature
    number_names: Ragged  # MISSING where a request lacks the number
    number_values: Ragged
    restricted: Array  # whether `candidates` applies; an empty list allows no ad
    candidates: Ragged
    exclude: Ragged

    def faults(self) -> Iterator[tuple[Array, str]]:
        yield from super().faults()
        for name, column, most in (
            ("context", self.context_names, limits.MAX_FEATURES),
            ("numbers", self.number_names, limits.MAX_FEATURES),
            ("candidates", self.candidates, limits.MAX_CANDIDATES),
            ("exclude", self.exclude, limits.MAX_CANDIDATES),
        ):
            if len(column.values) > most:
                yield column.lengths > most, f"{name} has more than {most} entries"
        if len(self.number_values.values) and not (finite := np.isfinite(self.number_values.values)).all():
            rows = self.number_values.row_of_value[~finite]
            yield np.bincount(rows, minlength=len(self)) > 0, "numbers holds NaN or infinity"


@dataclass
class Clicks(_Batch):
    ad_key: Array  # MISSING where the click names no ad
    receipt: Array  # the caller's own number for this click; the engine only hands it back

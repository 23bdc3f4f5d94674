"""Sorts rows into strata: stretches of the log, hours of the day, and the values of each feature.

With right propensities, every ad and every policy has its due weight in each stratum. The strata of one dimension,
such as `geo`, never overlap.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stream_bandit.backtest.estimators import BASELINE, WeightedRows
from stream_bandit.backtest.log import Log
from stream_bandit.backtest.measures import Payoff
from stream_bandit.backtest.replay.steps import Step
from stream_bandit.backtest.sums import add_rows
from stream_bandit.columns.hashing import MISSING, key_of, mix
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.key_index import KeyIndex, group_equal
from stream_bandit.times import iso_time

MOST_STRATA = 2048
_MOST_STRETCHES = 64
_MOST_VALUES = 128  # Of one dimension. They are taken as they come, so the common ones are among them.
_LEAST_ROWS = 50
_HOUR_MS = 3_600_000
STRETCH, _HOUR, _PLACEMENT, _COMBINATION = np.arange(1, 5, dtype=np.uint64)  # A feature's dimension is its key.


class Membership(NamedTuple):
    """An entry for each stratum that each row of a step is in."""

    row: Array
    stratum: Array


class _Values(NamedTuple):
    """An entry for each row that has a value in some dimension. Dimensions and values are keys."""

    row: Array
    dimension: Array
    value: Array
    describe: Callable[[int, np.uint64], str]  # It takes a row and a dimension.


def _range_numbers(numbers: Array) -> Array:
    """Number the ranges that these numbers fall in. Each range is half an octave, so no scale has to be known."""
    fraction, exponent = np.frexp(numbers)
    ranges: Array = (exponent * 8 + np.trunc(fraction * 4).astype(np.int64)).astype(np.uint64)
    return ranges


def _values_of(step: Step) -> Iterator[_Values]:
    requests, rows = step.requests, np.arange(len(step))

    def entries(field: str, row: int, name: np.uint64 | None = None) -> list[tuple[str, str]]:
        pairs = step.records[field][row].as_py() or ()
        return [(own, value) for own, value in pairs if name is None or key_of(own) == name]

    def context(row: int, name: np.uint64 | None = None) -> str:
        return " and ".join(f"{own} is {value}" for own, value in entries("context", row, name))

    def number(row: int, name: np.uint64) -> str:
        return "{} is near {:.3g}".format(*entries("numbers", row, ~name)[0])

    def placement(row: int, _: np.uint64) -> str:
        return f"placement is {step.records['placement'][row].as_py() or 'default'}"

    if step.records["placement"].null_count < len(step):
        yield _Values(rows, np.full(len(rows), _PLACEMENT), requests.placement, placement)
    if len((names := requests.context_names).values):
        yield _Values(names.row_of_value, names.values, requests.context_values.values, context)
        if len(several := np.flatnonzero(names.lengths > 1)):
            running = np.append(np.uint64(0), mix(mix(names.values) ^ requests.context_values.values).cumsum())
            whole = np.diff(running[names.offsets])[several]
            yield _Values(several, np.full(len(several), _COMBINATION), whole, lambda row, _: context(row))
    if len((names := requests.number_names).values):
        # The name is inverted, since a text feature may have the same one.
        dimension = np.where(names.values == MISSING, MISSING, ~names.values)
        yield _Values(names.row_of_value, dimension, _range_numbers(requests.number_values.values), number)


class Strata:
    """Numbers the strata as it meets them. The stretches of the log come first, in order."""

    def __init__(self, log: Log) -> None:
        self._rows, self._timed = log.rows, log.timed
        self.stretches = min(_MOST_STRETCHES, max(1, log.rows // _LEAST_ROWS))
        self._first_time, self._last_time = np.full(self.stretches, 2**62), np.full(self.stretches, -(2**62))
        hours = range(24 * log.timed)
        self.dimensions = [STRETCH] * self.stretches + [_HOUR for _ in hours]
        self._places = [""] * self.stretches + [f"in the hour from {hour:02}:00 UTC" for hour in hours]
        self._fixed, self._index = len(self.dimensions), KeyIndex()
        self._counts: dict[np.uint64, int] = {}

    def __len__(self) -> int:
        return len(self.dimensions)

    def of(self, step: Step) -> Membership:
        """Return the strata of the step's rows."""
        rows, time = np.arange(len(step)), step.requests.time
        stretch = step.serial * self.stretches // self._rows
        parts = [(rows, stretch)]
        if self._timed:
            np.minimum.at(self._first_time, stretch, time)
            np.maximum.at(self._last_time, stretch, time)
            parts.append((rows, self.stretches + time // _HOUR_MS % 24))
        for values in _values_of(step):
            number = self._numbers(values)
            parts.append((values.row[number >= 0], self._fixed + number[number >= 0]))
        return Membership(*map(np.concatenate, zip(*parts, strict=True)))

    def _numbers(self, values: _Values) -> Array:
        """Return each entry's number among the strata of features, or -1 if there is no room for its value."""
        keys = mix(values.dimension) ^ values.value
        number = self._index.find(keys)
        if len(self) == MOST_STRATA or not len(new := np.flatnonzero((number < 0) & (values.dimension != MISSING))):
            return number
        full = np.array([name for name, count in self._counts.items() if count == _MOST_VALUES], np.uint64)
        new = new[~np.isin(values.dimension[new], full)]
        for entry in new[group_equal(keys[new])[1]].tolist():
            dimension = values.dimension[entry]
            if len(self) < MOST_STRATA and self._counts.setdefault(dimension, 0) < _MOST_VALUES:
                self._counts[dimension] += 1
                self._index.add(keys[entry : entry + 1])
                self.dimensions.append(dimension)
                self._places.append(f"where {values.describe(int(values.row[entry]), dimension):.200}")
        return self._index.find(keys) if len(new) else number

    def describe(self, first: int, last: int) -> str:
        """Say where some strata lie, as in "where geo is de". Only stretches can be taken several at a time."""
        if first >= self.stretches:
            return self._places[first]
        if last - first + 1 == self.stretches:
            return "overall"
        if self._timed:
            start, end = (iso_time(int(time))[:19] for time in (self._first_time[first], self._last_time[last]))
            return f"from {start} to {end} UTC"
        start_row, end_row = (-(-stretch * self._rows // self.stretches) for stretch in (first, last + 1))
        return f"in rows {start_row + 1:,} to {end_row:,}"


class Imbalance:
    """Measures how much of a policy's gain comes only from having too much weight where every ad earns more.

    That is Simpson's paradox. Right propensities leave only a little noise here. Slightly wrong ones leave a bias,
    which on a long log would otherwise pass for a real difference.
    """

    def __init__(self, strata: Strata, policies: int, groups: int) -> None:
        self._strata = strata
        # The columns are each policy's weight, then the baseline's reward, and then the number of rows.
        self._sums = np.zeros((groups, MOST_STRATA, policies + 2))

    def add(self, members: Membership, weighted: Sequence[WeightedRows], payoff: Payoff, group: Array | None) -> None:
        logged = weighted[BASELINE]
        reward = logged.weight * payoff.at(logged.clicks)
        table = np.column_stack([*(rows.weight for rows in weighted), reward, np.ones(len(reward))])
        place = members.stratum if group is None else members.stratum + group[members.row] * MOST_STRATA
        add_rows(self._sums.reshape(-1, table.shape[1]), place, table, members.row, np.ones(len(place)))

    def bounds(self, group: int) -> tuple[Array, Array]:
        """Return the lowest and the highest bias [policies] that any dimension shows, as shares of the baseline."""
        sums = self._sums[group, : len(self._strata)]
        whole, dimensions = sums[: self._strata.stretches].sum(axis=0), np.array(self._strata.dimensions)
        biases = [np.zeros(len(whole) - 2)]
        for dimension in np.unique(dimensions) if whole[-2] else ():
            # A small stratum's rate is mostly its own rows' luck, so small ones are pooled with the rows in none.
            own = sums[(dimensions == dimension) & (sums[:, -1] >= _LEAST_ROWS)]
            if (rest := whole - own.sum(axis=0))[-1] >= 1:
                own = np.vstack([own, rest])
            shares = own[:, :-2] / np.maximum(whole[:-2], 1e-300)
            relative_rates = own[:, -2] / own[:, BASELINE] / (whole[-2] / whole[BASELINE])
            biases.append(relative_rates @ shares - 1)
        return np.min(biases, axis=0), np.max(biases, axis=0)

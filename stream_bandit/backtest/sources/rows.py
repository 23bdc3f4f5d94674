"""Checks the rows of a file or a frame, and gives them a log's columns."""

from collections import Counter
from collections.abc import Iterator
from functools import reduce
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit import limits
from stream_bandit.backtest.log import ALL_TIME, BY, CLOCK_KEYS, COLUMN, FIELDS, Period, Progress
from stream_bandit.backtest.sources import cells
from stream_bandit.backtest.sources.features import FeatureReader
from stream_bandit.backtest.sources.layout import ROLES, Kind, Layout, column_list
from stream_bandit.backtest.sources.parts import Part, refuse_too_many
from stream_bandit.columns.hashing import id_keys, keys_and_sizes
from stream_bandit.columns.kernel import Array
from stream_bandit.engine import BEFORE_TIME
from stream_bandit.errors import InvalidInput
from stream_bandit.tables import Chunk, TimeColumns, naming_file, plain_name

UNTIMED_STEP_MS = 1000
_MOST_WEIGHT = 1e12
_SUM_TITLE = r"(?i)^((grand |sub-?)?totals?|sum)(:.*| - .*)?$"
_NO_CLICK = "Rows with an empty click, which count as not clicked: {}."
_UNKNOWN_CLICK = "and the column has both zeros and empty cells, which may mean unknown. Fill in or drop those rows."


class RowReader:
    """Reads a log's parts in turn. Its public fields describe the rows read so far.

    Each batch has the columns in FIELDS, `order` for sorting, and `serial`, the row's number as it was read.
    """

    def __init__(self, parts: list[Part], layout: Layout, window_ms: int, period: Period) -> None:
        self._parts, self._layout, self._window_ms, self._period = parts, layout, window_ms, period
        self._name = {role: layout.name_of(role) for role in ROLES}
        self._time_columns = TimeColumns(
            (self._name["time"], self._name["click_time"]),
            lambda: chain.from_iterable(part.read(self._name.values(), Counter()) for part in parts),
            layout.date_order,
        )
        self._has_zero_click = False
        self._by: list[str] = []  # The names in `by` that the file has. The others come from the clock.
        self.features = FeatureReader(layout)
        self.notes: Counter[str] = Counter()
        self.kind: Kind = "impressions"
        self.roles: set[str] = set()
        self.outcome_titles: list[str] = []
        self.ads: set[str] = set()  # Those shown, and those among the candidates.
        self.timed = self.delayed = self.has_candidates = False
        self.latest = BEFORE_TIME  # The latest time of any row or click, those left out included.
        self.read = 0

    def batches(self, progress: Progress) -> Iterator[pa.RecordBatch]:
        for part in self._parts:
            with naming_file(part.name):
                for at, chunk in enumerate(part.read(self._name.values(), self.notes)):
                    if not at:
                        self._inspect(chunk)
                    if len(chunk := self._without_sums(chunk) if self.kind == "totals" else chunk):
                        yield self._batch(chunk)
                    progress("Reading", self.read, None)
        layout, offered = self._layout, self.features.offered
        mapped = [name for role, name in layout.columns.items() if role not in self.roles]
        wanted = (*layout.context, *layout.numbers, *mapped, *(name for name in layout.by if name not in CLOCK_KEYS))
        with naming_file(self._parts[0].name):
            if not self.read:
                raise InvalidInput("it has no rows.")
            if missing := [name for name in wanted if plain_name(name) not in offered]:
                raise InvalidInput(f"it has no column {missing[0]!r}. It has {column_list(offered)}.")

    def columns(self) -> dict[str, str]:
        """Return the name of each column that was used, by what it was used as."""
        if self.outcome_titles:
            return {"ads": " | ".join(title.strip() for title in self.outcome_titles[:20])}
        unused = {"context", "numbers", "tags", *(() if self.kind == "totals" else ("impressions", "clicks"))}
        roles = {role: self._name[role] for role in ROLES if role in self.roles - unused}
        return roles | {COLUMN + name: COLUMN + name for name in self._layout.policies}

    def ignored(self) -> list[str]:
        """Return the names of the columns and features that were not used."""
        used = {*self.columns().values(), *self._layout.ad_id_parts(()), *self.features.consumed}
        used |= set(map(plain_name, (*self.outcome_titles, *self._layout.policies)))
        used |= {self._name[role] for role in ROLES if role not in self.roles}  # These are empty.
        return [name for name in self.features.offered if name not in used]

    def _inspect(self, chunk: Chunk) -> None:
        """Work out from a part's first chunk what kind of log this is. All parts must agree."""
        layout, time = self._layout, chunk.columns.get(self._name["time"])
        kind, has = layout.kind_of(chunk), layout.roles_in(chunk)
        timed = time is not None and time.null_count < len(chunk)
        found = kind, timed, layout.ad_columns(chunk)
        if self.read and found != (self.kind, self.timed, self.outcome_titles):
            raise InvalidInput(f"its columns differ from those of {self._parts[0].name}, so they are not one log.")
        self.kind, self.timed, self.outcome_titles = found
        if not timed and self._period != ALL_TIME:
            raise InvalidInput("--from and --to need a time column. Name it with --column time=NAME.")
        if missing := [name for name in layout.policies if plain_name(name) not in chunk.columns]:
            raise InvalidInput(f"it has no column {missing[0]!r} for that policy. It has {column_list(chunk.columns)}.")
        if kind != "impressions" and has & {"sample_weight", "pdrop"}:
            raise InvalidInput("it has sampling weights, which only a log with a row for each impression can have.")

    def _without_sums(self, chunk: Chunk) -> Chunk:
        """Leave out the rows in which a report adds up the others. They say so in their first cell, or as their ad."""
        names = {next(iter(chunk.columns)), *self._layout.ad_id_parts(chunk.columns)}
        found = [pc.match_substring_regex(chunk.text(name), _SUM_TITLE).fill_null(False) for name in names]
        kept = ~reduce(pc.or_, found).to_numpy(zero_copy_only=False)
        self.notes["Rows left out, as they are totals of other rows: {}."] += int((~kept).sum())
        return Chunk(chunk.batch.filter(kept), chunk.numbers[kept], chunk.unit)

    def _batch(self, chunk: Chunk) -> pa.RecordBatch:
        name = self._name
        self.roles |= {role for role in self._layout.roles_in(chunk) if self._is_filled(chunk, role)}
        columns = {role: cells.ids(chunk, name[role]) for role in ("request_id", "placement", "user_id")}
        columns |= {role: cells.id_lists(chunk, name[role]) for role in ("candidates", "exclude")}
        features, by = self.features.read(chunk)
        if not self.read:
            self._by = [own for own in self._layout.by if own in by or own not in CLOCK_KEYS]
        columns |= features | {BY + own: by.get(own, pa.nulls(len(chunk), pa.string())) for own in self._by}
        serial = np.arange(self.read, self.read + len(chunk))
        time, order = self._times(chunk, serial, columns["request_id"])
        columns |= {"time": pa.array(time), "order": pa.array(order), "serial": pa.array(serial)}
        self.read += len(chunk)
        refuse_too_many(self.read)
        if self.outcome_titles:
            outcomes = np.column_stack([self._outcomes(chunk, plain_name(title)) for title in self.outcome_titles])
            columns["outcomes"] = pa.FixedSizeListArray.from_arrays(outcomes.reshape(-1), outcomes.shape[1])
            absent = ("ad_id", "propensity", "click_time", "pricing", "bid_micros")
            columns |= {role: pa.nulls(len(chunk), FIELDS[role]) for role in absent}
        else:
            columns |= {"ad_id": self._ad_ids(chunk), "propensity": self._propensities(chunk)}
            columns |= cells.read_prices(chunk, name["pricing"], name["bid_micros"])
            columns |= {COLUMN + own: self._probabilities(chunk, plain_name(own)) for own in self._layout.policies}
            if self.kind == "impressions":
                columns["click_time"] = self._click_times(chunk, time)
                columns["sample_weight"] = self._sample_weights(chunk)
        batch = self._split_totals(chunk, columns) if self.kind == "totals" else pa.record_batch(columns)
        if self._period != ALL_TIME:
            self.notes["Rows left out, as they are outside --from and --to: {}."] += (~self._period.holds(time)).sum()
            batch = batch.filter(self._period.holds(batch["time"].to_numpy()))
        self.has_candidates |= batch["candidates"].null_count < len(batch)
        for ads in (batch["ad_id"], batch["candidates"].flatten()):
            self.ads.update(pc.unique(ads).drop_null().to_pylist())
        if len(self.ads) > limits.MAX_ADS:
            raise InvalidInput(f"it has more than {limits.MAX_ADS:,} ads. Check that {name['ad_id']} names the ad.")
        return batch

    def _is_filled(self, chunk: Chunk, role: str) -> bool:
        column = chunk.columns.get(self._name[role])
        return column is None or column.null_count < len(chunk) or role in self._layout.columns

    def _ad_ids(self, chunk: Chunk) -> pa.Array:
        parts = []
        for name in self._layout.ad_id_parts(chunk.columns):
            parts.append(ids := cells.ids(chunk, name))
            sizes = keys_and_sizes(ids)[1]
            chunk.refuse(name, sizes == 0, "and every row must name the ad that was shown.")
            chunk.refuse(name, sizes > limits.MAX_ID_BYTES, f"which is over {limits.MAX_ID_BYTES} bytes.")
            if b"\0" in bytes(ids.buffers()[2]):
                has_nul = pc.match_substring(ids, "\0").to_numpy(zero_copy_only=False)
                chunk.refuse(name, has_nul, "and must not hold a NUL character.")
        return reduce(lambda left, right: pc.binary_join_element_wise(left, right, "-"), parts)

    def _times(self, chunk: Chunk, serial: Array, request_ids: pa.Array) -> tuple[Array, Array]:
        """Return each row's time in epoch milliseconds, and a number that orders the rows within a millisecond.

        Ties are broken by request id where there is one, so that shuffling the file does not change the result.
        """
        if not self.timed:
            return serial * UNTIMED_STEP_MS, serial
        micros = self._time_columns.microseconds(chunk, self._name["time"])
        chunk.refuse(self._name["time"], cells.is_null(micros), "and other rows have a time.")
        time = micros.to_numpy() // 1000
        finer = micros.to_numpy() - 1000 * time
        self.latest = max(self.latest, int(time.max()))
        if not request_ids.null_count and (keys := id_keys(*keys_and_sizes(request_ids))).all():
            serial = (keys >> np.uint64(14)).astype(np.int64)
        return time, (finer << 50) | serial

    def _propensities(self, chunk: Chunk) -> pa.Array:
        name = self._name["propensity"]
        if self._layout.propensities != "logged" and name not in chunk.columns:
            return pa.nulls(len(chunk), pa.float64())
        values = cells.numbers(chunk, name)
        chunk.refuse(name, ~((values > 0) & (values <= 1)), "and must be above 0 and at most 1.")
        chunk.refuse(name, values < 1e-100, "which is too small to divide by.")
        return pa.array(values)

    def _probabilities(self, chunk: Chunk, name: str) -> pa.Array:
        values = cells.numbers(chunk, name)
        cause = "and must be the policy's probability of showing this row's ad, from 0 to 1."
        chunk.refuse(name, ~((values >= 0) & (values <= 1 + 1e-6)), cause)
        return pa.array(np.where(values < 1e-100, 0, values))  # A smaller weight's square would underflow.

    def _sample_weights(self, chunk: Chunk) -> pa.Array:
        """Return how many impressions each row stands for. With a pdrop of p, that is 1 / (1 − p)."""
        weight_name, pdrop_name = self._name["sample_weight"], self._name["pdrop"]
        if not chunk.columns.keys() & {weight_name, pdrop_name}:
            return pa.array(np.ones(len(chunk)))
        weight = cells.numbers(chunk, weight_name) if weight_name in chunk.columns else np.ones(len(chunk))
        chunk.refuse(weight_name, ~((weight >= 1 / _MOST_WEIGHT) & (weight <= _MOST_WEIGHT)), "and must be above 0.")
        pdrop = np.nan_to_num(cells.numbers(chunk, pdrop_name))
        chunk.refuse(pdrop_name, (pdrop < 0) | (pdrop >= 1), "and must be at least 0 and below 1.")
        chunk.refuse(pdrop_name, (pdrop > 0) & (weight != 1), f"but {weight_name} weights this row already.")
        return pa.array(weight / (1 - pdrop))

    def _outcomes(self, chunk: Chunk, name: str) -> Array:
        values = cells.flags(chunk, name)
        chunk.refuse(name, cells.is_null(values), cells.FLAG_HELP)
        outcomes: Array = values.to_numpy(zero_copy_only=False)
        return outcomes

    def _clicks(self, chunk: Chunk, dated: Array) -> Array:
        """Return which rows were clicked. A left join leaves the others empty, and then none of them says 0."""
        name = self._name["click"]
        values = cells.flags(chunk, name)
        empty, clicked = cells.is_null(values), values.fill_null(False).to_numpy(zero_copy_only=False)
        had_empty, self._has_zero_click = self.notes[_NO_CLICK], self._has_zero_click or values.false_count > 0
        if self._has_zero_click:
            chunk.refuse(name, ~empty & ~clicked if had_empty else empty, _UNKNOWN_CLICK)
        self.notes[_NO_CLICK] += int(empty.sum())
        chunk.refuse(self._name["click_time"], dated & ~clicked, f"but {name} says there was no click.")
        return np.asarray(clicked)

    def _click_times(self, chunk: Chunk, time: Array) -> pa.Array:
        """Return each click's time in epoch milliseconds, or null where no click came within the window."""
        name = self._name
        micros = self._time_columns.microseconds(chunk, name["click_time"])
        dated = ~cells.is_null(micros)
        clicked = self._clicks(chunk, dated) if name["click"] in chunk.columns else dated
        if not self.timed:
            chunk.refuse(name["click_time"], dated, f"but {name['time']} is empty.")
        self.delayed |= bool(dated.any())
        delay = np.zeros(len(chunk), np.int64)
        delay[dated] = micros.drop_null().to_numpy() // 1000 - time[dated]
        self.latest = max(self.latest, int((time + delay).max()))
        chunk.refuse(name["click_time"], delay < -self._window_ms, "which is long before the ad was shown.")
        late = delay > self._window_ms
        self.notes["Clicks not counted, as they came after the window (--window-s): {}."] += int(late.sum())
        if name["click_time"] in chunk.columns:
            self.notes["Clicks with no click_time, which policies see at once: {}."] += int((clicked & ~dated).sum())
        return pa.array(time + np.maximum(delay, 0), mask=~clicked | late)

    def _split_totals(self, chunk: Chunk, columns: dict[str, pa.Array]) -> pa.RecordBatch:
        """Turn each row of counts into two weighted rows: one for its clicks, and one for its other impressions."""
        name = self._name
        impressions, clicks = cells.counts(chunk, name["impressions"]), cells.counts(chunk, name["clicks"])
        chunk.refuse(name["impressions"], clicks > impressions, f"which is fewer than the row's {name['clicks']}.")
        weights = np.column_stack([clicks, impressions - clicks])
        row, unclicked = np.nonzero(weights)
        batch = pa.record_batch(columns).take(row)
        batch = batch.append_column("click_time", pa.array(batch["time"].to_numpy(), mask=unclicked == 1))
        return batch.append_column("sample_weight", pa.array(weights[row, unclicked]))

"""Checks a file's rows, and gives them the columns of a log."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit import limits
from stream_bandit.backtest import cells, dsjson
from stream_bandit.backtest.bids import Bids, read_prices
from stream_bandit.backtest.features import read_features
from stream_bandit.backtest.layout import COLUMNS, Layout
from stream_bandit.backtest.log import ALL_TIME, FIELDS, Period, Progress, count_values
from stream_bandit.columns.hashing import keys_of
from stream_bandit.columns.kernel import Array
from stream_bandit.errors import InvalidInput
from stream_bandit.tables import Chunk, plain_name, read_table

_UNTIMED_STEP_MS = 1000


class RowReader:
    """Its public fields describe the rows that `batches` has given so far."""

    def __init__(self, layout: Layout, window_ms: int, period: Period) -> None:
        self._layout, self._window_ms, self._period = layout, window_ms, period
        self._name = {name: plain_name(layout.columns.get(name, name)) for name in COLUMNS}
        self._found: set[str] = set()
        self.notes: Counter[str] = Counter()
        self.shown: Counter[str] = Counter()
        self.ads: set[str] = set()
        self.bids = Bids()
        self.outcome_titles: list[str] = []
        self.timed = self.delayed = self.restricted = False
        self.read = 0

    def batches(self, path: Path, progress: Progress) -> Iterator[pa.RecordBatch]:
        chunks = read_table(path, self._name.values(), lambda records: dsjson.translate(records, self.notes))
        if (first := next(chunks, None)) is None:
            raise InvalidInput("it has no rows.")
        self._inspect(first)
        for chunk in chain([first], chunks):
            yield self._batch(chunk)
            self.read += len(chunk)
            progress("Reading", self.read, None)
        wanted = (*self._layout.context, *self._layout.numbers, *self._layout.columns.values())
        if missing := [name for name in wanted if plain_name(name) not in self._found]:
            raise InvalidInput(f"it has no column {missing[0]!r}. It has {_listed(self._found)}.")

    def _inspect(self, chunk: Chunk) -> None:
        has = {name for name, own in self._name.items() if own in chunk.columns}
        self.timed = "time" in has and chunk.columns[self._name["time"]].null_count < len(chunk)
        if not self.timed and self._period != ALL_TIME:
            raise InvalidInput("--from and --to need a time column. Name it with --column time=NAME.")
        if not has & {"ad_id", "click", "propensity"} and (titles := self._ad_columns(chunk)):
            self.outcome_titles = titles
            return
        needed = ["ad_id", *([] if "click_time" in has else ["click"]), *(["time"] if "click_time" in has else [])]
        for name in [*needed, "propensity"] if self._layout.propensities == "logged" else needed:
            if name not in has:
                hint = " If every ad had the same chance, pass --uniform." if name == "propensity" else ""
                raise InvalidInput(
                    f"it has no column {self._name[name]!r}. It has {_listed(set(chunk.columns))}. "
                    f"Name the right one with --column {name}=NAME.{hint}"
                )
        if self._layout.propensities == "uniform" and "propensity" in has:
            raise InvalidInput("it has propensities, so leave out --uniform.")

    def _ad_columns(self, chunk: Chunk) -> list[str]:
        """The titles of a table with one 0/1 column an ad; none if this is not such a table."""
        others = {"", *self._name.values(), *map(plain_name, (*self._layout.context, *self._layout.numbers))}
        titles = [title for title in chunk.batch.schema.names if plain_name(title) not in others]
        flags = [str(chunk.batch[title][0].as_py()).lower() in cells.FLAGS for title in titles]
        return titles if len(titles) > 1 and all(flags) else []

    def _batch(self, chunk: Chunk) -> pa.RecordBatch:
        name, layout = self._name, self._layout
        columns = {own: cells.text(chunk, name[own]) for own in ("request_id", "placement", "user_id", "ad_id")}
        columns |= {own: cells.id_lists(chunk, name[own]) for own in ("candidates", "exclude")}
        columns |= read_features(chunk, layout.context, layout.numbers, self._found)
        time, order = self._times(chunk, columns["request_id"])
        columns |= {"time": pa.array(time), "order": pa.array(order)}
        if self.outcome_titles:
            outcomes = np.column_stack([cells.flags(chunk, plain_name(title)) for title in self.outcome_titles])
            columns["outcomes"] = pa.FixedSizeListArray.from_arrays(outcomes.reshape(-1), outcomes.shape[1])
            columns |= {
                own: pa.nulls(len(chunk), FIELDS[own]) for own in ("propensity", "click_time", "pricing", "bid_micros")
            }
        else:
            sizes = pc.binary_length(columns["ad_id"]).fill_null(0).to_numpy()
            chunk.refuse(name["ad_id"], sizes == 0, "and every row must name the ad that was shown.")
            chunk.refuse(name["ad_id"], sizes > limits.MAX_ID_BYTES, f"which is over {limits.MAX_ID_BYTES} bytes.")
            has_nul = pc.match_substring(columns["ad_id"], "\0").to_numpy(zero_copy_only=False)
            chunk.refuse(name["ad_id"], has_nul, "and must not hold a NUL character.")
            columns |= {"propensity": self._propensities(chunk), "click_time": self._click_times(chunk, time)}
            columns |= read_prices(chunk, name["pricing"], name["bid_micros"])
        batch = pa.record_batch(columns)
        if not (within := self._period.holds(time)).all():
            self.notes["Rows left out, as they are outside --from and --to: {}."] += int((~within).sum())
            batch = batch.filter(within)
        self.shown.update(count_values(batch["ad_id"]))
        self.bids.add(batch)
        self.ads.update(count_values(batch["candidates"].flatten()))
        self.restricted |= min(batch["candidates"].null_count, batch["exclude"].null_count) < len(batch)
        return batch

    def _times(self, chunk: Chunk, request_ids: pa.Array) -> tuple[Array, Array]:
        """Milliseconds, and what orders the rows of one millisecond: as far as can be, not their place in the file."""
        serial = np.arange(self.read, self.read + len(chunk))
        if not self.timed:
            return serial * _UNTIMED_STEP_MS, serial
        micros = cells.microseconds(chunk, self._name["time"])
        chunk.refuse(self._name["time"], cells.is_null(micros), "and other rows have a time.")
        time, finer = np.divmod(micros.to_numpy(), 1000)
        if not request_ids.null_count:
            serial = (keys_of(request_ids) >> np.uint64(14)).astype(np.int64)
        return time, (finer << 50) | serial

    def _propensities(self, chunk: Chunk) -> pa.Array:
        name = self._name["propensity"]
        if self._layout.propensities != "logged" and name not in chunk.columns:
            return pa.nulls(len(chunk), pa.float64())
        values = cells.numbers(chunk, name)
        chunk.refuse(name, ~((values > 0) & (values <= 1)), "and must be above 0 and at most 1.")
        chunk.refuse(name, values < 1e-100, "which is too small to divide by.")
        return pa.array(values)

    def _click_times(self, chunk: Chunk, time: Array) -> pa.Array:
        name = self._name
        micros = cells.microseconds(chunk, name["click_time"])
        dated = clicked = ~cells.is_null(micros)
        if name["click"] in chunk.columns:
            clicked = cells.flags(chunk, name["click"])
            chunk.refuse(name["click_time"], dated & ~clicked, f"but {name['click']} says there was no click.")
        if not self.timed:
            chunk.refuse(name["click_time"], dated, f"but {name['time']} is empty.")
        self.delayed |= bool(dated.any())
        delay = np.where(dated, micros.fill_null(0).to_numpy() // 1000 - time, 0)
        chunk.refuse(name["click_time"], delay < -self._window_ms, "which is long before the ad was shown.")
        late = delay > self._window_ms
        self.notes["Clicks not counted, as they came after the window (--window-s): {}."] += int(late.sum())
        self.notes["Clicks with no click_time, which policies see at once: {}."] += int((clicked & ~dated).sum())
        return pa.array(time + np.maximum(delay, 0), mask=~clicked | late)


def _listed(names: set[str]) -> str:
    return ", ".join(name[:40] for name in sorted(names)[:30]) + (" and more" if len(names) > 30 else "")

"""Reads a log from a file: finds its columns, checks its rows, and sorts them by time."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from statistics import NormalDist
from tempfile import TemporaryDirectory
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit import limits
from stream_bandit.backtest.log import (
    ALL_TIME,
    FIELDS,
    CatalogHistory,
    Log,
    Period,
    Progress,
    count_values,
    no_progress,
    notes_of,
)
from stream_bandit.backtest.sources import cells, dsjson
from stream_bandit.backtest.sources.external_sort import ExternalSort
from stream_bandit.columns.hashing import keys_of
from stream_bandit.columns.kernel import Array
from stream_bandit.engine import parse_ad
from stream_bandit.errors import InvalidInput
from stream_bandit.tables import Chunk, look_alikes, naming_file, plain_name, read_table

COLUMNS = (*FIELDS, "click")

# With "uniform", the user states that every eligible ad had the same chance. A warm start uses "optional".
Propensities: TypeAlias = Literal["logged", "uniform", "optional"]


@dataclass(frozen=True)
class Layout:
    """What the user has said about a file's columns."""

    columns: Mapping[str, str] = field(default_factory=dict)  # From a name in COLUMNS to the file's own name.
    context: Sequence[str] = ()
    numbers: Sequence[str] = ()
    propensities: Propensities = "logged"

    def __post_init__(self) -> None:
        if unknown := [name for name in self.columns if name not in COLUMNS]:
            raise InvalidInput(
                f"--column cannot set {unknown[0]!r}. Write NAME=YOUR_COLUMN, NAME being one of {', '.join(COLUMNS)}."
            )
        for name in (*self.context, *self.numbers):
            if plain_name(name) in {plain_name(self.columns.get(own, own)) for own in ("click", "click_time")}:
                raise InvalidInput(f"{name} cannot be a feature: it is not known when the ad is chosen.")


AS_NAMED = Layout()


class Bids:
    """A file has no catalog, so an ad's bid is its mean in the rows that have the ad's commonest pricing."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, defaultdict[str, Array]] = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))

    def __len__(self) -> int:
        return len(self._sums)

    def add(self, rows: pa.RecordBatch) -> None:
        if rows["bid_micros"].null_count == len(rows):
            return
        table = pa.Table.from_batches([rows.select(["ad_id", "pricing", "bid_micros"]).drop_null()])
        groups = table.group_by(["ad_id", "pricing"], use_threads=False)
        for group in groups.aggregate([("bid_micros", "count"), ("bid_micros", "mean")]).to_pylist():
            count = group["bid_micros_count"]
            self._sums[group["ad_id"]][group["pricing"]] += count, count * group["bid_micros_mean"]

    def of(self, ad_id: str) -> dict[str, Any]:
        """Return the ad's `pricing` and `bid_micros`, or nothing if it has no bid."""
        if ad_id not in self._sums:
            return {}
        pricing, (count, micros) = max(sorted(self._sums[ad_id].items()), key=lambda item: item[1][0])
        return {"pricing": pricing, "bid_micros": round(micros / count)}


_UNTIMED_STEP_MS = 1000


class RowReader:
    """Checks a file's rows, and gives them a log's columns. Its public fields describe the rows read so far."""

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
        """Work out from the first chunk what kind of log this is, and refuse it if a needed column is missing."""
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
        """Return the ads' titles if this is a table with one 0/1 column an ad, and otherwise an empty list."""
        others = {"", *self._name.values(), *map(plain_name, (*self._layout.context, *self._layout.numbers))}
        titles = [title for title in chunk.batch.schema.names if plain_name(title) not in others]
        flags = [str(chunk.batch[title][0].as_py()).lower() in cells.FLAGS for title in titles]
        return titles if len(titles) > 1 and all(flags) else []

    def _batch(self, chunk: Chunk) -> pa.RecordBatch:
        name, layout = self._name, self._layout
        columns = {own: cells.text(chunk, name[own]) for own in ("request_id", "placement", "user_id", "ad_id")}
        columns |= {own: cells.id_lists(chunk, name[own]) for own in ("candidates", "exclude")}
        columns |= cells.read_features(chunk, layout.context, layout.numbers, self._found)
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
            columns |= cells.read_prices(chunk, name["pricing"], name["bid_micros"])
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
        """Return each row's time in epoch milliseconds, and a number that orders the rows within a millisecond.

        Ties are broken by request id where there is one, so that shuffling the file does not change the result.
        """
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
        """Return each click's time in epoch milliseconds, or null where no click came within the window."""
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


def _looks_uneven(shown: Counter[str]) -> bool:
    """Whether a chi-squared test at 1 in 10,000 rejects equal counts. It uses the cube-root approximation."""
    counts, freedom = np.array(list(shown.values())), max(1, len(shown) - 1)
    root = (((counts - counts.mean()) ** 2).sum() / counts.mean() / freedom) ** (1 / 3)
    return bool(root > NormalDist(1 - 2 / (9 * freedom), (2 / (9 * freedom)) ** 0.5).inv_cdf(1 - 1e-4))


@contextmanager
def open_file(
    path: Path, window_s: float, layout: Layout = AS_NAMED, period: Period = ALL_TIME, progress: Progress = no_progress
) -> Iterator[Log]:
    """Open a file as a log. The whole file is checked first, so that a bad last row does not waste a long replay."""
    reader = RowReader(layout, round(window_s * 1000), period)
    with TemporaryDirectory(prefix="stream-bandit-") as folder:
        with naming_file(path):
            rows = ExternalSort(Path(folder, "log"), reader.batches(path, progress))
            if not rows.rows:
                raise InvalidInput("it has no rows between --from and --to.")
            titles = [title.strip() for title in reader.outcome_titles]
            ad_ids = titles or sorted(reader.ads.union(reader.shown))
            if layout.propensities == "uniform" and 0 < len(reader.bids) < len(ad_ids):
                raise InvalidInput(
                    "only some of its ads have a bid. Policies show the others only when no paid ad is eligible, "
                    "so --uniform cannot be true of them. Add a propensity column, or remove the bids."
                )
            ads = (parse_ad({"ad_id": ad_id, **reader.bids.of(ad_id)}) for ad_id in ad_ids)
            catalog = CatalogHistory((-1, ad.ad_id, ad) for ad in ads)
        shown = Counter(dict.fromkeys(titles, rows.rows)) or reader.shown
        notes = [*notes_of(reader.notes), *look_alikes(ad_ids, "ads")]
        log = Log(path.name, rows.__iter__, rows.rows, catalog, shown, notes, priced=bool(reader.bids))
        log.timed, log.delayed, log.all_outcomes = reader.timed, reader.delayed, bool(titles)
        if layout.propensities == "uniform" and not reader.restricted and _looks_uneven(shown):
            log.warning = "The log shows its ads too unevenly for --uniform to be true."
        yield log

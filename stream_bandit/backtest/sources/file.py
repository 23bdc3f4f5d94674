"""Makes a log from files or a frame: reads and sorts the rows, mends what can be mended, and says what it did."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from stream_bandit.backtest.log import ALL_TIME, Log, Period, Progress, no_progress, notes_of
from stream_bandit.backtest.reading import Reading, listed
from stream_bandit.backtest.sources.catalog import FileCatalog
from stream_bandit.backtest.sources.external_sort import ExternalSort, in_blocks
from stream_bandit.backtest.sources.layout import AS_NAMED, Layout
from stream_bandit.backtest.sources.parts import parts_of
from stream_bandit.backtest.sources.repeats import Repeats, corrected
from stream_bandit.backtest.sources.rows import UNTIMED_STEP_MS, RowReader
from stream_bandit.backtest.sources.survey import Survey
from stream_bandit.columns.hashing import mix
from stream_bandit.columns.kernel import Array
from stream_bandit.engine import Ad, Options
from stream_bandit.errors import InvalidInput
from stream_bandit.tables import look_alikes, naming_file
from stream_bandit.times import iso_time

Blocks: TypeAlias = Callable[[], Iterator[pa.RecordBatch]]

_UNSETTLED = (
    "The log was saved before its last clicks had arrived, and that affects most of its rows. Ads with slow clicks "
    "look worse than they are. Save it again once its click window has passed."
)


def _retimed(block: pa.RecordBatch, time: Array) -> pa.RecordBatch:
    """Give an untimed block other made-up times. Its clicks still come at once."""
    unclicked = block["click_time"].is_null().to_numpy(zero_copy_only=False)
    kept = block.drop_columns(["time", "click_time"])
    return kept.append_column("time", pa.array(time)).append_column("click_time", pa.array(time, mask=unclicked))


def _shuffled(blocks: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    for block in blocks:
        place = mix(block["serial"].to_numpy().astype(np.uint64) + np.uint64(1)) % np.uint64(rows * UNTIMED_STEP_MS)
        yield _retimed(block, place.astype(np.int64))


def _before(blocks: Blocks, end: int) -> Iterator[pa.RecordBatch]:
    for block in blocks():
        if not (count := int(np.searchsorted(block["time"].to_numpy(), end))):
            return
        yield block.slice(0, count)


class _Rows:
    """A file's rows in time order, without repeats or unsettled rows. `survey` describes them."""

    def __init__(self, reader: RowReader, folder: Path, window_ms: int, even: bool, progress: Progress) -> None:
        self.repeats = repeats = Repeats(folder)
        self.notes: list[str] = []
        self.flaws: list[str] = []
        rows = ExternalSort(folder / "log", repeats.watch(reader.batches(progress)))
        has_impressions = reader.kind == "impressions"
        self.blocks: Blocks = rows.__iter__
        if not rows.rows:
            raise InvalidInput("The log has no impressions, or none between --from and --to.")
        if has_impressions and (corrections := repeats.corrections(window_ms if reader.timed else None)).rows:
            self.blocks = lambda: in_blocks(corrected(rows, corrections))
        self.ad_ids = [title.strip() for title in reader.outcome_titles] or sorted(reader.ads)
        self._count, self._even = rows.rows - repeats.dropped, even
        self.survey = self._survey()
        if has_impressions and reader.timed:
            self._leave_out_unsettled(self.survey.arrivals.unsettled_from(reader.latest, window_ms, reader.delayed))
        elif has_impressions and self.survey.is_sorted_by_click:
            self.blocks = ExternalSort(folder / "shuffled", _shuffled(self.blocks(), rows.rows)).__iter__
            self.survey = self._survey()
            self.notes.append("The rows are sorted by click and have no times, so they were shuffled.")

    def _survey(self) -> Survey:
        return Survey(self.blocks(), self._count, self.ad_ids, self._even)

    def _leave_out_unsettled(self, start: int | None) -> None:
        if start is None or start > self.survey.end:
            return
        everything, self.blocks = self.blocks, partial(_before, self.blocks, start)
        settled = self._survey()
        if 2 * settled.rows < self.survey.rows:
            self.blocks = everything
            self.flaws.append(_UNSETTLED)
            return
        self.notes.append(
            f"Rows left out from {iso_time(start)}, as the log was saved before all their clicks had arrived: "
            f"{self.survey.rows - settled.rows:,}."
        )
        self.survey = settled


def _reading(reader: RowReader, rows: _Rows, catalog: FileCatalog, window_s: float, files: int) -> Reading:
    survey, is_totals = rows.survey, reader.kind == "totals"
    return Reading(
        rows=round(survey.weights) if is_totals else survey.rows,
        clicks=round(survey.weighted_clicks) if is_totals else survey.clicks,
        ads=len(rows.ad_ids),
        files=files,
        start=survey.start if reader.timed else None,
        end=survey.end if reader.timed else None,
        window_s=window_s if reader.delayed else None,
        columns=reader.columns(),
        features=list(reader.features.used),
        ignored=reader.ignored(),
        repeats=rows.repeats.dropped if rows.repeats.has_ids and reader.kind == "impressions" else None,
        flights=catalog.flights(reader.timed),
    )


def _notes(reader: RowReader, rows: _Rows, reading: Reading) -> list[str]:
    survey = rows.survey
    counts = Counter(reader.notes)
    counts["Rows left out, as they repeat an earlier row's request_id and ad: {}."] = rows.repeats.dropped
    counts["Rows that share a request_id with another impression, and count as their own: {}."] = rows.repeats.sharing
    if reader.kind == "impressions" and survey.has_weights:
        counts["Impressions that the rows stand for, by their sampling weights: {}."] = round(survey.weights)
    notes = [*notes_of(counts), *rows.notes, *look_alikes(rows.ad_ids, "ads")]
    for role, pattern, effect in (
        ("sample_weight", r".*weight.*", "says how many impressions a row stands for"),
        ("user_id", r"(user|visitor|customer|session|cookie)(_?id)?|uid|device_id", "tells who saw each row"),
        ("request_id", r"(request|req|event|impression)_?id|request", "identifies each request"),
        ("time", r"timestamp|ts|datetime|date|(event|request|impression)_(time|ts)", "says when each ad was shown"),
    ):
        if role not in reading.columns and (names := [own for own in reading.ignored if re.fullmatch(pattern, own)]):
            notes.append(f"{names[0]} is ignored. If it {effect}, pass --column {role}={names[0]}.")
    return notes


def _check_rules(catalog: FileCatalog, reader: RowReader, ads: Sequence[Ad]) -> None:
    """Refuse rules that the log lacks the columns for, since they would hold their ads back on every row."""
    if missing := catalog.targeted_keys() - reader.features.used.keys():
        raise InvalidInput(f"--ads targets by {listed(sorted(missing))}. Name those columns with --context.")
    shown = [ad for ad in ads if ad.ad_id in reader.ads]
    if ads and not shown:
        raise InvalidInput(f"none of its ads is in --ads. It has {listed(sorted(reader.ads))}.")
    if not reader.timed and any(ad.starts_at or ad.ends_at or ad.schedule for ad in shown):
        raise InvalidInput("the flights in --ads need a time column. Name it with --column time=NAME.")
    if "placement" not in reader.roles and any(ad.placements for ad in shown):
        raise InvalidInput("the placements in --ads need a placement column. Name it with --column placement=NAME.")


@contextmanager
def open_file(
    source: Any,
    options: Options,
    layout: Layout = AS_NAMED,
    period: Period = ALL_TIME,
    ads: Sequence[Ad] = (),
    progress: Progress = no_progress,
) -> Iterator[Log]:
    """Open a file, a folder, a glob, a list of those, or a frame as a log.

    All of it is checked first, so that a bad last row does not waste a long replay.
    """
    name, parts = parts_of(source)
    window_ms, uniform = round(options.window_s * 1000), layout.propensities == "uniform"
    reader = RowReader(parts, layout, window_ms, period)
    with TemporaryDirectory(prefix="stream-bandit-") as folder:
        rows = _Rows(reader, Path(folder), window_ms, layout.propensities != "logged", progress)
        survey, is_played_in_full = rows.survey, reader.kind == "outcomes"
        with naming_file(parts[0].name):
            if uniform and 0 < len(survey.bids) < len(rows.ad_ids):
                raise InvalidInput(
                    "only some of its ads have a bid. Policies show the others only when no paid ad is eligible, "
                    "so --uniform cannot be true of them. Add a propensity column, or remove the bids."
                )
            infers_flights = layout.propensities != "optional" and not (reader.has_candidates or is_played_in_full)
            catalog = FileCatalog(rows.ad_ids, survey, ads, infers_flights)
            _check_rules(catalog, reader, ads)
        reading = _reading(reader, rows, catalog, options.window_s, len(parts))
        yield Log(
            name,
            partial(catalog.with_offsets, rows.blocks),
            survey.rows,
            catalog.history,
            Counter(dict.fromkeys(rows.ad_ids, survey.rows)) if is_played_in_full else survey.shown,
            _notes(reader, rows, reading) + catalog.notes(),
            reading,
            {"window_s": options.window_s, "timezone": options.timezone},
            rows.flaws,
            priced=bool(survey.bids),
            timed=reader.timed,
            delayed=reader.delayed,
            all_outcomes=is_played_in_full,
            uniform=uniform,
            clustered=survey.has_users or rows.repeats.sharing > 0,
            heaviest=survey.heaviest if survey.has_weights else None,
        )

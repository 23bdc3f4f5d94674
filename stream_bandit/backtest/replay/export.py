"""Saves a joined log as Parquet, in the columns that a backtest reads."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from stream_bandit.backtest.log import BLOCK_ROWS, FIELDS, Log, Progress, no_progress
from stream_bandit.backtest.replay.engine import ReplayEngine
from stream_bandit.backtest.replay.steps import Step, steps_of
from stream_bandit.engine import Options
from stream_bandit.errors import InvalidInput

_MOST_CANDIDATES_AT_ONCE = 2_000_000
_TIME = pa.timestamp("ms", "UTC")


def _eligible(engine: ReplayEngine, step: Step, log: Log, ad_ids: pa.Array) -> pa.ListArray:
    """Return the ids of the ads that each row could have shown."""
    choices = engine.choices_for(step)
    offsets, ads = choices.eligible_ads()
    ad_index = log.catalog.ad_index.find(choices.ads.keys)[ads]
    return pa.ListArray.from_arrays(offsets.astype(np.int32), ad_ids.take(ad_index))


def export(log: Log, path: Path, progress: Progress = no_progress) -> None:
    """Write the log to `path`. Its `candidates` column holds the eligible ads, so the file needs no catalog."""
    if log.all_outcomes:
        raise InvalidInput("A table with one column an ad holds no decisions, so there is no log to export.")
    fields = {**FIELDS, "time": _TIME, "click_time": _TIME, "click": pa.bool_()}
    fields["sample_weight"] = pa.float64()
    unknown = {"time": not log.timed, "click_time": not log.delayed, "sample_weight": not log.heaviest}
    schema = pa.schema({name: kind for name, kind in fields.items() if not unknown.get(name)})
    engine = ReplayEngine(log, Options(policy="random", window_s=1, floor=0))
    ad_ids = pa.array(log.catalog.ad_ids, pa.string())
    length = min(BLOCK_ROWS, max(1, _MOST_CANDIDATES_AT_ONCE // max(1, len(ad_ids))))
    done = 0
    with parquet.ParquetWriter(path, schema, compression="zstd") as writer:
        for step in steps_of(log, length):
            columns = {name: step.records[name] for name in fields if name in step.records.schema.names}
            columns["click"] = columns["click_time"].is_valid()
            if columns["propensity"].null_count:
                sizes = _eligible(engine, step, log, ad_ids).value_lengths().to_numpy()
                columns["propensity"] = pa.array(1 / np.maximum(sizes, 1))
            if "catalog_offset" in step.records.schema.names:
                columns["candidates"] = _eligible(engine, step, log, ad_ids)
            writer.write_batch(pa.record_batch([columns[field.name].cast(field.type) for field in schema], schema))
            done += len(step)
            progress("Exporting", done, log.rows)

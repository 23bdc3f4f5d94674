"""Splits a log's rows into segments: one for each combination of values in the columns of `--by`."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit import limits
from stream_bandit.backtest.log import BY, CLOCK_KEYS, Log
from stream_bandit.backtest.replay.steps import Step
from stream_bandit.columns.hashing import keys_of, mix
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.key_index import KeyIndex, group_equal
from stream_bandit.errors import InvalidInput

_QUARTER_HOUR_MS = 900_000  # Every zone's hours start on one.


class Segmenter:
    """Numbers the segments as it meets them."""

    def __init__(self, log: Log, by: Sequence[str], timezone: str) -> None:
        self._log, self._by, self._timezone = log, by, timezone
        self._index = KeyIndex()
        self.keys: list[dict[str, str | None]] = []  # Each segment's value for each name.

    def of(self, step: Step) -> Array:
        """Return the number of each row's segment."""
        columns = {name: self._values(step, name) for name in self._by}
        combined = np.zeros(len(step), np.uint64)
        for column in columns.values():
            combined = mix(combined) ^ keys_of(column)
        segment = self._index.add(combined)
        if len(self._index) > limits.MAX_SEGMENTS:
            raise InvalidInput(
                f"--by {','.join(self._by)} gives more than {limits.MAX_SEGMENTS:,} segments. "
                "Use fewer columns, or ones with fewer values."
            )
        first = group_equal(combined)[1]
        self.keys += pa.record_batch(columns).take(first[segment[first] >= len(self.keys)]).to_pylist()
        return segment

    def refuse_unknown_names(self) -> None:
        """Raise if no row had a value for some name, since it is then probably misspelled."""
        for name in self._by:
            if self.keys and all(keys[name] is None for keys in self.keys):
                raise InvalidInput(
                    f"--by {name}: no row has a value for it. Name a column, a key of the context, placement, "
                    f"{', '.join(CLOCK_KEYS)}."
                )

    def _values(self, step: Step, name: str) -> pa.Array:
        records = step.records
        if BY + name in records.schema.names:
            return records[BY + name]
        if name in CLOCK_KEYS:
            if not self._log.timed:
                raise InvalidInput(f"--by {name} needs a time column. Name it with --column time=NAME.")
            quarters, place = np.unique(step.requests.time // _QUARTER_HOUR_MS, return_inverse=True)
            moments = pa.array(quarters * _QUARTER_HOUR_MS, pa.timestamp("ms", self._timezone))
            return pc.strftime(moments, CLOCK_KEYS[name]).take(place)
        return records[name] if name == "placement" else pc.map_lookup(records["context"], name, "first")

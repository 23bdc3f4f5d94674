"""A decision's `held_back`: the ads that limits, pacing or caps kept out of it.

The active ads that have a limit or cap are numbered from 0 in order of id. The text is a list of those numbers, split
by commas. Where that is shorter, its first item is "x" and a bitmap in hexadecimal, lowest bit first.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit.columns.kernel import Array
from stream_bandit.columns.ragged import Ragged
from stream_bandit.errors import InvalidInput

_FORM = r"^((x([0-9a-f]{2})+|\d{1,9})(,\d{1,9})*)?$"


class HeldBack:
    def __init__(self, holdable: Array, ads: int) -> None:
        """`holdable` has the position, among so many active `ads`, that goes with each number."""
        self.holdable = holdable.astype(np.int32)
        self._number = np.full(ads, -1)
        self._number[holdable] = np.arange(len(holdable))
        self._last = b"", ""

    def write(self, closed: Array, held: Ragged) -> Array:
        """The text for each request. `closed` ads are held back from all, and `held` ones from one each."""
        common = self._common(closed)
        texts = np.empty(len(held.offsets) - 1, object)
        texts.fill(common)
        if len(held.values):
            active = held.values >= 0
            rows, starts = np.unique(held.row_of_value[active], return_index=True)
            numbers = pa.array(self._number[held.values[active]]).cast(pa.string())
            own = pc.binary_join(pa.ListArray.from_arrays(np.append(starts, len(numbers)), numbers), ",")
            texts[rows] = (common and f"{common},") + own.to_numpy(zero_copy_only=False)
        return texts

    def _common(self, closed: Array) -> str:
        if (key := closed.tobytes()) != self._last[0]:
            flags = closed[self.holdable]
            numbers, bitmap = flags.nonzero()[0], "x" + np.packbits(flags, bitorder="little").tobytes().hex()
            is_few = len(numbers) * (len(str(len(flags))) + 1) <= len(bitmap)
            self._last = key, ",".join(map(str, numbers.tolist())) if is_few else bitmap
        return self._last[1]

    def read(self, texts: pa.Array) -> Ragged:
        """For each text, the positions of its ads. A number that no ad has holds nothing back."""
        texts = texts.fill_null("")
        if not pc.all(pc.match_substring_regex(texts, _FORM), min_count=0).as_py():
            raise InvalidInput("A decision's held_back is not a list of numbers, with or without a bitmap first.")
        lists = pc.split_pattern(texts, ",")
        items = lists.flatten().dictionary_encode()
        numbers = [self._numbers(item) for item in items.dictionary.to_pylist()]
        lengths = np.array([len(part) for part in numbers], np.int64)
        distinct = Ragged.from_lengths(lengths, self.holdable[np.concatenate([lengths[:0], *numbers])])
        by_item = distinct.take(items.indices.to_numpy().astype(np.int64))
        offsets = lists.offsets.to_numpy()
        return Ragged(by_item.offsets[offsets - offsets[0]], by_item.values)

    def _numbers(self, item: str) -> Array:
        numbers = np.array([int(item)] if item.isdigit() else [], np.int64)
        if item.startswith("x"):
            numbers = np.unpackbits(np.frombuffer(bytes.fromhex(item[1:]), np.uint8), bitorder="little").nonzero()[0]
        return numbers[numbers < len(self.holdable)]

"""The rules of one version of the catalog, as arrays over its active ads."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.batches import Requests
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.rules.budgets import Budgets
from stream_bandit.engine.rules.caps import Caps
from stream_bandit.engine.rules.eligibility import Eligibility
from stream_bandit.engine.rules.targeting import Targeting
from stream_bandit.engine.rules.tiers import Tiers
from stream_bandit.errors import InvalidInput

_HELD_BACK_FORM = r"^((x([0-9a-f]{2})+|!?\d{1,9})(,!?\d{1,9})*)?$"
_NO_ADS = Ragged.empty(1, np.int32)


class HeldBack(NamedTuple):
    """The ads that limits, pacing or caps keep out of a batch. Unlike targeting, these depend on history."""

    closed: Array  # [active ads] Whether the ad is held back from every request.
    by_request: Ragged  # What is held back from each request alone: active indexes, and the groups of `Caps`.
    overdue: Ragged = _NO_ADS  # The ads that are behind on their goals, in a row for each request or one for all.


@kernel
def _joined(first: Ragged, second: Ragged) -> tuple[Array, Array]:
    """Return each row of `first` followed by the same row of `second`."""
    offsets = first.offsets + second.offsets
    values = np.empty(offsets[-1], np.int32)
    for row in range(len(offsets) - 1):
        for at in range(first.offsets[row], first.offsets[row + 1]):
            values[second.offsets[row] + at] = first.values[at]
        for at in range(second.offsets[row], second.offsets[row + 1]):
            values[first.offsets[row + 1] + at] = second.values[at]
    return offsets, values


class Rulebook:
    def __init__(self, catalog: Catalog, active_index: Array, is_paid: Array) -> None:
        indexes = np.flatnonzero(active_index >= 0)
        self.targeting = Targeting(catalog.rules, indexes, active_index)
        self.budgets = Budgets(catalog, indexes)
        self.tiers = Tiers(catalog.rules.priority[indexes], self.budgets.has_goal, is_paid)
        self.none_closed = np.zeros(len(indexes), bool)
        by_id = active_index[catalog.rules.in_id_order]
        by_id = by_id[by_id >= 0]
        self.caps = Caps(catalog, indexes, by_id)
        self.has_caps = bool(len(self.caps.all_held))
        is_holdable = self.caps.is_capped | (self.budgets.limited_index >= 0)
        self.held_back_text = HeldBackText(by_id[is_holdable[by_id]], len(indexes), self.caps.groups)

    def narrow(self, eligibility: Eligibility, requests: Requests, held_back: HeldBack | None) -> Eligibility:
        """Apply the rules to what the requests themselves allow."""
        if held_back and len(held_back.by_request.values):
            capped = self.caps.ads_in(held_back.by_request)
            offsets, exclude = _joined(Ragged(eligibility.exclude_offsets, eligibility.exclude), capped)
            eligibility = eligibility._replace(exclude_offsets=offsets, exclude=exclude)
        closed, overdue = (held_back.closed, held_back.overdue) if held_back else (self.none_closed, _NO_ADS)
        return self.tiers.narrow(eligibility, self.targeting.match(requests), closed, overdue)

    def logged(self, held_back: pa.Array) -> HeldBack:
        """Return what the `held_back` fields of some decisions say."""
        return HeldBack(self.none_closed, *self.held_back_text.read(held_back))


class HeldBackText:
    """Writes and reads a decision's `held_back` field.

    The active ads that have a limit or cap are numbered from 0 in order of id. The text is a list of those numbers,
    split by commas. Where that is shorter, its first item is "x" and a bitmap in hexadecimal, lowest bit first.
    The campaigns and advertisers that have a cap are numbered after the ads, in the order that `Caps` gives them.
    A number after "!" names an ad that was not held back but put first, since it was behind on its goal.
    """

    def __init__(self, holdable: Array, ads: int, groups: int = 0) -> None:
        """`holdable` gives the active index for each number, and `ads` is how many ads are active."""
        self._holdable_ads, self.holdable = holdable, np.append(holdable, ads + np.arange(groups)).astype(np.int32)
        self._number = np.full(ads + groups, -1)
        self._number[self.holdable] = np.arange(len(self.holdable))
        self._last = b"", ""

    def write(self, held_back: HeldBack) -> Array:
        """Return the text for each request."""
        common, held = self._common(held_back.closed), held_back.by_request
        if len(overdue := held_back.overdue.values):
            common = ",".join(filter(None, [common, *(f"!{number}" for number in self._number[overdue].tolist())]))
        texts = np.empty(len(held.offsets) - 1, object)
        texts.fill(common)
        if len(held.values):
            rows, numbers = held.lengths.nonzero()[0], pa.array(self._number[held.values]).cast(pa.string())
            own = pc.binary_join(pa.ListArray.from_arrays(np.append(held.offsets[rows], len(numbers)), numbers), ",")
            texts[rows] = (common and f"{common},") + own.to_numpy(zero_copy_only=False)
        return texts

    def _common(self, closed: Array) -> str:
        if (key := closed.tobytes()) != self._last[0]:
            flags = closed[self._holdable_ads]
            numbers, bitmap = flags.nonzero()[0], "x" + np.packbits(flags, bitorder="little").tobytes().hex()
            is_few = len(numbers) * (len(str(len(flags))) + 1) <= len(bitmap)
            self._last = key, ",".join(map(str, numbers.tolist())) if is_few else bitmap
        return self._last[1]

    def read(self, texts: pa.Array) -> tuple[Ragged, Ragged]:
        """Return the active indexes that each text holds back, and those that it puts first.

        A number that no ad has is ignored.
        """
        texts = texts.fill_null("")
        if not pc.all(pc.match_substring_regex(texts, _HELD_BACK_FORM), min_count=0).as_py():
            raise InvalidInput("A decision's held_back is not a list of numbers, with or without a bitmap first.")
        lists = pc.split_pattern(texts, ",")
        items = lists.flatten().dictionary_encode()
        words, offsets = items.dictionary.to_pylist(), lists.offsets.to_numpy()

        def ads_in(parts: list[str]) -> Ragged:
            numbers = [self._numbers(part) for part in parts]
            lengths = np.array([len(part) for part in numbers], np.int64)
            distinct = Ragged.from_lengths(lengths, self.holdable[np.concatenate([lengths[:0], *numbers])])
            by_item = distinct.take(items.indices.to_numpy().astype(np.int64))
            return Ragged(by_item.offsets[offsets - offsets[0]], by_item.values)

        return ads_in(words), ads_in([word[1:] if word.startswith("!") else "" for word in words])

    def _numbers(self, item: str) -> Array:
        numbers = np.array([int(item)] if item.isdigit() else [], np.int64)
        if item.startswith("x"):
            numbers = np.unpackbits(np.frombuffer(bytes.fromhex(item[1:]), np.uint8), bitorder="little").nonzero()[0]
        return numbers[numbers < len(self.holdable)]

"""What the engine hands a policy: Feedback to learn from, Evidence to fit to, and Groups to decide for.

These words have one meaning here and in the policies:

- A try is an impression that learning has counted.
- An impression's exposure is the share of its chance of a click that should have arrived by now. It grows from
  0 to 1 along the delay curve, so clicks / exposure estimates a click rate without waiting for late clicks.
- A feature is a name with a value, such as geo=de, stored as a uint32: the name's hash in the high 16 bits and
  the value's in the low 16. The number 0 is padding.
- A cell is one ad under one feature of a request.
- An ad's index is its position among the active ads, and changes with the catalog. Its key never changes.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stream_bandit.columns.convert import text_of
from stream_bandit.columns.hashing import key_of, keys_of
from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.columns.ragged import Ragged
from stream_bandit.errors import PolicyError
from stream_bandit.evidence.ledger import AD_HALF, CLICKS, EXPOSURE, TRIES, Ledger, cell_keys


@kernel
def feature_of(name: Any, value: Any) -> Any:
    """Put the name's hash in the high 16 bits and the value's in the low. A value of 1 stands for any rare one."""
    return ((name >> np.uint64(48)) << np.uint64(16)) | np.maximum(value >> np.uint64(48), np.uint64(2))


@dataclass(frozen=True)
class Impressions:
    """The facts about some impressions that were fixed when they were decided. Each field has a row an impression."""

    key: Array  # The same on every worker and every visit, so it can seed draws that must be repeatable.
    ad_key: Array
    propensity: Array
    features: Ragged


@kernel
def _cell_keys_and_amounts(ad_keys: Array, amounts: Array, offsets: Array, features: Array) -> tuple[Array, Array]:
    """Return a cell key and an amount for each feature of each impression."""
    keys, repeated = np.empty(len(features), np.uint64), np.empty(len(features))
    for row in range(len(ad_keys)):
        for at in range(offsets[row], offsets[row + 1]):
            keys[at] = (ad_keys[row] & AD_HALF) | np.uint64(features[at])
            repeated[at] = amounts[row]
    return keys, repeated


@dataclass(frozen=True)
class Feedback:
    """One step of learning: some impressions were shown, were clicked, or had more time to be clicked.

    Over its life an impression gives 1 of TRIES, 0 or 1 of CLICKS, and EXPOSURE in steps that sum to 1. A negative
    amount takes back what was learned, as when learning is paused or the delay curve proves slower than estimated.
    """

    column: int  # TRIES, CLICKS or EXPOSURE
    amount: Array  # [impressions] signed; the remaining fields are those of Impressions
    impression_key: Array
    ad_key: Array
    propensity: Array
    features: Ragged

    @property
    def impressions(self) -> Impressions:
        """The impressions without their amounts."""
        return Impressions(self.impression_key, self.ad_key, self.propensity, self.features)

    def add_to(self, ledger: Ledger) -> None:
        """Add the amounts to the two tallies that all policies share: the sums by ad and the sums by cell."""
        ledger.ads.add(self.ad_key, self.column, self.amount)
        keys, amounts = _cell_keys_and_amounts(self.ad_key, self.amount, *self.features)
        ledger.context.add(keys, self.column, amounts)


@dataclass(frozen=True)
class Evidence:
    """The ledger as arrays over the active ads, in catalog order.

    Every method reads the ledger afresh, so a policy calls it once in `fit` and keeps what it needs in its model.
    """

    ledger: Ledger
    ad_keys: Array  # [ads]
    ad_features: Array  # [ads, most features] padded with 0
    per_click: Array  # [ads] what a click is worth; about 1 on average, and exactly 1 without bids
    per_impression: Array  # [ads] what showing the ad is worth, in the same unit
    exposure_scale: Array | float = 1.0  # [ads] above 1 for an ad clicked sooner, or seen on placements clicked more
    ad_ids: Array = field(default_factory=lambda: np.empty(0, object))  # [ads] each ad's id, as text

    @property
    def ads(self) -> int:
        """The number of active ads."""
        return len(self.ad_keys)

    def counts(self) -> tuple[Array, Array, Array]:
        """Return tries, clicks and exposure, each [ads]. Tries include impressions that still await their click."""
        sums = np.maximum(self.ledger.ads.get(self.ad_keys), 0)
        return sums[:, TRIES], sums[:, CLICKS], np.maximum(sums[:, EXPOSURE] * self.exposure_scale, sums[:, CLICKS])

    def counts_where(self, name: str, value: Any) -> tuple[Array, Array, Array]:
        """Return tries, clicks and exposure, each [ads], on the requests whose context had this name and value."""
        feature = np.uint32(feature_of(key_of(name), key_of(text_of(value))))
        tries, clicks, exposure = self.in_context(np.arange(self.ads), np.full(self.ads, feature)).T
        return tries, clicks, np.maximum(exposure, clicks)

    def worth(self, rates: Array) -> Array:
        """Return what an impression of each ad would earn at these click rates, [ads], in the unit of `per_click`."""
        worth: Array = rates * self.per_click + self.per_impression
        return worth

    def in_context(self, ads: Array, features: Array) -> Array:
        """Return the sums of the cells of these ad indexes and features, which broadcast against each other.

        A new last axis holds TRIES, CLICKS and EXPOSURE. The exposure is not multiplied by `exposure_scale`.
        """
        sums: Array = np.maximum(self.ledger.context.get(cell_keys(self.ad_keys[ads], features)), 0)
        return sums

    def cells(self) -> tuple[Array, Array, Array]:
        """Return every recorded cell of an active ad: its ad index [cells], feature [cells] and sums [cells, 3]."""
        halves = KeyIndex()
        ad_of_half = np.full(self.ads + 1, -1)
        ad_of_half[halves.add(self.ad_keys & AD_HALF)] = np.arange(self.ads)
        context = self.ledger.context
        ads = ad_of_half[halves.find(context.keys & AD_HALF)]
        active = ads >= 0
        return ads[active], context.keys[active].astype(np.uint32), np.maximum(context.sums[active], 0)


class RequestValues(NamedTuple):
    """What some requests say, before it is reduced to features. Text is held as 64-bit keys."""

    placement: Array
    context_names: Ragged
    context_values: Ragged
    number_names: Ragged
    number_values: Ragged
    tag_names: Ragged
    tag_values: Ragged

    def take(self, rows: Array) -> "RequestValues":
        return RequestValues._make(column.take(rows) for column in self)


def _value_named(name: str, names: Ragged, values: Ragged, missing: Any) -> Array:
    """Return each row's value for this name, or `missing`."""
    found, entries = np.full(len(names.offsets) - 1, missing, values.values.dtype), names.values == key_of(name)
    found[names.row_of_value[entries]] = values.values[entries]
    return found


def _spelled(keys: Array, known: Iterable[Any]) -> Array:
    """Return for each key the known value whose text has that key, or None."""
    known = {text_of(value): value for value in known}
    index, values = KeyIndex(), np.full(len(known) + 1, None, object)
    values[index.add(keys_of(list(known)))] = list(known.values())
    spelled: Array = values[index.find(keys)]
    return spelled


@dataclass(frozen=True)
class Groups:
    """Requests to decide, with one row for each group of requests that have the same features and eligible ads.

    An entry is one ad in one row. Rows are padded to the same `width`.
    """

    ads: Array  # [groups, width] ad indexes; entries after the first `count` of a row are padding
    count: Array  # [groups] at least 1
    features: Array  # [groups, most features] padded with 0; no columns for a policy that is not contextual
    per_click: Array  # [ads] as in Evidence
    per_impression: Array  # [ads] as in Evidence
    lift: Array  # [groups] the placement's click rate over the average placement's; 1 for a contextual policy
    requests: RequestValues | None = None  # Only for a policy that `reads_requests`, whose groups are single requests.

    @property
    def eligible(self) -> Array:
        """[groups, width] True for the entries that are not padding."""
        eligible: Array = np.arange(self.ads.shape[1]) < self.count[:, None]
        return eligible

    def worth(self, rates: Array) -> Array:
        """Return what each entry would earn at these click rates, [groups, width], and minus infinity for padding."""
        worth = rates * self.per_click[self.ads] + self.per_impression[self.ads] / self.lift[:, None]
        return np.where(self.eligible, worth, -np.inf)

    def number(self, name: str) -> Array:
        """Return each request's number of this name, [groups], and NaN where it has none."""
        requests = self._requests()
        return _value_named(name, requests.number_names, requests.number_values, np.nan)

    def context(self, name: str, known: Iterable[Any]) -> Array:
        """Return each request's context value of this name, [groups], and None where that is not one of `known`.

        The engine keeps only hashes of a request's text, so the caller has to list the values that it can tell apart.
        """
        requests = self._requests()
        return _spelled(_value_named(name, requests.context_names, requests.context_values, 0), known)

    def has_tag(self, name: str, value: Any) -> Array:
        """Return whether each request's tags of this name include this value, [groups]."""
        names, values = self._requests().tag_names, self._requests().tag_values
        matches = (names.values == key_of(name)) & (values.values == key_of(text_of(value)))
        return np.bincount(names.row_of_value[matches], minlength=len(self.ads)) > 0

    def placement(self, known: Iterable[Any]) -> Array:
        """Return each request's placement, [groups], and None where that is not one of `known`."""
        return _spelled(self._requests().placement, known)

    def _requests(self) -> RequestValues:
        if self.requests is None:
            raise PolicyError("A policy can read a request's values only if its class sets `contextual = True`.")
        return self.requests

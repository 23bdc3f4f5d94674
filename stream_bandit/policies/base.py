"""What the engine asks of a policy, and the learning that all policies share.

`stream_bandit.evidence.views` defines the words used here: try, exposure, feature, cell and ad index.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import ClassVar, NamedTuple, TypeAlias, final

import numpy as np
from numpy.random import Generator
from pydantic import BaseModel, ConfigDict

from stream_bandit import limits
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.columns.key_index import group_equal
from stream_bandit.evidence import CLICKS, Evidence, Feedback, Groups, Impressions, Ledger, Tally
from stream_bandit.policies.lookup import find_positions

Model: TypeAlias = Arrays

# The keys in `memory` of the recent clicks: their ads and their impressions, oldest first.
_CLICKED_ADS, _CLICKED_IMPRESSIONS = "clicked", "clicked_impressions"
# The key in `memory` of the impressions that have contributed estimates since those last changed.
_CURRENT_ESTIMATES = "impressions_with_current_estimates"
_NO_KEYS = np.empty(0, np.uint64)


class Contribution(NamedTuple):
    """What some impressions add to one of a policy's own tallies, for each unit of feedback.

    The upper half of every key must be that of the ad's key (AD_HALF), as it is in an ad key itself and in the
    result of `cell_keys`. That is how the rows of a removed ad are found and freed.
    """

    tally: str  # The name is stored, and its width can never change, so put any size in the name.
    keys: Array  # [entries] uint64; they may repeat
    values: Array  # [entries, the tally's width]; column 0 is a count, and pruning drops the rows where it is lowest
    impression: Array  # [entries] the row of the Impressions that each entry belongs to
    # Set this if the values after column 0 are estimates from the latest fit, of which only the mean will be read.
    # `fit` must then call `estimates_changed`. At most one contribution of a policy may set it.
    estimated: bool = False


class Policy(BaseModel, ABC):
    """A rule that turns evidence into probabilities. Its fields are its parameters, and it holds no state.

    A policy knows nothing of delays or eligibility. Its state lives in three places, all kept by a snapshot:

    - The ledger holds sums. Every worker sees them, and a rollback rewinds them.
    - `memory` holds what depends on the order of events. It stays with the worker's shards, is emptied by a change
      of policy and outlives a rollback. It must name ads by key, since their indexes change.
    - The model is derived from those two, and can be fitted again at any time.
    """

    # A user's policy may have a trained model as a parameter, or a parameter such as `model_path`.
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True, protected_namespaces=()
    )

    name: ClassVar[str]  # Only a built-in policy needs one.
    contextual: ClassVar[bool] = False  # whether `probabilities` reads the requests' features
    # If more ads than this are eligible, only those with the highest model["priority"] reach `probabilities`.
    shortlist: ClassVar[int] = limits.MAX_ADS

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        """Return a model for about the next `horizon` decisions. With a `shortlist`, include a "priority" [ads]."""
        return {}

    @abstractmethod
    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        """Return the probability of each entry of `groups.ads`, [groups, width].

        A row may sum to less than 1. The engine spreads the remainder evenly over all eligible ads.
        """

    def statistics(self, column: int, impressions: Impressions, memory: Mapping[str, Array]) -> Iterable[Contribution]:
        """State what one unit of TRIES, CLICKS or EXPOSURE on each impression adds to the policy's own tallies.

        Most policies need only the shared evidence, and state nothing.

        Taking back is exact if a contribution depends on the impression alone. One that also reads `memory` is
        exact until the next fit. After that, an `estimated` one is taken back at its row's mean. An impression that
        was learned under another policy can be taken back too, so `fit` must treat a negative count as 0.
        """
        return ()

    @property
    def recent_clicks_kept(self) -> int:
        """How many of the latest clicks the policy wants to read, in order, from `recently_clicked_ads`."""
        return 0

    @property
    def reads_requests(self) -> bool:
        """Whether `probabilities` gets a group for each request, with the request's own values."""
        return False

    @final
    def learn(self, feedback: Feedback, ledger: Ledger, memory: Arrays) -> None:
        """Add the policy's statistics times the feedback's signed amounts, and keep its recent clicks.

        No policy sees the amounts or writes the sums, so none can mistake taking back for learning.
        """
        parts = self.statistics(feedback.column, feedback.impressions, MappingProxyType(memory))
        add_contributions(parts, feedback, ledger, memory)
        if feedback.column == CLICKS and self.recent_clicks_kept:
            _update_recent_clicks(feedback, memory, self.recent_clicks_kept)


def add_contributions(parts: Iterable[Contribution], feedback: Feedback, ledger: Ledger, memory: Arrays) -> None:
    """Add each contribution, times the feedback's signed amounts, to its tally."""
    for part in parts:
        tally = ledger.tally(part.tally, part.values.shape[1])
        amounts = part.values * feedback.amount[part.impression, None]
        if part.estimated and len(outdated := _outdated_entries(part, feedback, memory)):
            amounts[outdated] = _at_recorded_means(tally, part.keys[outdated], amounts[outdated, 0])
        tally.add_rows(part.keys, amounts)


def estimates_changed(memory: Arrays) -> None:
    """Note that `estimated` contributions will have other values from now on."""
    memory.pop(_CURRENT_ESTIMATES, None)


def _outdated_entries(part: Contribution, feedback: Feedback, memory: Arrays) -> Array:
    """Return the entries that take back an estimate of an earlier fit, and keep track of the latest fit's estimates."""
    contributes = np.zeros(len(feedback.amount), bool)
    contributes[part.impression] = True
    added, taken_back = feedback.impression_key[contributes & (feedback.amount > 0)], feedback.amount < 0
    current, outdated = np.concatenate([memory.pop(_CURRENT_ESTIMATES, _NO_KEYS), added]), np.empty(0, np.int64)
    if taken_back.any():
        found = find_positions(current, feedback.impression_key)
        outdated = np.flatnonzero((taken_back & (found < 0))[part.impression])
        current = np.delete(current, found[taken_back & (found >= 0)])
    if len(current):
        memory[_CURRENT_ESTIMATES] = current
    return outdated


def _at_recorded_means(tally: Tally, keys: Array, counts: Array) -> Array:
    """Return the amounts [entries, width] that take back these negative counts and leave each row's means unchanged.

    The estimates that were added are no longer known. Subtracting today's in their place would leave the difference
    in the row, where it could outweigh all that remains. No row gives up more than it holds.
    """
    sums, row = tally.get(keys), group_equal(keys)[0]
    taken_from_row = -np.bincount(row, counts)[row]
    amounts: Array = sums * ((sums[:, 0] > 0) * counts / np.maximum(sums[:, 0], taken_from_row))[:, None]
    return amounts


def recently_clicked_ads(memory: Arrays) -> Array:
    """Return the ad key of each of the latest clicks, oldest first. There are at most `recent_clicks_kept`."""
    return memory.get(_CLICKED_ADS, _NO_KEYS)


def _update_recent_clicks(feedback: Feedback, memory: Arrays, most: int) -> None:
    """Append the new clicks and delete those taken back. Older clicks that they had pushed out do not return."""
    ads, impressions = memory.pop(_CLICKED_ADS, _NO_KEYS), memory.pop(_CLICKED_IMPRESSIONS, None)
    if impressions is None:
        # Stored state may hold clicks without their impressions. No impression has the key 0, so those clicks stay.
        impressions = np.zeros_like(ads)
    added, taken_back = feedback.amount > 0, feedback.amount < 0
    ads = np.concatenate([ads, feedback.ad_key[added]])
    impressions = np.concatenate([impressions, feedback.impression_key[added]])
    if taken_back.any():
        found = find_positions(impressions, feedback.impression_key[taken_back])
        ads, impressions = np.delete(ads, found[found >= 0]), np.delete(impressions, found[found >= 0])
    if len(ads):
        memory[_CLICKED_ADS], memory[_CLICKED_IMPRESSIONS] = ads[-most:], impressions[-most:]

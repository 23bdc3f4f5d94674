"""The accounts that limits apply to, and the sums that the ledger keeps for each.

An account is a campaign, or an ad that has none. It has a row of sums for all time, one for each recent day and one
for each recent hour. Whatever an impression costs belongs to the time of its request.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from stream_bandit.columns.hashing import MISSING
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.periods import DAY_SPEND, HOUR_SPEND
from stream_bandit.evidence import Ledger
from stream_bandit.evidence.ledger import IMPRESSIONS

# The columns of an account. Money is in nanos.
RESERVED = 0  # Impressions, with the decisions that still wait for a render.
RESERVED_COST = 1  # The cpm cost of those.
AWAITED_COST = 2  # The part of RESERVED_COST that still waits for a render.
DECIDED_COST = 3  # The cpm cost of all decisions, with those that never got a render.
CLICK_COST = 4  # The cpc cost of the clicks so far.
PREDICTED_COST = 5  # The cpc cost of all decisions, each at the click rate that was predicted for it.
EXPOSED_COST = 6  # The part of PREDICTED_COST whose clicks should have arrived by now.
AWAITED = 7  # The number of decisions that AWAITED_COST is for.
DECIDED = 8  # The number that DECIDED_COST is for.
WRITTEN_OFF = 9  # The part of all those costs that came in past a budget, and was not billed.
WIDTH = DAY_SPEND.width
ACCOUNTS = "limits"  # The tally of all-time sums.

# The columns of a table of limits: those of LIMIT_FIELDS, and then the impression goal. Infinity is none.
MOST_IMPRESSIONS, TOTAL, DAILY, GOAL = range(4)


def account_sums(ledger: Ledger, accounts: Array, days: Sequence[int], hours: Sequence[int] = ()) -> Array:
    """Return [accounts, periods, columns] for all time, then these days, then the hours with these starts."""
    sums = [ledger.get(ACCOUNTS, WIDTH, accounts)]
    sums[0][:, RESERVED] += ledger.books.get(accounts)[:, IMPRESSIONS]
    sums += [DAY_SPEND.get(ledger, day, accounts) for day in days]
    return np.stack(sums + [HOUR_SPEND.get(ledger, hour, accounts) for hour in hours], axis=1)


def account_ledger(changes: Iterable[Arrays]) -> Ledger:
    """Add up the parts of these changes that hold the accounts' sums."""
    ledger = Ledger()
    for change in changes:
        ledger.merge({name: part for name, part in change.items() if name.startswith((ACCOUNTS, "books/"))})
    return ledger


def billed(sums: Array) -> Array:
    """Return what has been billed, given sums that have an account's columns in their last axis."""
    total: Array = sums[..., RESERVED_COST] - sums[..., AWAITED_COST] + sums[..., CLICK_COST] - sums[..., WRITTEN_OFF]
    return total


def accounts_of(catalog: Catalog) -> Array:
    """Return the key of each ad's account, by ad index."""
    campaigns = catalog.prices.campaign[catalog.price[: len(catalog.index)]]
    return np.where(campaigns == MISSING, catalog.index.keys, campaigns)


def lowest_limits(catalog: Catalog, accounts: Array) -> tuple[KeyIndex, Array]:
    """Return the accounts that have a limit or a goal, and for each the lowest that any of its ads states.

    Paused ads count, because pausing the one that states a budget must not free the rest of its campaign.
    """
    rules = catalog.rules
    stated = [*rules.limits.T, np.where(rules.goal > 0, rules.goal, np.inf)]
    ads, index = np.flatnonzero(np.minimum.reduce(stated) < np.inf), KeyIndex()
    rows = index.add(accounts[ads])
    limits = np.full((len(index), len(stated)), np.inf)
    for limit, values in enumerate(stated):
        np.minimum.at(limits[:, limit], rows, values[ads])
    return index, limits

"""What the limited ads may still take. It is worked out now and then, and drawn down by every decision in between."""

import numpy as np

from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.columns.key_index import group_equal
from stream_bandit.engine.catalog.rule_columns import LIMIT_FIELDS
from stream_bandit.engine.rules.budgets import Budgets

_REASONS = (*LIMIT_FIELDS, "pacing")  # The columns of `room`.
_PACE, _OPEN = 3, 4  # The last of those columns, and the reason of an ad that nothing holds back.
# Headroom is worked out again after this long, or this many requests. Both grow with the accounts, as its cost does.
_FRESH_MS, _FRESH_REQUESTS = 250, 4096


@kernel
def _first_full(room: Array, account: int, price: float) -> int:
    """Return the first column that has no room for an impression at this price, or _OPEN."""
    if room[account, 0] < 1:
        return 0
    for limit in range(1, _PACE):
        if max(room[account, limit], 0) < price:
            return limit
    # Pacing may be passed by one impression. Otherwise a budget of a few impressions would never start.
    return _PACE if price > 0 and room[account, _PACE] <= 0 else _OPEN


@kernel
def _close(first: int, last: int, ads: tuple[Array, ...], state: tuple[Array, ...]) -> bool:
    """Hold back the ads that these accounts have no room for. Returns whether any of them was open."""
    offsets, members, active_indexes, price = ads
    room, reason, closed, highest_cost, _ = state
    any_closed = False
    for account in range(first, last):
        highest_cost[account] = 0
        for ad in members[offsets[account] : offsets[account + 1]]:
            reason[ad] = min(reason[ad], _first_full(room, account, price[ad]))
            if reason[ad] == _OPEN:
                highest_cost[account] = max(highest_cost[account], price[ad])
            elif not closed[active_indexes[ad]]:
                closed[active_indexes[ad]] = any_closed = True
    return any_closed


@kernel
def _accept(
    drawn: Array, users: Array, rules: tuple[Array, Array, Array], ads: tuple[Array, ...], state: tuple[Array, ...]
) -> tuple[Array, int]:
    fills_cap, limited_index, account_of = rules
    price, room, highest_cost, taken = ads[3], state[0], state[3], state[4]
    user, first = group_equal(users)
    is_accepted, waits, count = np.zeros(len(drawn), np.bool_), np.zeros(len(first), np.bool_), 0
    for row, active_index in enumerate(drawn):
        # Once a user may have reached a cap, their other requests wait to be drawn with that cap applied.
        if waits[user[row]]:
            continue
        is_accepted[row] = True
        count += 1
        if active_index < 0:
            continue
        waits[user[row]] = fills_cap[row]
        ad = limited_index[active_index]
        if ad >= 0:
            account = account_of[ad]
            room[account, 0] -= 1
            for limit in range(1, _OPEN):
                room[account, limit] -= price[ad]
            taken[account, 0] += 1
            taken[account, 1] += price[ad]
            if _first_full(room, account, highest_cost[account]) != _OPEN and _close(account, account + 1, ads, state):
                break
    return is_accepted, count


class Headroom:
    def __init__(self, budgets: Budgets, state: Arrays) -> None:
        """`state` is made by `fresh`, and is all that a snapshot needs."""
        self.budgets, self.state = budgets, state
        accounts = len(budgets.keys)
        self.closed = np.zeros(len(budgets.limited_index), bool)  # By active index.
        self.taken = np.zeros((accounts, 2))  # Each account's impressions and money so far.
        self.hour_start, self._made_at, self._watermark, self._clicks = state["made"].tolist()
        self._ads = *budgets.members, budgets.active_indexes, state["price"]
        self._state = state["room"], state["reason"], self.closed, np.zeros(accounts), self.taken
        _close(0, accounts, self._ads, self._state)

    @classmethod
    def fresh(cls, budgets: Budgets, room: Array, price: Array, left: Array, made: tuple[int, ...]) -> "Headroom":
        """Start from each account's `room`, which is [accounts, _REASONS], and each limited ad's expected cost.

        `left` is what has not been charged. `made` is the hour's start, followed by the arguments of `is_stale`.
        """
        reason = np.full(len(price), _OPEN, np.int8)
        for limit in (2, 1):
            reason[left[budgets.account, limit].clip(0) < budgets.click_price] = limit
        counters = {"made": np.array(made), "requests": np.zeros(1, np.int64)}
        return cls(budgets, {"room": room, "price": price, "reason": reason, **counters})

    def is_stale(self, now: int, watermark: int, clicks: int) -> bool:
        accounts = len(self.taken)
        return bool(
            max(abs(now - self._made_at), abs(watermark - self._watermark)) >= _FRESH_MS + accounts // 50
            or self.state["requests"].item() >= _FRESH_REQUESTS + accounts
            or clicks - self._clicks > accounts
        )

    def accept(self, drawn: Array, users: Array, fills_cap: Array) -> tuple[Array, int]:
        """Take draws, given as active indexes, until a limit fills. Returns a mask of those taken, and their count."""
        self.state["requests"][0] += len(drawn)
        rules = fills_cap, self.budgets.limited_index, self.budgets.account
        return _accept(drawn, users, rules, self._ads, self._state)

    def reasons(self) -> dict[int, str]:
        """Return what holds each closed ad back, by active index."""
        pairs = zip(self.budgets.active_indexes.tolist(), self.state["reason"].tolist(), strict=True)
        return {active_index: _REASONS[reason] for active_index, reason in pairs if reason != _OPEN}

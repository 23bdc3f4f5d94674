"""What the limited ads may still take. It is worked out now and then, and drawn down by every decision in between."""

import numpy as np

from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.columns.key_index import group_equal
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.catalog.rule_columns import LIMIT_FIELDS
from stream_bandit.engine.outcomes.accounts import DAILY, MOST_IMPRESSIONS, TOTAL
from stream_bandit.engine.rules.budgets import Budgets

# The columns of `room` are those of LIMIT_FIELDS, and then what pacing allows of money and of impressions.
_REASONS = (*LIMIT_FIELDS, "pacing", "pacing")
_MONEY_PACE, _GOAL_PACE, _OPEN = 3, 4, 5  # The last is the reason of an ad that nothing holds back.
# Headroom is worked out again after this long, or this many requests. Both grow with the accounts, as its cost does.
_FRESH_MS, _FRESH_REQUESTS = 250, 4096


@kernel
def _first_full(room: Array, account: int, price: float) -> int:
    """Return the first column that has no room for an impression at this price, or _OPEN."""
    if room[account, MOST_IMPRESSIONS] < 1:
        return MOST_IMPRESSIONS
    for limit in (TOTAL, DAILY):
        if max(room[account, limit], 0) < price:
            return limit
    # Pacing may be passed by one impression. Otherwise a budget of a few impressions would never start.
    if price > 0 and room[account, _MONEY_PACE] <= 0:
        return _MONEY_PACE
    return _GOAL_PACE if room[account, _GOAL_PACE] <= 0 else _OPEN


@kernel
def _close(first: int, last: int, ads: tuple[Array, ...], state: tuple[Array, ...]) -> bool:
    """Hold back the ads that these accounts have no room for. Returns whether any of them was open."""
    offsets, members, active_indexes, price = ads
    room, reason, closed, highest_cost, _, answered, open_for = state
    any_closed = False
    for account in range(first, last):
        highest_cost[account], any_open = 0, False
        for ad in members[offsets[account] : offsets[account + 1]]:
            reason[ad] = min(reason[ad], _first_full(room, account, price[ad]))
            if reason[ad] == _OPEN:
                highest_cost[account], any_open = max(highest_cost[account], price[ad]), True
            elif not closed[active_indexes[ad]]:
                closed[active_indexes[ad]] = any_closed = True
        if not any_open:
            open_for[account] = min(open_for[account], answered[0])
    return any_closed


@kernel
def _accept(
    draws: tuple[Array, ...], rules: tuple[Array, ...], ads: tuple[Array, ...], state: tuple[Array, ...]
) -> tuple[Array, int]:
    drawn, rates, users, fills_cap = draws
    limited_index, account_of, impression_price, click_price, surprise = rules
    room, _, _, highest_cost, taken, answered, _ = state
    user, first = group_equal(users)
    is_accepted, waits, count = np.zeros(len(drawn), np.bool_), np.zeros(len(first), np.bool_), 0
    for row, active_index in enumerate(drawn):
        # Once a user may have reached a cap, their other requests wait to be drawn with that cap applied.
        if waits[user[row]]:
            continue
        is_accepted[row] = True
        count += 1
        answered[0] += 1
        if active_index < 0:
            continue
        waits[user[row]] = fills_cap[row]
        ad = limited_index[active_index]
        if ad >= 0:
            account = account_of[ad]
            cost = impression_price[ad] + click_price[ad] * min(rates[row] * surprise[account], 1)
            for limit in (MOST_IMPRESSIONS, _GOAL_PACE):
                room[account, limit] -= 1
            for limit in (TOTAL, DAILY, _MONEY_PACE):
                room[account, limit] -= cost
            taken[account, 0] += 1
            taken[account, 1] += cost
            if _first_full(room, account, highest_cost[account]) != _OPEN and _close(account, account + 1, ads, state):
                break
    return is_accepted, count


@kernel
def _fewest_impressions(state: tuple[Array, ...]) -> float:
    room, _, _, highest_cost, _, _, open_for = state
    fewest = np.inf
    for account in range(len(room)):
        if open_for[account] == np.inf:
            fewest = min(fewest, room[account, MOST_IMPRESSIONS], room[account, _GOAL_PACE])
            for limit in (TOTAL, DAILY, _MONEY_PACE):
                if highest_cost[account] > 0:
                    fewest = min(fewest, room[account, limit] / highest_cost[account])
    return fewest


class Headroom:
    def __init__(self, budgets: Budgets, state: Arrays) -> None:
        """`state` is made by `fresh`, and is all that a snapshot needs."""
        self.budgets, self.state = budgets, state
        accounts = len(budgets.keys)
        self.closed = np.zeros(len(budgets.limited_index), bool)  # By active index.
        self.taken = state["taken"]  # Each account's impressions and expected cost so far.
        self.overdue = Ragged(np.array([0, len(state["overdue"])]), state["overdue"])  # As in `HeldBack`.
        self.hour_start, self.made_at, self._watermark, self._clicks = state["made"].tolist()
        prices = budgets.impression_price, budgets.click_price, state["surprise"]
        self._rules = budgets.limited_index, budgets.account, *prices
        self._ads = *budgets.members, budgets.active_indexes, state["price"]
        counters = self.taken, state["answered"], state["open_for"]
        self._state = state["room"], state["reason"], self.closed, np.zeros(accounts), *counters
        _close(0, accounts, self._ads, self._state)

    @classmethod
    def fresh(
        cls, budgets: Budgets, room: Array, left: Array, costs: Arrays, overdue: Array, made: tuple[int, ...]
    ) -> "Headroom":
        """Start from each account's `room`, which is [accounts, _REASONS].

        `left` is what has not been charged. `costs` has each limited ad's expected "price" and each account's
        "surprise". `made` is the hour's start, followed by the arguments of `is_stale`.
        """
        accounts, reason = len(room), np.full(len(budgets.account), _OPEN, np.int8)
        for limit in (DAILY, TOTAL):
            reason[budgets.is_too_little(left, limit)] = limit
        # An ad is held back while its expected cost exceeds the room. Near a budget's end that could last for ever,
        # so the cost is taken as at most half of what is left.
        most = np.where(budgets.click_price > 0, left[budgets.account, TOTAL:].min(axis=1).clip(1) / 2, np.inf)
        costs = {**costs, "price": np.minimum(costs["price"], most)}
        state = {"room": room, "reason": reason, "overdue": overdue, "made": np.array(made), **costs}
        state |= {"taken": np.zeros((accounts, 2)), "open_for": np.full(accounts, np.inf)}
        return cls(budgets, state | {"drawn": np.zeros(1, np.int64), "answered": np.zeros(1)})

    @property
    def offered(self) -> Array:
        """For each account, how many requests were answered while it had an ad that was not held back."""
        offered: Array = np.minimum(self.state["open_for"], self.state["answered"])
        return offered

    @property
    def is_ahead(self) -> Array:
        """Whether each account has had all the impressions that its goal's plan allows so far."""
        is_ahead: Array = self.state["room"][:, _GOAL_PACE] <= 0
        return is_ahead

    def fewest_impressions(self) -> float:
        """Return about how many impressions the fullest account that is not held back can still take."""
        return _fewest_impressions(self._state)

    def is_stale(self, now: int, watermark: int, clicks: int) -> bool:
        accounts = len(self.taken)
        return bool(
            max(abs(now - self.made_at), abs(watermark - self._watermark)) >= _FRESH_MS + accounts // 50
            or self.state["drawn"].item() >= _FRESH_REQUESTS + accounts
            or clicks - self._clicks > accounts
        )

    def accept(self, drawn: Array, rates: Array, users: Array, fills_cap: Array) -> tuple[Array, int]:
        """Take draws, given as active indexes with their click rates, until a limit fills.

        Returns a mask of those taken, and their count.
        """
        self.state["drawn"][0] += len(drawn)
        return _accept((drawn, rates, users, fills_cap), self._rules, self._ads, self._state)

    def reasons(self) -> dict[int, str]:
        """Return what holds each closed ad back, by active index."""
        budgets, reason = self.budgets, self.state["reason"]
        is_goal = (budgets.goal == budgets.limits[:, MOST_IMPRESSIONS])[budgets.account] & (reason == MOST_IMPRESSIONS)
        return {
            int(budgets.active_indexes[ad]): "impression_goal" if is_goal[ad] else _REASONS[reason[ad]]
            for ad in np.flatnonzero(reason != _OPEN)
        }

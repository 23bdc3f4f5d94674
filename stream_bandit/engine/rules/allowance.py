"""What the limited ads may still take. It is worked out now and then, and drawn down by every decision in between."""

import numpy as np

from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.columns.key_index import group_equal
from stream_bandit.engine.rules.budgets import Budgets
from stream_bandit.engine.rules.stated import METERS

REASONS = (*METERS, "pacing")  # the columns of `room`
_PACE, _OPEN = 3, 4
_SHELF_MS, _SHELF_REQUESTS = 250, 4096  # Both grow with the number of accounts, as the cost of renewal does.


@kernel
def _lacking(room: Array, account: int, price: float) -> int:
    """The first column that has no room for an impression at this price, or _OPEN."""
    if room[account, 0] < 1:
        return 0
    for meter in range(1, _PACE):
        if max(room[account, meter], 0) < price:
            return meter
    # Pace may be overstepped by one impression, or a budget of a few impressions would never start.
    return _PACE if price > 0 and room[account, _PACE] <= 0 else _OPEN


@kernel
def _close(first: int, last: int, ads: tuple[Array, ...], state: tuple[Array, ...]) -> bool:
    """Hold back the ads that these accounts have no room for. Returns whether any of them was open."""
    offsets, members, positions, price = ads
    room, reason, closed, dearest, _ = state
    any_closed = False
    for account in range(first, last):
        dearest[account] = 0
        for ad in members[offsets[account] : offsets[account + 1]]:
            reason[ad] = min(reason[ad], _lacking(room, account, price[ad]))
            if reason[ad] == _OPEN:
                dearest[account] = max(dearest[account], price[ad])
            elif not closed[positions[ad]]:
                closed[positions[ad]] = any_closed = True
    return any_closed


@kernel
def _accept(
    drawn: Array, users: Array, rules: tuple[Array, Array, Array], ads: tuple[Array, ...], state: tuple[Array, ...]
) -> tuple[Array, int]:
    fills_cap, limited_at, account_of = rules
    price, room, dearest, taken = ads[3], state[0], state[3], state[4]
    user, first = group_equal(users)
    stands, waits, count = np.zeros(len(drawn), np.bool_), np.zeros(len(first), np.bool_), 0
    for row, position in enumerate(drawn):
        # Once a user may have reached a cap, their other requests wait for odds that allow for it.
        if waits[user[row]]:
            continue
        stands[row] = True
        count += 1
        if position < 0:
            continue
        waits[user[row]] = fills_cap[row]
        ad = limited_at[position]
        if ad >= 0:
            account = account_of[ad]
            room[account, 0] -= 1
            for meter in range(1, _OPEN):
                room[account, meter] -= price[ad]
            taken[account, 0] += 1
            taken[account, 1] += price[ad]
            if _lacking(room, account, dearest[account]) != _OPEN and _close(account, account + 1, ads, state):
                break
    return stands, count


class Allowance:
    def __init__(self, budgets: Budgets, state: Arrays) -> None:
        """`state` is all that a snapshot needs: see `fresh`."""
        self.budgets, self.state = budgets, state
        accounts = len(budgets.keys)
        self.closed = np.zeros(len(budgets.limited_at), bool)  # by position
        self.taken = np.zeros((accounts, 2))  # impressions and money
        self.hour_start, self._made_at, self._clicks_through, self._clicks = state["made"].tolist()
        self._ads = *budgets.members, budgets.positions, state["price"]
        self._state = state["room"], state["reason"], self.closed, np.zeros(accounts), self.taken
        _close(0, accounts, self._ads, self._state)

    @classmethod
    def fresh(cls, budgets: Budgets, room: Array, price: Array, left: Array, made: tuple[int, ...]) -> "Allowance":
        """`left` is what has not been charged. `made` is the hour's start, then the arguments of `is_stale`."""
        reason = np.full(len(price), _OPEN, np.int8)
        for meter in (2, 1):
            reason[left[budgets.account, meter].clip(0) < budgets.click_price] = meter
        counters = {"made": np.array(made), "requests": np.zeros(1, np.int64)}
        return cls(budgets, {"room": room, "price": price, "reason": reason, **counters})

    def is_stale(self, now: int, clicks_through: int, clicks: int) -> bool:
        accounts = len(self.taken)
        return bool(
            max(abs(now - self._made_at), abs(clicks_through - self._clicks_through)) >= _SHELF_MS + accounts // 50
            or self.state["requests"].item() >= _SHELF_REQUESTS + accounts
            or clicks - self._clicks > accounts
        )

    def accept(self, drawn: Array, users: Array, fills_cap: Array) -> tuple[Array, int]:
        """Which of the draws, given as positions, stand, and how many. They are taken from the allowance."""
        self.state["requests"][0] += len(drawn)
        rules = fills_cap, self.budgets.limited_at, self.budgets.account
        return _accept(drawn, users, rules, self._ads, self._state)

    def reasons(self) -> dict[int, str]:
        """What holds each closed ad back, by position."""
        pairs = zip(self.budgets.positions.tolist(), self.state["reason"].tolist(), strict=True)
        return {position: REASONS[reason] for position, reason in pairs if reason != _OPEN}

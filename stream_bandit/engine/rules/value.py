"""What each ad is worth to a policy, and the rule that unpriced ads fill only what paid ones leave."""

import numpy as np

from stream_bandit.columns.kernel import Array
from stream_bandit.engine.eligibility import Eligibility, contenders

_TYPICAL_RATE = 0.02  # Sets only the unit, where no ad is priced by the click.


def worth_of(click_price: Array, impression_price: Array) -> tuple[Array, Array]:
    """The worth of a click and of an impression, in a unit that makes the average click worth about 1."""
    paid = (click_price > 0) | (impression_price > 0)
    unit = 1.0
    if click_price.any():
        unit = click_price[click_price > 0].mean()
    elif paid.any():
        unit = impression_price[paid].mean() / _TYPICAL_RATE
    # Unpriced ads compete only with each other, for clicks.
    return np.where(paid, click_price / unit, 1.0), impression_price / unit


def paid_first(eligibility: Eligibility, paid: Array) -> Eligibility:
    """Narrow each request to its paid ads or, if none of them is eligible, to its unpriced ones."""
    allowed = np.concatenate([eligibility.allowed & paid, eligibility.allowed & ~paid])
    tiers = eligibility._replace(allowed=allowed, allowed_count=np.count_nonzero(allowed, axis=1))
    requests = np.arange(len(tiers.audience))
    _, _, eligible = contenders(tiers, requests, np.arange(len(paid), dtype=np.int32), 0)
    return tiers._replace(audience=tiers.audience + (eligible == 0) * len(eligibility.allowed))

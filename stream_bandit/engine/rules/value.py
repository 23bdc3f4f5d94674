"""What each ad is worth to a policy."""

import numpy as np

from stream_bandit.columns.kernel import Array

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

"""What a backtest estimates: the click rate and, where the log has prices, revenue."""

from abc import ABC, abstractmethod
from math import inf
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit.columns.kernel import Array


class Payoff(NamedTuple):
    """What a click and an impression each earn, with one value for each row or for each ad."""

    per_click: Array
    per_impression: Array

    def at(self, clicks: Array) -> Array:
        """Return what is earned with these clicks, which may be counts or rates."""
        earned: Array = clicks * self.per_click + self.per_impression
        return earned


class Measure(ABC):
    """Something to estimate, as a mean over impressions, and how to write it."""

    title: str
    total: str  # What the sum over impressions is called.
    unit: float  # That sum is divided by this before it is shown.
    more: str  # The verdict's words for a gain.
    less: str  # The verdict's words for a loss.
    most: float  # The largest possible value.

    @abstractmethod
    def of_rows(self, records: pa.RecordBatch) -> Payoff:
        """Return what each row's logged ad pays."""

    @abstractmethod
    def of_ads(self, click_micros: Array, impression_micros: Array) -> Payoff:
        """Return what ads with these prices pay."""

    @abstractmethod
    def format(self, value: float, sign: str = "") -> str:
        """Write a value for people. With a `sign` of "+", a positive value gets one too."""

    @abstractmethod
    def tick(self, value: float) -> str:
        """Write a round value for a chart's axis."""


class _ClickRate(Measure):
    title, total, unit, more, less, most = "click rate", "clicks", 1, "more clicks", "fewer clicks", 1

    def of_rows(self, records: pa.RecordBatch) -> Payoff:
        return Payoff(np.ones(len(records)), np.zeros(len(records)))

    def of_ads(self, click_micros: Array, impression_micros: Array) -> Payoff:
        return Payoff(np.ones(len(click_micros)), np.zeros(len(click_micros)))

    def format(self, value: float, sign: str = "") -> str:
        return f"{100 * value:{sign}.{3 if 0 < abs(value) < 0.001 else 2}f}%"

    def tick(self, value: float) -> str:
        return f"{100 * value:.4g}%"


class _Revenue(Measure):
    """Revenue in micros an impression. It is shown as eCPM: whole currency for a thousand impressions."""

    title, total, unit, more, less, most = "revenue per 1,000", "revenue", 1e6, "more revenue", "less revenue", inf

    def of_rows(self, records: pa.RecordBatch) -> Payoff:
        bid, pricing = records["bid_micros"].fill_null(0).to_numpy(), records["pricing"].fill_null("")
        cpc, cpm = (pc.equal(pricing, kind).to_numpy(zero_copy_only=False) for kind in ("cpc", "cpm"))
        return Payoff(bid * cpc * 1.0, bid * cpm / 1000)

    def of_ads(self, click_micros: Array, impression_micros: Array) -> Payoff:
        return Payoff(click_micros, impression_micros)

    def format(self, value: float, sign: str = "") -> str:
        return f"{value / 1000:{sign},.{4 if 0 < abs(value) < 100 else 2}f}"

    def tick(self, value: float) -> str:
        return f"{value / 1000:,.10g}"


CLICK_RATE, REVENUE = _ClickRate(), _Revenue()

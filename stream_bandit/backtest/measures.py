"""What a backtest estimates: the click rate and, where the log has prices, revenue."""

from abc import ABC, abstractmethod
from math import inf
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit.columns.kernel import Array


class Worth(NamedTuple):
    per_click: Array
    per_impression: Array

    def at(self, clicks: Array) -> Array:
        earned: Array = clicks * self.per_click + self.per_impression
        return earned


class Measure(ABC):
    """Its values are means over impressions."""

    title: str
    total: str  # what its sum is called
    unit: float  # of that sum, as it is shown
    more: str
    less: str
    most: float

    @abstractmethod
    def of_rows(self, records: pa.RecordBatch) -> Worth:
        """What each row's logged ad was worth."""

    @abstractmethod
    def of_ads(self, click_micros: Array, impression_micros: Array) -> Worth:
        """What ads with these prices are worth."""

    @abstractmethod
    def spell(self, value: float, sign: str = "") -> str: ...

    @abstractmethod
    def tick(self, value: float) -> str:
        """As `spell`, for a round number on an axis."""


class _ClickRate(Measure):
    title, total, unit, more, less, most = "click rate", "clicks", 1, "more clicks", "fewer clicks", 1

    def of_rows(self, records: pa.RecordBatch) -> Worth:
        return Worth(np.ones(len(records)), np.zeros(len(records)))

    def of_ads(self, click_micros: Array, impression_micros: Array) -> Worth:
        return Worth(np.ones(len(click_micros)), np.zeros(len(click_micros)))

    def spell(self, value: float, sign: str = "") -> str:
        return f"{100 * value:{sign}.{3 if 0 < abs(value) < 0.001 else 2}f}%"

    def tick(self, value: float) -> str:
        return f"{100 * value:.4g}%"


class _Revenue(Measure):
    """In micros an impression. It is shown as the trade does, in whole currency for a thousand."""

    title, total, unit, more, less, most = "revenue per 1,000", "revenue", 1e6, "more revenue", "less revenue", inf

    def of_rows(self, records: pa.RecordBatch) -> Worth:
        bid, pricing = records["bid_micros"].fill_null(0).to_numpy(), records["pricing"].fill_null("")
        cpc, cpm = (pc.equal(pricing, kind).to_numpy(zero_copy_only=False) for kind in ("cpc", "cpm"))
        return Worth(bid * cpc * 1.0, bid * cpm / 1000)

    def of_ads(self, click_micros: Array, impression_micros: Array) -> Worth:
        return Worth(click_micros, impression_micros)

    def spell(self, value: float, sign: str = "") -> str:
        return f"{value / 1000:{sign},.{4 if 0 < abs(value) < 100 else 2}f}"

    def tick(self, value: float) -> str:
        return f"{value / 1000:,.10g}"


CLICK_RATE, REVENUE = _ClickRate(), _Revenue()

"""One pass over a file's sorted rows, for all that must be known before the replay starts."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from stream_bandit.backtest.checks.arrivals import Arrivals
from stream_bandit.backtest.checks.flights import FlightFinder
from stream_bandit.backtest.log import NEVER, click_times
from stream_bandit.columns.hashing import keys_of
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.key_index import KeyIndex


class Bids:
    """A file has no catalog, so an ad's bid is its mean in the rows that have the ad's commonest pricing."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, defaultdict[str, Array]] = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))

    def __len__(self) -> int:
        return len(self._sums)

    def add(self, rows: pa.RecordBatch) -> None:
        if rows["bid_micros"].null_count == len(rows):
            return
        table = pa.Table.from_batches([rows.select(["ad_id", "pricing", "bid_micros"]).drop_null()])
        groups = table.group_by(["ad_id", "pricing"], use_threads=False)
        for group in groups.aggregate([("bid_micros", "count"), ("bid_micros", "mean")]).to_pylist():
            count = group["bid_micros_count"]
            self._sums[group["ad_id"]][group["pricing"]] += count, count * group["bid_micros_mean"]

    def of(self, ad_id: str) -> dict[str, Any]:
        """Return the ad's `pricing` and `bid_micros`, or nothing if it has no bid."""
        if ad_id not in self._sums:
            return {}
        pricing, (count, micros) = max(sorted(self._sums[ad_id].items()), key=lambda item: item[1][0])
        return {"pricing": pricing, "bid_micros": round(micros / count)}


class Survey:
    """Counts of the rows, with their ads' bids and flights and their clicks' delays."""

    def __init__(self, blocks: Iterable[pa.RecordBatch], most_rows: int, ad_ids: list[str], uniform: bool) -> None:
        self.bids, self.arrivals = Bids(), Arrivals(most_rows)
        self.flights = FlightFinder(len(ad_ids), has_propensities=not uniform)
        self.rows = self.clicks = self.start = self.end = 0
        self.weights = self.weighted_clicks = self.heaviest = 0.0
        self.has_users = self.has_weights = False
        self._click_runs, self._last_clicked = 0, -1
        ads = KeyIndex(keys_of(ad_ids))
        for block in blocks:
            time = block["time"].to_numpy()
            self.start, self.end = self.start if self.rows else int(time[0]), int(time[-1])
            self.rows += len(block)
            self.has_users |= block["user_id"].null_count < len(block)
            if "outcomes" in block.schema.names:
                self.clicks += block["outcomes"].flatten().true_count
            else:
                self._add(block, time, ads.find(keys_of(block["ad_id"])))
        counts = zip(ad_ids, self.flights.ads["count"].tolist(), strict=True)
        self.shown = Counter({ad_id: count for ad_id, count in counts if count})

    @property
    def is_sorted_by_click(self) -> bool:
        """Whether all clicked rows come before all others, or after them, and are too many for that to be chance."""
        return self._click_runs == 2 and min(self.clicks, self.rows - self.clicks) >= 10

    def _add(self, block: pa.RecordBatch, time: Array, ad: Array) -> None:
        click_time = click_times(block)
        weight = block["sample_weight"].to_numpy()
        clicked = click_time != NEVER
        self.clicks += int(np.count_nonzero(clicked))
        self.has_weights |= bool((weight != 1).any())
        self.weights += float(weight.sum())
        self.weighted_clicks += float(weight[clicked].sum())
        self.heaviest = max(self.heaviest, float(weight.max()))
        self._click_runs += int(clicked[0] != self._last_clicked) + int(np.count_nonzero(clicked[1:] != clicked[:-1]))
        self._last_clicked = int(clicked[-1])
        self.bids.add(block)
        self.arrivals.add(time, click_time)
        self.flights.add(ad, time, block["propensity"].to_numpy(zero_copy_only=False), weight)

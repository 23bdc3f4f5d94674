"""The prices in a file: what each row's ad was sold for, and the bid by which a candidate ranks that ad."""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit.backtest import cells
from stream_bandit.columns.kernel import Array
from stream_bandit.tables import Chunk

_MOST_MICROS = 9e15


def read_prices(chunk: Chunk, pricing_name: str, bid_name: str) -> dict[str, pa.Array]:
    """Both are null in a row with no bid."""
    if bid_name not in chunk.columns:
        return {"pricing": pa.nulls(len(chunk), pa.string()), "bid_micros": pa.nulls(len(chunk), pa.int64())}
    bids = np.nan_to_num(cells.numbers(chunk, bid_name))
    unusable = (bids < 0) | (bids > _MOST_MICROS) | (bids != bids.round())
    # 400.000 may be four hundred thousand.
    unusable |= (
        pc.match_substring_regex(cells.text(chunk, bid_name), r"^\d{1,3}\.\d{3}$")
        .fill_null(False)
        .to_numpy(zero_copy_only=False)
    )
    chunk.refuse(bid_name, unusable, "and must be whole micros in plain digits: 400000 for a price of 0.40.")
    pricing = pc.utf8_lower(pc.utf8_trim_whitespace(cells.text(chunk, pricing_name)))
    known = pc.is_in(pricing, pa.array(["cpc", "cpm"])).to_numpy(zero_copy_only=False)
    chunk.refuse(pricing_name, (bids > 0) & ~known, "and must be cpc or cpm in a row that has a bid.")
    return {
        "pricing": pc.if_else(bids > 0, pricing, None),
        "bid_micros": pa.array(bids.astype(np.int64), mask=bids == 0),
    }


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
        """As fields of an ad."""
        if ad_id not in self._sums:
            return {}
        pricing, (count, micros) = max(sorted(self._sums[ad_id].items()), key=lambda item: item[1][0])
        return {"pricing": pricing, "bid_micros": round(micros / count)}

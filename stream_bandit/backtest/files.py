"""A log from a file."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import NormalDist
from tempfile import TemporaryDirectory

import numpy as np

from stream_bandit.backtest.file_rows import RowReader
from stream_bandit.backtest.history import CatalogHistory
from stream_bandit.backtest.layout import AS_NAMED, Layout
from stream_bandit.backtest.log import ALL_TIME, Log, Period, Progress, no_progress, notes_of
from stream_bandit.backtest.spool import Spool
from stream_bandit.engine import parse_ad
from stream_bandit.errors import InvalidInput
from stream_bandit.tables import look_alikes, naming


def _looks_uneven(shown: Counter[str]) -> bool:
    """A chi-squared test at 1 in 10,000, by the cube-root approximation."""
    counts, freedom = np.array(list(shown.values())), max(1, len(shown) - 1)
    root = (((counts - counts.mean()) ** 2).sum() / counts.mean() / freedom) ** (1 / 3)
    return bool(root > NormalDist(1 - 2 / (9 * freedom), (2 / (9 * freedom)) ** 0.5).inv_cdf(1 - 1e-4))


@contextmanager
def open_file(
    path: Path, window_s: float, layout: Layout = AS_NAMED, period: Period = ALL_TIME, progress: Progress = no_progress
) -> Iterator[Log]:
    """Reads and checks the whole file first, so that a bad last row does not waste a long replay."""
    reader = RowReader(layout, round(window_s * 1000), period)
    with TemporaryDirectory(prefix="stream-bandit-") as folder:
        with naming(path):
            spool = Spool(Path(folder, "log"), reader.batches(path, progress))
            if not spool.rows:
                raise InvalidInput("it has no rows between --from and --to.")
            titles = [title.strip() for title in reader.outcome_titles]
            ad_ids = titles or sorted(reader.ads.union(reader.shown))
            if layout.propensities == "uniform" and 0 < len(reader.bids) < len(ad_ids):
                raise InvalidInput(
                    "only some of its ads have a bid. Policies show the others only when no paid ad is eligible, "
                    "so --uniform cannot be true of them. Add a propensity column, or remove the bids."
                )
            ads = (parse_ad({"ad_id": ad_id, **reader.bids.of(ad_id)}) for ad_id in ad_ids)
            catalog = CatalogHistory((-1, ad.ad_id, ad) for ad in ads)
        shown = Counter(dict.fromkeys(titles, spool.rows)) or reader.shown
        notes = [*notes_of(reader.notes), *look_alikes(ad_ids, "ads")]
        log = Log(path.name, spool.__iter__, spool.rows, catalog, shown, notes, priced=bool(reader.bids))
        log.timed, log.delayed, log.all_outcomes = reader.timed, reader.delayed, bool(titles)
        if layout.propensities == "uniform" and not reader.restricted and _looks_uneven(shown):
            log.doubt = "The log shows its ads too unevenly for --uniform to be true."
        yield log

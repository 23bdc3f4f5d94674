"""Makes a catalog for a file, which has none: its ads, with their bids and with when and where each could run."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from stream_bandit.backtest.checks.flights import Absence
from stream_bandit.backtest.log import CatalogHistory
from stream_bandit.backtest.reading import Flight, listed
from stream_bandit.backtest.sources.survey import Survey
from stream_bandit.engine import Ad, parse_ad

_WHEN = {"starts_at", "ends_at", "schedule"}
_USED = {"placements", "targeting", "targeting_not", "features", *_WHEN}


class FileCatalog:
    """A change to this catalog has the number of the first row that it applies to as its offset."""

    def __init__(self, ad_ids: list[str], survey: Survey, given: Sequence[Ad], infers_flights: bool) -> None:
        """`given` has the ads of the user's own file. A flight is inferred only for an ad that has none there."""
        self._ad_ids, self._survey = ad_ids, survey
        self._given = {ad.ad_id: ad.record() for ad in given}
        rules = {ad_id: {k: v for k, v in record.items() if k in _USED} for ad_id, record in self._given.items()}
        ads = [parse_ad({"ad_id": ad_id, **rules.get(ad_id, {}), **survey.bids.of(ad_id)}) for ad_id in ad_ids]
        absences = survey.flights.absences() if infers_flights else []
        self._absences: list[Absence] = [gap for gap in absences if not _WHEN & rules.get(ad_ids[gap.ad], {}).keys()]
        changes = [(-1, ad.ad_id, ad) for ad in ads]
        for ad, start, end in self._absences:
            changes.append((start, ad_ids[ad], ads[ad].model_copy(update={"active": False})))
            changes += [(end, ad_ids[ad], ads[ad])] * (end < survey.rows)
        changes.sort(key=lambda change: change[0])
        self.history = CatalogHistory(changes)
        self._offsets = np.unique([offset for offset, _, _ in changes])

    def with_offsets(self, blocks: Callable[[], Iterator[pa.RecordBatch]]) -> Iterator[pa.RecordBatch]:
        """Yield the blocks with each row's `catalog_offset`, if the catalog limits which ads were eligible."""
        done = 0
        for block in blocks():
            if self._absences or self._given:
                latest = np.searchsorted(self._offsets, np.arange(done, done + len(block)), "right") - 1
                block = block.append_column("catalog_offset", pa.array(self._offsets[latest] + 1))
            done += len(block)
            yield block

    def flights(self, timed: bool) -> list[Flight]:
        """Return the flights that were inferred."""
        ads, rows = self._survey.flights.ads, self._survey.rows
        pauses = Counter(ad for ad, start, end in self._absences if start and end < rows)
        first, last = (ads[f"{end}_time"] if timed else ads[end] + 1 for end in ("first", "last"))
        inferred = sorted({gap.ad for gap in self._absences if ads["count"][gap.ad]})
        return [Flight(self._ad_ids[ad], int(first[ad]), int(last[ad]), pauses[ad]) for ad in inferred]

    def notes(self) -> list[str]:
        """Return a sentence for each part of the user's file of ads that was not used."""
        if not self._given:
            return []
        fields = {name for record in self._given.values() for name in record} - _USED - {"ad_id", "name"}
        lists = {
            "Fields of --ads that are not used, since the log shows what came of them": fields,
            "Ads in --ads that the log never shows, and that are left out": self._given.keys() - set(self._ad_ids),
            "Ads in the log that --ads lacks, and that have no rules": set(self._ad_ids) - self._given.keys(),
        }
        return [f"{title}: {listed(sorted(names))}." for title, names in lists.items() if names]

    def targeted_keys(self) -> set[str]:
        """Return the context keys that the rules of the log's ads depend on."""
        records = [self._given[ad_id] for ad_id in self._ad_ids if ad_id in self._given]
        return {key for record in records for name in ("targeting", "targeting_not") for key in record.get(name, ())}

"""The catalog as it was at any offset."""

from bisect import bisect_left
from collections.abc import Iterable

from stream_bandit.engine.ad import Ad
from stream_bandit.engine.catalog import Catalog


class CatalogHistory:
    def __init__(self, changes: Iterable[tuple[int, str, Ad | None]]) -> None:
        """Each change has its offset, an ad's id, and the ad or, for a removal, None."""
        self._offsets: list[int] = []
        self._changes: list[tuple[str, Ad | None, Ad | None]] = []
        latest: dict[str, Ad | None] = {}
        for offset, ad_id, ad in changes:
            self._offsets.append(offset)
            self._changes.append((ad_id, latest.get(ad_id), ad))
            latest[ad_id] = ad
        self.ad_ids = list(latest)
        ads = [ad for _, _, ad in self._changes if ad and ad.has_rules]
        self.has_rules = bool(ads)
        self.has_limits = any(ad.daily_budget_micros or ad.total_budget_micros or ad.max_impressions for ad in ads)

    def move(self, catalog: Catalog, applied: int, offset: int) -> int:
        """Make a catalog that has had `applied` changes hold those before `offset`, and return their count.

        It may go back, since workers read a change at slightly different times.
        """
        wanted = bisect_left(self._offsets, offset)
        if wanted != applied:
            ads = {ad_id: after for ad_id, _, after in self._changes[applied:wanted]}
            ads |= {ad_id: before for ad_id, before, _ in reversed(self._changes[wanted:applied])}
            catalog.upsert([ad for ad in ads.values() if ad])
            catalog.remove([ad_id for ad_id, ad in ads.items() if not ad])
        return wanted

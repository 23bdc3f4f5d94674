"""The catalog as it was at any offset."""

from bisect import bisect_left
from collections.abc import Iterable

from stream_bandit.columns.hashing import keys_of
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.engine import Ad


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
        self.ad_index = KeyIndex(keys_of(self.ad_ids))  # From an ad's key to its place in `ad_ids`.
        ads = [ad for _, _, ad in self._changes if ad and ad.has_rules]
        self.has_rules = bool(ads)
        self.has_limits = any(ad.daily_budget_micros or ad.total_budget_micros or ad.max_impressions for ad in ads)

    def changes_to(self, applied: int, offset: int) -> tuple[dict[str, Ad | None], int]:
        """Return what takes a catalog that has had `applied` changes to those before `offset`, and their count.

        That may lead back, since workers read a change at slightly different times.
        """
        wanted = bisect_left(self._offsets, offset)
        ads = {ad_id: after for ad_id, _, after in self._changes[applied:wanted]}
        return ads | {ad_id: before for ad_id, before, _ in reversed(self._changes[wanted:applied])}, wanted

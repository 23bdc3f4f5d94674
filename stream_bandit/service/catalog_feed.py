"""Keeps the engine's catalog equal to the topic's."""

from typing import Any

from stream_bandit import limits
from stream_bandit.engine.ad import Ad, parse_ad
from stream_bandit.engine.catalog import Catalog
from stream_bandit.errors import InvalidInput
from stream_bandit.service.broker import Messages, Reader
from stream_bandit.service.feed import Feed
from stream_bandit.service.outbox import Outbox
from stream_bandit.wire import Codec, to_dicts


class CatalogFeed(Feed):
    """Every worker applies the topic. The owner of shard 0 also checkpoints it, and sets bad records aside."""

    def __init__(self, reader: Reader, catalog: Catalog, codec: Codec, outbox: Outbox, batch_size: int) -> None:
        super().__init__(reader, self._apply, batch_size)
        self._catalog, self._codec, self._outbox = catalog, codec, outbox
        self.applied = 0
        self.unsaved: dict[str, dict[str, Any] | None] | None = None  # None without shard 0

    def _apply(self, messages: Messages) -> None:
        changes: list[tuple[int, str, Ad | None]] = []
        decoded = self._codec.decode("ad", messages.values)
        records = dict(zip(decoded.rows.tolist(), to_dicts(decoded.records), strict=True))
        rejected = list(decoded.rejected)
        room = limits.MAX_ADS - len(self._catalog.ads)
        for row, value in enumerate(messages.values):
            if value is not None and row not in records:
                continue
            try:
                ad = None if value is None else parse_ad(records[row])
                ad_id = ad.ad_id if ad else _removed_id(messages.key(row))
                if ad and ad_id not in self._catalog.ads and (room := room - 1) < 0:
                    raise InvalidInput(f"the catalog is full: it holds at most {limits.MAX_ADS} ads")
                changes.append((int(messages.offsets[row]), ad_id, ad))
            except InvalidInput as error:
                rejected.append((row, str(error)))

        # On gaining shard 0 the feed goes back to what was saved, which the engine has already seen.
        latest = {ad_id: ad for offset, ad_id, ad in changes if offset >= self.applied}
        self._catalog.remove([ad_id for ad_id, ad in latest.items() if ad is None])
        self._catalog.upsert([ad for ad in latest.values() if ad is not None])
        self.applied = max(self.applied, int(messages.offsets[-1]) + 1)
        if self.unsaved is not None:
            self.unsaved.update({ad_id: ad.record() if ad else None for _, ad_id, ad in changes})
            self._outbox.set_aside("catalog", messages, rejected)


def _removed_id(key: bytes | None) -> str:
    try:
        return parse_ad({"ad_id": key or ""}).ad_id
    except InvalidInput as error:
        raise InvalidInput(f"a tombstone's key must be the ad's id as UTF-8 ({error})") from None

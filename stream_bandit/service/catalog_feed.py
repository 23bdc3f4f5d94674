"""Keeps the engine's catalog equal to the topic's."""

from typing import Any

from stream_bandit import limits
from stream_bandit.engine import Core
from stream_bandit.kafka.broker import Messages, Reader
from stream_bandit.kafka.feed import Feed
from stream_bandit.service.catalog_changes import Change, changes_in
from stream_bandit.service.outbox import Outbox
from stream_bandit.wire import Codec


class CatalogFeed(Feed):
    """Every worker applies the topic. The owner of shard 0 also checkpoints it, and sets bad records aside."""

    def __init__(self, reader: Reader, core: Core, codec: Codec, outbox: Outbox, batch_size: int) -> None:
        super().__init__(reader, self._apply, batch_size)
        self._core, self._codec, self._outbox = core, codec, outbox
        self.applied = 0
        self.unsaved: dict[str, dict[str, Any] | None] | None = None  # None without shard 0

    def _apply(self, messages: Messages) -> None:
        by_row, rejected = changes_in(messages, self._codec)
        self._refuse_overflow(by_row, rejected)
        changes = by_row.values()
        # On gaining shard 0 the feed goes back to what was saved, which the engine has already seen.
        latest = {ad_id: ad for offset, ad_id, ad in changes if offset >= self.applied}
        self._core.update_catalog(latest)
        self.applied = max(self.applied, int(messages.offsets[-1]) + 1)
        if self.unsaved is not None:
            self.unsaved.update({ad_id: ad.record() if ad else None for _, ad_id, ad in changes})
            self._outbox.set_aside("catalog", messages, rejected)

    def _refuse_overflow(self, changes: dict[int, Change], rejected: list[tuple[int, str]]) -> None:
        if len(self._core.metrics().ads) + len(changes) <= limits.MAX_ADS:
            return
        held = set(self._core.metrics().ads)
        for row, (_, ad_id, ad) in list(changes.items()):
            if ad is None:
                held.discard(ad_id)
            elif ad_id in held or len(held) < limits.MAX_ADS:
                held.add(ad_id)
            else:
                del changes[row]
                rejected.append((row, f"the catalog is full: it holds at most {limits.MAX_ADS} ads"))

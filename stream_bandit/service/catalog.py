"""Reads the catalog topic, and keeps the engine's ads equal to it. Commands and backtests read it the same way."""

from typing import Any, NamedTuple

from stream_bandit import limits
from stream_bandit.engine import Ad, Core, negation_in, parse_ad
from stream_bandit.errors import InvalidInput
from stream_bandit.kafka.broker import Messages, Reader
from stream_bandit.kafka.feed import Feed
from stream_bandit.logs import log
from stream_bandit.service.outbox import Outbox
from stream_bandit.wire import Codec, to_dicts


class AdChange(NamedTuple):
    offset: int
    ad_id: str
    ad: Ad | None  # None removes the ad.


def changes_in(messages: Messages, codec: Codec) -> tuple[dict[int, AdChange], list[tuple[int, str]]]:
    """Return the changes by row, in order, and the rows that cannot be used, with their causes."""
    decoded = codec.decode("ad", messages.values)
    records = dict(zip(decoded.rows.tolist(), to_dicts(decoded.records), strict=True))
    changes, rejected = {}, list(decoded.rejected)
    for row, (value, offset) in enumerate(zip(messages.values, messages.offsets.tolist(), strict=True)):
        try:
            if value is None:
                changes[row] = AdChange(offset, _removed_id(messages.key(row)), None)
            elif row in records:
                ad = parse_ad(records[row])
                changes[row] = AdChange(offset, ad.ad_id, ad)
        except InvalidInput as error:
            rejected.append((row, str(error)))
    return changes, rejected


def _removed_id(key: bytes | None) -> str:
    try:
        return parse_ad({"ad_id": key or ""}).ad_id
    except InvalidInput as error:
        raise InvalidInput(f"a tombstone's key must be the ad's id as UTF-8 ({error})") from None


class CatalogFeed(Feed):
    """Applies the topic to the engine. Only the owner of shard 0 also checkpoints it and sends its dead letters."""

    def __init__(self, reader: Reader, core: Core, codec: Codec, outbox: Outbox, batch_size: int) -> None:
        super().__init__(reader, self._apply, batch_size)
        self._core, self._codec, self._outbox = core, codec, outbox
        self.applied = 0  # The engine has every change before this offset.
        self.unsaved: dict[str, dict[str, Any] | None] | None = None  # This is None unless shard 0 is owned.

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
            self._outbox.send_dead_letters("catalog", messages, rejected)
            # Such an ad is kept, since an earlier release took it and it may be serving on its other values.
            if doubtful := [(ad.ad_id, cause) for ad in latest.values() if ad and (cause := negation_in(ad))]:
                log.warning("negation_in_ad", count=len(doubtful), ad_id=doubtful[0][0], cause=doubtful[0][1])

    def _refuse_overflow(self, changes: dict[int, AdChange], rejected: list[tuple[int, str]]) -> None:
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

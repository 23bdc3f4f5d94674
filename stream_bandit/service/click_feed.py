"""The feed of clicks."""

from stream_bandit.engine.batches import Clicks
from stream_bandit.engine.held import HeldEvents
from stream_bandit.service.event_feed import EventFeed
from stream_bandit.service.position import Position


class ClickFeed(EventFeed):
    """A repeat of a click is counted as a duplicate, so each shard also keeps which ones it has claimed."""

    role = "clicks"

    @property
    def held(self) -> HeldEvents:
        return self._bandit.join.held

    def _apply(self, events: Clicks, stamp: int) -> None:
        self._bandit.observe(events, stamp)

    def start(self, positions: dict[int, Position]) -> None:
        resume = {shard: position.clicks_resume for shard, position in positions.items()}
        self._journal.expect(resume, {shard: position.claimed for shard, position in positions.items()})
        super().start(positions)

    def record(self, positions: dict[int, Position]) -> list[int]:
        resume = super().record(positions)
        claims = self._journal.claims_from(resume)
        for shard, position in positions.items():
            position.claimed = claims["receipt"][claims["shard"] == shard]
        return resume

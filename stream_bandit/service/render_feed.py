"""Reads all renders once, for all of the worker's shards. A repeat changes nothing, so no claims are kept."""

from stream_bandit.engine.batches import Clicks
from stream_bandit.engine.held import HeldEvents
from stream_bandit.service.event_feed import EventFeed


class RenderFeed(EventFeed):
    role = "renders"

    @property
    def held(self) -> HeldEvents:
        return self._bandit.join.held_renders

    def _apply(self, events: Clicks, stamp: int) -> None:
        self._bandit.observe_renders(events, stamp)

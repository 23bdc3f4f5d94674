"""When to fit the policy again: as soon as the evidence has moved by about 2.5%, and no sooner."""

from dataclasses import dataclass
from typing import ClassVar

from stream_bandit.engine.event_time import BEFORE_TIME
from stream_bandit.engine.state import Scope, State
from stream_bandit.evidence import CLICKS, TRIES

_STEP = 40  # The evidence grows by one part in this many between fits.
_SHORTEST_RUN = 8
_LONGEST_RUN = 8192  # The most decisions from one fit, unless the catalog is large or one batch is longer.


@dataclass
class FitSchedule:
    scope: ClassVar[Scope] = "per_worker"

    window_ms: int
    version: int = 0  # The number of fits so far.
    tries: int = 0
    clicks: int = 0
    requests_since_change: int = 0
    requests_left: int = 0
    clicks_left: int = 0
    fitted_through: int = BEFORE_TIME

    def is_due(self, requests: int, watermark: int) -> bool:
        aged = abs(watermark - self.fitted_through) > self.window_ms // 32
        return requests > self.requests_left or self.clicks_left <= 0 or aged

    def begin(self, requests: int, ads: int, watermark: int) -> int:
        """Note a fit, and return how many decisions it should last."""
        # A new ad's first tries matter most, so runs are short after the catalog changes.
        run = min(max(self.tries // _STEP, _SHORTEST_RUN), 16 + self.requests_since_change // 2, _LONGEST_RUN)
        self.requests_left = max(requests, run, ads // 4)
        # A fit takes time in proportion to the catalog, so a large one waits for more clicks.
        self.clicks_left = 1 + max(self.clicks // _STEP, ads // 128)
        self.fitted_through = watermark
        self.version += 1
        return self.requests_left

    def count_requests(self, count: int) -> None:
        self.requests_left -= count
        self.requests_since_change += count

    def count_feedback(self, column: int, count: int) -> None:
        if column == TRIES:
            self.tries += count
        elif column == CLICKS:
            self.clicks += count
            self.clicks_left -= count

    def catalog_changed(self) -> None:
        self.requests_since_change = 0

    def evidence_changed(self) -> None:
        self.requests_left = 0

    def save(self, changes_only: bool) -> State:
        return {name: value for name, value in vars(self).items() if name != "window_ms"}

    def load(self, state: State) -> None:
        vars(self).update(state)

"""When to fit the policy again: as soon as the evidence has moved by about 1%, and no sooner."""

from dataclasses import dataclass

from stream_bandit.engine.clock import BEFORE_TIME

_LONGEST_RUN = 1024  # decisions from one fit, unless the catalog is large or one batch is longer


@dataclass
class FitSchedule:
    window_ms: int
    version: int = 0
    tries: int = 0
    clicks: int = 0
    requests_since_change: int = 0
    requests_left: int = 0
    clicks_left: int = 0
    fitted_through: int = BEFORE_TIME

    def is_due(self, requests: int, clicks_through: int) -> bool:
        aged = abs(clicks_through - self.fitted_through) > self.window_ms // 32
        return requests > self.requests_left or self.clicks_left <= 0 or aged

    def begin(self, requests: int, ads: int, clicks_through: int) -> int:
        """Note a fit, and return how many decisions it should last."""
        # A new ad's first tries matter most, so runs are short after the catalog changes.
        run = min(self.tries // 100, 16 + self.requests_since_change // 2, _LONGEST_RUN)
        self.requests_left = max(requests, run, ads // 8)
        self.clicks_left = 1 + self.clicks // 100
        self.fitted_through = clicks_through
        self.version += 1
        return self.requests_left

    def count_requests(self, count: int) -> None:
        self.requests_left -= count
        self.requests_since_change += count

    def count_tries(self, count: int) -> None:
        self.tries += count

    def count_clicks(self, count: int) -> None:
        self.clicks += count
        self.clicks_left -= count

    def catalog_changed(self) -> None:
        self.requests_since_change = 0

    def evidence_changed(self) -> None:
        self.requests_left = 0

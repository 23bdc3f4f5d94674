"""When to fit the policy again: as soon as the evidence has moved by about 2.5%, and no sooner."""

from dataclasses import dataclass

from stream_bandit.engine.clock import BEFORE_TIME

_STEP = 40  # the evidence grows by one part in this many between fits
_SHORTEST_RUN = 8
_LONGEST_RUN = 8192  # decisions from one fit, unless the catalog is large or one batch is longer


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
        run = min(max(self.tries // _STEP, _SHORTEST_RUN), 16 + self.requests_since_change // 2, _LONGEST_RUN)
        self.requests_left = max(requests, run, ads // 4)
        # A fit takes time in proportion to the catalog, so a large one waits for more news.
        self.clicks_left = 1 + max(self.clicks // _STEP, ads // 128)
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

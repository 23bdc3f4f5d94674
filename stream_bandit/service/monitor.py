"""What the worker says about itself: a periodic summary, and each outage once. Nothing per request."""

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np
import structlog

from stream_bandit.columns.kernel import Array
from stream_bandit.engine.batches import Choices, Reason
from stream_bandit.service.broker import Clock
from stream_bandit.settings import Settings

if TYPE_CHECKING:
    from stream_bandit.service.tenure import Tenure

log = structlog.get_logger()


class Monitor:
    def __init__(self, settings: Settings, clock: Clock) -> None:
        self._settings, self._clock = settings, clock
        self._summarised_at = self._checkpointed_at = clock.elapsed_ms()
        self._reasons = np.zeros(len(Reason), np.int64)
        self._slowest_ms = 0
        self._dead_letters: Counter[str] = Counter()
        self._failing: set[str] = set()

    def answered(self, choices: Choices, latency_ms: Array) -> None:
        self._reasons += np.bincount(choices.reason, minlength=len(Reason))
        self._slowest_ms = int(latency_ms.max(initial=self._slowest_ms))

    def dead_letter(self, headers: dict[str, str]) -> None:
        """Only a topic's first in each period is logged."""
        if not self._dead_letters[headers["topic"]]:
            log.warning("dead_letter", **headers)
        self._dead_letters[headers["topic"]] += 1

    def checkpointed(self) -> None:
        self._checkpointed_at = self._clock.elapsed_ms()
        self.working("database")

    def failing(self, part: str, cause: Exception | str) -> None:
        """`part` is "kafka", "database", "registry" or "partitions". The worker keeps trying."""
        if part not in self._failing:
            self._failing.add(part)
            log.error(f"{part}_unavailable", cause=str(cause))

    def working(self, part: str) -> None:
        if part in self._failing:
            self._failing.remove(part)
            log.info(f"{part}_recovered")

    def step(self, tenure: "Tenure | None") -> None:
        if self._clock.elapsed_ms() - self._summarised_at >= self._settings.summary_s * 1000:
            self.summarise(tenure)

    def summarise(self, tenure: "Tenure | None") -> None:
        now = self._clock.elapsed_ms()
        log.info(
            "summary",
            shards=sorted(tenure.epochs) if tenure else [],
            requests_per_s=round(int(self._reasons.sum()) * 1000 / max(1, now - self._summarised_at), 1),
            **{reason.name: int(self._reasons[reason]) for reason in Reason},
            slowest_ms=self._slowest_ms,
            dead_letters=self._dead_letters.total(),
            open_impressions=len(tenure.bandit.join.impressions) if tenure else 0,
            checkpoint_age_s=(now - self._checkpointed_at) / 1000,
        )
        self._summarised_at, self._slowest_ms = now, 0
        self._reasons[:] = 0
        self._dead_letters.clear()

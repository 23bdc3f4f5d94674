"""The failures that parts of the worker report themselves, and when each one counts as an alarm."""

from dataclasses import dataclass

from stream_bandit.logs import log
from stream_bandit.service.monitoring.alarms import Verdict

# A part that fails again within this time is in the same outage, so its alarm does not flap.
_SETTLE_MS = 1000


@dataclass(frozen=True)
class _Kind:
    alarm: str
    stops_serving: bool = False  # The worker is not ready while this lasts.
    normal_for_s: float = 0  # A shorter one happens in any rollout, and raises nothing.
    ends_after_s: float | None = None  # With no new failure for this long it is over, as there may be no next attempt.


KINDS = {
    "kafka": _Kind("kafka_unavailable", stops_serving=True),
    "database": _Kind("database_unavailable"),
    "registry": _Kind("registry_unavailable", stops_serving=True),
    "partitions": _Kind("partitions_unavailable", stops_serving=True),
    "rewind": _Kind("database_rewound"),
    "model_change": _Kind("model_change_lost", ends_after_s=3600),
    "recovery": _Kind("recovery_slow", normal_for_s=30),
    "rebuild": _Kind("rebuilding_state"),
    "decisions": _Kind("decisions_refused", stops_serving=True, ends_after_s=30),
    "replies": _Kind("replies_refused", ends_after_s=30),
    "reply_partition": _Kind("replies_misaddressed", ends_after_s=30),
    "dead-letters": _Kind("dead_letters_refused", ends_after_s=30),
    "forwards": _Kind("forwards_refused", ends_after_s=30),
}
# These also log an event of their own, such as kafka_unavailable and kafka_recovered.
_SERVICES = ("kafka", "database", "registry", "partitions")


@dataclass
class _Outage:
    cause: str
    began_at: int
    failed_at: int
    ended_at: int | None = None


class Outages:
    """Follows which parts are failing. Times are the clock's elapsed milliseconds."""

    def __init__(self) -> None:
        self.failing: frozenset[str] = frozenset()  # Replaced whole, because the probes read it from another thread.
        self._outages: dict[str, _Outage] = {}

    def begin(self, part: str, cause: str, now: int) -> None:
        earlier = self._outages.get(part)
        continues = earlier is not None and (part in self.failing or not KINDS[part].normal_for_s)
        self._outages[part] = _Outage(cause, earlier.began_at if earlier and continues else now, now)
        if part not in self.failing:
            self.failing |= {part}
            if part in _SERVICES:
                log.error(f"{part}_unavailable", cause=cause)

    def end(self, part: str, now: int) -> None:
        if part in self.failing:
            self.failing -= {part}
            self._outages[part].ended_at = now
            if part in _SERVICES:
                log.info(f"{part}_recovered")

    def verdicts(self, now: int) -> dict[str, Verdict]:
        """Say for each recent outage whether its alarm should be up, with the evidence to log."""
        verdicts: dict[str, Verdict] = {}
        for part, outage in list(self._outages.items()):
            kind = KINDS[part]
            if kind.ends_after_s is not None and now - outage.failed_at >= 1000 * kind.ends_after_s:
                self.end(part, now)
            is_over = outage.ended_at is not None and now - outage.ended_at >= _SETTLE_MS
            lasted_ms = (now if outage.ended_at is None else outage.ended_at) - outage.began_at
            verdicts[kind.alarm] = not is_over and lasted_ms >= 1000 * kind.normal_for_s, {"detail": outage.cause}
            if is_over:
                del self._outages[part]
        return verdicts

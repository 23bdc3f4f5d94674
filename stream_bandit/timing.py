"""Clocks, and two helpers for loops that must not block: one spaces out an action, and one runs it elsewhere."""

import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, Generic, Protocol, TypeVar

_Result = TypeVar("_Result")


class Clock(Protocol):
    def now_ms(self) -> int:
        """Return the wall time, to compare with timestamps."""

    def elapsed_ms(self) -> int:
        """Return a time that never jumps, to measure intervals."""


class SystemClock:
    def now_ms(self) -> int:
        return time.time_ns() // 1_000_000

    def elapsed_ms(self) -> int:
        return time.monotonic_ns() // 1_000_000


class Throttle:
    """Allows an action, such as a log line, at most once a period. Times may be in any one unit."""

    def __init__(self, period: float) -> None:
        self._period, self._next_at = period, 0.0

    def allows(self, now: float) -> bool:
        """Return whether the action may happen now. If so, the next period starts."""
        if now < self._next_at:
            return False
        self._next_at = now + self._period
        return True


class BackgroundCall(Generic[_Result]):
    """Runs one call at a time on an executor, for a loop that collects the result on a later turn."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._future: Future[_Result] | None = None

    @property
    def is_idle(self) -> bool:
        return self._future is None

    @property
    def is_done(self) -> bool:
        return self._future is not None and self._future.done()

    def start(self, function: Callable[..., _Result], *arguments: Any) -> None:
        """Start a call. The result of an earlier call that was not collected is dropped."""
        self._future = self._executor.submit(function, *arguments)

    def discard(self) -> None:
        """Stop waiting for the call. It runs on, and its result is dropped."""
        self._future = None

    def collect(self, timeout_s: float | None = None) -> _Result:
        """Wait for the call, and return or raise what it did. If the wait times out, the call stays uncollected."""
        assert self._future is not None
        self._future.exception(timeout_s)
        future, self._future = self._future, None
        return future.result()

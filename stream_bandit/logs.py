"""Writes log events to standard error: as JSON lines, or as aligned text on a terminal."""

import logging
import sys
import time

import structlog
from structlog.typing import EventDict, Processor

from stream_bandit.timing import Throttle

log = structlog.get_logger()

_BETWEEN_FAILURES_S = 30


def configure(level: str = "info", form: str = "auto") -> None:
    on_terminal = sys.stderr.isatty()
    render: list[Processor]
    if form == "console" or (form == "auto" and on_terminal):
        # Values are quoted, so that an ad's id cannot drive the terminal; tracebacks show no local variables.
        plain = structlog.dev.plain_traceback
        render = [structlog.dev.ConsoleRenderer(colors=on_terminal, repr_native_str=True, exception_formatter=plain)]
    else:
        render = [structlog.processors.format_exc_info, _heading_first, structlog.processors.JSONRenderer()]
    structlog.configure(
        processors=[structlog.processors.add_log_level, structlog.processors.TimeStamper("iso"), *render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: structlog.WriteLogger(sys.stderr),
    )
    logging.lastResort = _LibraryLog(logging.WARNING)


def _heading_first(_logger: object, _method: str, event: EventDict) -> EventDict:
    return {**{name: event[name] for name in ("timestamp", "level", "event")}, **event}


class _LibraryLog(logging.Handler):
    """Makes one event of what a library logs. SQLAlchemy would print a traceback when Postgres goes away."""

    def emit(self, record: logging.LogRecord) -> None:
        log.warning("library", logger=record.name, message=record.getMessage())


class LibrdkafkaLog:
    """Stands in for the `logging.Logger` that confluent-kafka writes librdkafka's messages to."""

    def __init__(self) -> None:
        self._failure_throttle = Throttle(_BETWEEN_FAILURES_S)

    def log(self, level: int, _template: str, facility: str, client: str, message: str) -> None:
        if facility == "CONFWARN" and "will be ignored by this" in message:
            level = logging.DEBUG  # The user's properties go to consumers and producers alike.
        elif facility in ("FAIL", "REQTMOUT") and not self._failure_throttle.allows(time.monotonic()):
            level = logging.DEBUG  # While a broker is down, every client fails or times out many times a second.
        log.log(level, "librdkafka", facility=facility, client=client, message=message)

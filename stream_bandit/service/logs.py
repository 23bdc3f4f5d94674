"""Where log events go: JSON lines on standard error, or aligned text on a terminal."""

import logging
import sys

import structlog
from structlog.typing import EventDict, Processor

log = structlog.get_logger()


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


def _heading_first(_logger: object, _method: str, event: EventDict) -> EventDict:
    return {**{name: event[name] for name in ("timestamp", "level", "event")}, **event}


class LibrdkafkaLog:
    """Stands in for the `logging.Logger` that confluent-kafka writes librdkafka's messages to."""

    def log(self, level: int, _template: str, facility: str, client: str, message: str) -> None:
        if facility == "CONFWARN" and "will be ignored by this" in message:
            level = logging.DEBUG  # The user's properties go to consumers and producers alike.
        log.log(level, "librdkafka", facility=facility, client=client, message=message)

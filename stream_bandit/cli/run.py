"""`stream-bandit run`."""

from stream_bandit.cli.output import stop_on_signal
from stream_bandit.cli.settings import EVERYTHING, with_settings
from stream_bandit.service.run import serve
from stream_bandit.settings import Settings


@with_settings(*EVERYTHING)
def run(settings: Settings) -> None:
    """Answer requests, and learn from clicks.

    SIGTERM or Ctrl-C stops it cleanly. Start more workers with the same settings to share the load.

    Example: stream-bandit run --brokers localhost:9092 --database postgresql://localhost/ads
    """
    settings.require("brokers", "database")
    serve(settings, stop_on_signal())

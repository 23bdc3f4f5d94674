"""Times as people type and read them."""

import re
from datetime import UTC, datetime, timedelta

from stream_bandit.errors import InvalidInput

TIME_HELP = "An ISO 8601 time (UTC unless it has an offset), or how long ago: 90s, 15m, 2h, 1d."
_UNIT_MS = {"s": 1_000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}


def iso_time(epoch_ms: int) -> str:
    moment = datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=epoch_ms)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def time_ago(text: str, now_ms: int) -> int | None:
    """None unless the text is a span, such as 15m."""
    ago = re.fullmatch(r"(\d{1,9}) ?([smhd])( ago)?", text.strip())
    return now_ms - int(ago[1]) * _UNIT_MS[ago[2]] if ago else None


def past_time(text: str, now_ms: int) -> int:
    if (ago := time_ago(text, now_ms)) is not None:
        return ago
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise InvalidInput(f"{text!r} is not a time. Write 2025-07-01T09:30:00Z, or 15m for so long ago.") from None
    epoch_ms = round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)
    if epoch_ms > now_ms:
        raise InvalidInput(f"{text} is in the future: it is now {iso_time(now_ms)}. A time with no offset is UTC.")
    return epoch_ms

"""Pick ads in real time, and learn from clicks that arrive late."""

from stream_bandit.engine import Decisions, Engine
from stream_bandit.errors import InvalidInput, StreamBanditError

__all__ = ["Decisions", "Engine", "InvalidInput", "StreamBanditError"]

"""Pick ads in real time, and learn from clicks that arrive late."""

from stream_bandit.engine import Decisions, Engine
from stream_bandit.errors import InvalidInput, StreamBanditError
from stream_bandit.wire import decode, encode

__all__ = ["Decisions", "Engine", "InvalidInput", "StreamBanditError", "decode", "encode"]

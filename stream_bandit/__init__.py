"""Pick ads in real time, and learn from clicks that arrive late."""

from stream_bandit.engine import Decisions, Engine
from stream_bandit.errors import InvalidInput, PolicyError, StreamBanditError
from stream_bandit.policies import Policy
from stream_bandit.policy_checks import check_policy
from stream_bandit.wire import decode, encode

__all__ = [
    "Decisions",
    "Engine",
    "InvalidInput",
    "Policy",
    "PolicyError",
    "StreamBanditError",
    "check_policy",
    "decode",
    "encode",
]

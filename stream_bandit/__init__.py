"""Pick ads in real time, and learn from clicks that arrive late."""

from typing import TYPE_CHECKING, Any

from stream_bandit.engine import Decisions, Prediction
from stream_bandit.errors import InvalidInput, PolicyError, StreamBanditError
from stream_bandit.library import Engine
from stream_bandit.policies import Policy
from stream_bandit.policy_checks import check_policy
from stream_bandit.wire import decode, encode

if TYPE_CHECKING:
    from stream_bandit.backtest import run_backtest

__all__ = [
    "Decisions",
    "Engine",
    "InvalidInput",
    "Policy",
    "PolicyError",
    "Prediction",
    "StreamBanditError",
    "check_policy",
    "decode",
    "encode",
    "run_backtest",
]


def __getattr__(name: str) -> Any:
    """Import backtests only when they are used, so that a program that only serves starts sooner."""
    if name != "run_backtest":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from stream_bandit.backtest import run_backtest

    return run_backtest

"""Estimates what other policies would have earned on logged traffic."""

from stream_bandit.backtest.api import open_history, run_backtest
from stream_bandit.backtest.log import Log
from stream_bandit.backtest.replay.candidate import load_contenders
from stream_bandit.backtest.replay.engine import evidence_from
from stream_bandit.backtest.replay.export import export
from stream_bandit.backtest.report.result import Result
from stream_bandit.backtest.run import evaluate
from stream_bandit.backtest.sources.parts import files_in
from stream_bandit.backtest.sources.topics import open_topics

__all__ = [
    "Log",
    "Result",
    "evaluate",
    "evidence_from",
    "export",
    "files_in",
    "load_contenders",
    "open_history",
    "open_topics",
    "run_backtest",
]

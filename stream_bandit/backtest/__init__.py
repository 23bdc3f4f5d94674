"""Estimates what other policies would have earned on logged traffic."""

from stream_bandit.backtest.export import export
from stream_bandit.backtest.files import open_file
from stream_bandit.backtest.layout import Layout
from stream_bandit.backtest.log import Log, Period
from stream_bandit.backtest.report import html_report
from stream_bandit.backtest.result import Result
from stream_bandit.backtest.run import evaluate
from stream_bandit.backtest.topics import open_topics
from stream_bandit.backtest.warm_start import evidence_from

__all__ = [
    "Layout",
    "Log",
    "Period",
    "Result",
    "evaluate",
    "evidence_from",
    "export",
    "html_report",
    "open_file",
    "open_topics",
]

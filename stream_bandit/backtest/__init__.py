"""Estimates what other policies would have earned on logged traffic."""

from stream_bandit.backtest.log import Log, Period
from stream_bandit.backtest.replay.engine import evidence_from
from stream_bandit.backtest.replay.export import export
from stream_bandit.backtest.report.html import html_report
from stream_bandit.backtest.report.result import Result
from stream_bandit.backtest.run import evaluate
from stream_bandit.backtest.sources.file import Layout, open_file
from stream_bandit.backtest.sources.topics import open_topics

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

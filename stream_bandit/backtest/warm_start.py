"""Learns a first model from a log."""

import numpy as np

from stream_bandit.backtest.learner import Learner
from stream_bandit.backtest.log import Log, Progress, no_progress
from stream_bandit.backtest.spool import BLOCK_ROWS
from stream_bandit.backtest.steps import NEVER, steps_of
from stream_bandit.columns.kernel import Arrays
from stream_bandit.engine import Options
from stream_bandit.evidence.ledger import is_record


def evidence_from(log: Log, options: Options, progress: Progress = no_progress) -> Arrays:
    """What an engine would know had it served the log. Another system's traffic stays out of counts and budgets."""
    learner, done = Learner(log, options), 0
    even = 1 / len(log.catalog.ad_ids)
    for step in steps_of(log, BLOCK_ROWS):
        choices, rows = learner.reach(step), np.arange(len(step))
        propensity = np.nan_to_num(step.propensity, nan=even)
        if step.outcomes is None:
            learner.show(step, choices, rows, step.ad, propensity, step.click_time)
        else:
            keys = step.requests.key
            for ad, clicked in enumerate(step.outcomes.T):
                step.requests.key = keys + np.uint64(ad)
                click_time = np.where(clicked, step.requests.time, NEVER)
                learner.show(step, choices, rows, np.full(len(step), ad), np.ones(len(step)), click_time)
        done += len(step)
        last = int(step.requests.time[-1])
        progress("Learning", done, log.rows)
    learner.wait_until(last + round(learner.core.options().window_s * 1000))
    return {name: sums for name, sums in learner.core.checkpoint().evidence.items() if not is_record(name)}

"""Learns a first model from a log."""

import numpy as np

from stream_bandit.backtest.learner import Learner
from stream_bandit.backtest.log import Log, Progress, no_progress
from stream_bandit.backtest.spool import BLOCK_ROWS
from stream_bandit.backtest.steps import NEVER, steps_of
from stream_bandit.columns.kernel import Arrays
from stream_bandit.engine.bandit import Options
from stream_bandit.evidence.ledger import is_record


def evidence_from(log: Log, options: Options, progress: Progress = no_progress) -> Arrays:
    """What an engine would know had it served the log. Another system's traffic stays out of counts and budgets."""
    learner, done = Learner(log, options), 0
    bandit, even = learner.bandit, 1 / len(log.catalog.ad_ids)
    for step in steps_of(log, BLOCK_ROWS):
        learner.reach(step)
        features, rows = bandit.encoder.encode(step.requests), np.arange(len(step))
        propensity = np.nan_to_num(step.propensity, nan=even)
        if step.outcomes is None:
            learner.show(step, features, rows, step.ad, propensity, step.click_time)
        else:
            keys = step.requests.key
            for ad, clicked in enumerate(step.outcomes.T):
                step.requests.key = keys + np.uint64(ad)
                click_time = np.where(clicked, step.requests.time, NEVER)
                learner.show(step, features, rows, np.full(len(step), ad), np.ones(len(step)), click_time)
        done += len(step)
        last = int(step.requests.time[-1])
        progress("Learning", done, log.rows)
    learner.wait_until(last + bandit.join.window.ms)
    bandit.settle()
    return {name: sums for name, sums in bandit.ledger.contents().items() if not is_record(name)}

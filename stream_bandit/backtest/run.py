"""One pass over a log, for any number of policies."""

from collections.abc import Sequence

import numpy as np

from stream_bandit.backtest.candidate import Candidate, Play
from stream_bandit.backtest.curves import Curves
from stream_bandit.backtest.estimators import Moments, Replay
from stream_bandit.backtest.log import Log, Progress, no_progress
from stream_bandit.backtest.result import Finding, Result
from stream_bandit.backtest.reward_model import RewardModel
from stream_bandit.backtest.steps import NEVER, Step, steps_of
from stream_bandit.backtest.verdict import BASELINE, verdict, warnings_for
from stream_bandit.engine.bandit import Options


def _baseline_play(step: Step) -> Play:
    if step.outcomes is None:
        reward, ad = (step.click_time != NEVER) * 1.0, step.ad
    else:
        reward, ad = step.outcomes.mean(axis=1), step.serial % step.outcomes.shape[1]
    return Play(np.ones(len(step)), reward, reward, ad)


def _finding(log: Log, candidate: Candidate, moments: Moments, at: int, replay: Replay) -> Finding:
    if candidate.only_ad and not log.shown[candidate.only_ad]:
        return Finding(candidate.name, warnings=["The log never shows this ad, so it cannot support an estimate."])
    if not moments.ess(at):
        return Finding(candidate.name, warnings=["No row matches its choices, so the log cannot support an estimate."])
    estimates = {"ips": moments.ips(at), "snips": moments.snips(at), "dr": moments.dr(at), "replay": replay.estimate()}
    difference = moments.difference(at, BASELINE)
    return Finding(candidate.name, moments.ess(at), replay.largest, estimates, difference, warnings_for(moments, at))


def evaluate(log: Log, policies: Sequence[str], options: Options, progress: Progress = no_progress) -> Result:
    """Each policy starts knowing nothing. Its figures depend on the log and the seed, not on the other policies."""
    candidates = [Candidate(name, log, options) for name in policies]
    replays = [Replay(candidate.rng.spawn(1)[0]) for candidate in candidates]
    moments, curves = Moments(1 + len(candidates)), Curves(log, 1 + len(candidates))
    model = RewardModel(len(log.catalog.ad_ids))
    for step in steps_of(log):
        prediction = model.predict()
        plays = [_baseline_play(step), *(candidate.play(step, *prediction) for candidate in candidates)]
        model.add(step.ad, step.click_time != NEVER)
        moments.add(plays)
        curves.add(step, plays)
        for replay, play in zip(replays, plays[1:], strict=True):
            replay.add(play)
        progress("Replaying", moments.rows, log.rows)

    findings = [_finding(log, candidate, moments, at + 1, replays[at]) for at, candidate in enumerate(candidates)]
    notes = list(log.notes)
    if ineligible := min((candidate.ineligible for candidate in candidates), default=0):
        notes.append(f"Rows whose ad was not among the eligible ones, and so has no weight: {ineligible:,}.")
    if log.catalog.has_bids:
        notes.append("Some ads have bids, so policies aim at revenue. These estimates count only clicks.")
    if log.doubt:
        for finding in findings:
            finding.warnings.append(log.doubt)
    baseline = "even rotation" if log.all_outcomes else "the logging policy"
    rate = moments.snips(BASELINE) if log.rows else None
    return Result(log, baseline, rate, findings, verdict(moments, findings, baseline), notes, curves)

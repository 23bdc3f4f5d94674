"""Runs a backtest: one pass over a log, for any number of policies.

sources/ --> Log --> replay/ --> WeightedRows --> estimators --> report/
"""

from collections.abc import Sequence

import numpy as np

from stream_bandit.backtest.estimators import Moments, ReplayEstimator, WeightedRows
from stream_bandit.backtest.log import Log, Progress, no_progress
from stream_bandit.backtest.measures import CLICK_RATE, REVENUE, Measure, Payoff
from stream_bandit.backtest.replay.candidate import Candidate
from stream_bandit.backtest.replay.imputation import RewardModel
from stream_bandit.backtest.replay.steps import Step, steps_of
from stream_bandit.backtest.report.curves import Curves
from stream_bandit.backtest.report.result import BASELINE, Finding, Result, no_estimates, verdict, warnings_for
from stream_bandit.engine import Options

_LIMITS_NOTE = (
    "Budgets and impression limits are taken as they really filled. A policy that shows a limited ad more would "
    "use it up sooner, and earn less than is estimated."
)


def _baseline_rows(step: Step, payoffs: dict[Measure, Payoff]) -> WeightedRows:
    """Return the rows as the logging policy saw them or, for a table of every ad's outcome, as even rotation would."""
    if step.outcomes is None:
        clicks, ad = step.clicked * 1.0, step.ad
    else:
        clicks, ad = step.outcomes.mean(axis=1), step.serial % step.outcomes.shape[1]
    return WeightedRows(
        np.ones(len(step)), clicks, {measure: payoff.at(clicks) for measure, payoff in payoffs.items()}, ad
    )


def _finding(log: Log, candidate: Candidate, sums: list[Moments], at: int, sampler: ReplayEstimator) -> Finding:
    finding = Finding(candidate.name, {moments.measure: no_estimates(moments.measure) for moments in sums})
    if not log.rows:
        return finding
    if candidate.only_ad and not log.shown[candidate.only_ad]:
        finding.warnings = ["The log never shows this ad, so it cannot support an estimate."]
    elif not sums[0].ess(at):
        finding.warnings = ["No row matches its choices, so the log cannot support an estimate."]
    else:
        finding.ess, finding.largest_weight = sums[0].ess(at), sampler.largest
        finding.warnings = warnings_for(sums[0], at)
        finding.estimates[CLICK_RATE]["replay"] = sampler.estimate()
        for moments in sums:
            finding.estimates[moments.measure].update(
                ips=moments.ips(at),
                snips=moments.snips(at),
                dr=moments.dr(at),
                difference=moments.difference(at, BASELINE),
            )
    if log.warning:
        finding.warnings.append(log.warning)
    return finding


def evaluate(log: Log, policies: Sequence[str], options: Options, progress: Progress = no_progress) -> Result:
    """Estimate what each policy would have earned on the log.

    Each policy starts knowing nothing. Its figures depend on the log and the seed, and not on the other policies.
    """
    # The first measure is the one that policies maximise, so the verdict is about it.
    measures = [REVENUE, CLICK_RATE] if log.priced else [CLICK_RATE]
    candidates = [Candidate(name, log, options) for name in policies]
    samplers = [ReplayEstimator(candidate.rng.spawn(1)[0]) for candidate in candidates]
    sums = [Moments(measure, 1 + len(candidates)) for measure in measures]
    curves, model = Curves(log, measures, 1 + len(candidates)), RewardModel(len(log.catalog.ad_ids))
    for step in steps_of(log):
        rates, payoffs = model.predict(), {measure: measure.of_rows(step.records) for measure in measures}
        weighted = [
            _baseline_rows(step, payoffs),
            *(candidate.weigh(step, payoffs, *rates) for candidate in candidates),
        ]
        model.add(step.ad, step.clicked)
        for moments in sums:
            moments.add(weighted, payoffs[moments.measure])
        curves.add(step, weighted, payoffs)
        for sampler, rows in zip(samplers, weighted[1:], strict=True):
            sampler.add(rows)
        progress("Replaying", sums[0].rows, log.rows)

    findings = [_finding(log, candidate, sums, at + 1, samplers[at]) for at, candidate in enumerate(candidates)]
    notes = list(log.notes)
    if ineligible := min((candidate.ineligible for candidate in candidates), default=0):
        notes.append(f"Rows whose ad was not among the eligible ones, and so has no weight: {ineligible:,}.")
    if log.catalog.has_limits:
        notes.append(_LIMITS_NOTE)
    baseline = "even rotation" if log.all_outcomes else "the logging policy"
    earned = {moments.measure: moments.snips(BASELINE) if log.rows else None for moments in sums}
    return Result(log, baseline, earned, findings, verdict(sums[0], findings, baseline), notes, curves)

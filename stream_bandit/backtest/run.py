"""Runs a backtest: one pass over a log, for any number of policies.

sources/ --> Log --> replay/ --> WeightedRows --> estimators, checks/ --> verdict --> report/
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stream_bandit import limits
from stream_bandit.backtest.checks.propensities import PropensityCheck, most_shown
from stream_bandit.backtest.checks.strata import Imbalance, Membership, Strata
from stream_bandit.backtest.estimators import BASELINE, Estimator, ReplayEstimator, Totals, WeightedRows
from stream_bandit.backtest.log import Log, Progress, no_progress
from stream_bandit.backtest.measures import CLICK_RATE, REVENUE, Measure, Payoff
from stream_bandit.backtest.replay.candidate import Candidate, Contenders
from stream_bandit.backtest.replay.eligibility import Eligibility
from stream_bandit.backtest.replay.imputation import RewardModel
from stream_bandit.backtest.replay.logged import ColumnCandidate, baseline_rows
from stream_bandit.backtest.replay.steps import Step, steps_of
from stream_bandit.backtest.report.curves import Curves
from stream_bandit.backtest.report.finding import Finding, Segment, no_estimates
from stream_bandit.backtest.report.result import Result
from stream_bandit.backtest.segments import Segmenter
from stream_bandit.backtest.verdict import (
    critical_values,
    judge,
    segments_verdict,
    verdict,
    warnings_for,
    winners_among,
)
from stream_bandit.columns.kernel import Array
from stream_bandit.engine import Options

_LIMITS_NOTE = (
    "Budgets and impression limits are taken as they really filled. A policy that shows a limited ad more would "
    "use it up sooner, and earn less than is estimated."
)
_COLUMN_NOTE = (
    "A column: policy is judged fairly only if its model was not trained on these rows. The log cannot show that."
)
_IGNORED_NOTE = (
    "Propensities were not checked within the ignored columns. If the ad shown depended on any of them, name those "
    "with --context."
)
_NOTHING_EARNED = "Nothing was earned on these rows, so no policy can do better or worse. Check the click column."
_STICKY = (
    "Users keep the same ad from one row to the next, so a policy that learns would be rewarded for finding the "
    "users who click. Keep only each user's first row, or try a fixed or column: policy."
)
_USER_BUCKETS, _USER_BUCKETS_IN_SEGMENTS = 4096, 256


class _Doubts(NamedTuple):
    """The reasons for distrust that hold in every segment too."""

    flaws: list[str]
    warnings: dict[str, str]  # By the candidate's name.
    unsupported: set[str]  # The candidates that can have no estimate.


def _doubts(log: Log, candidates: Mapping[str, Candidate | ColumnCandidate], check: PropensityCheck | None) -> _Doubts:
    unsupported = {name for name, own in candidates.items() if own.only_ad and not log.shown[own.only_ad]}
    warnings = dict.fromkeys(unsupported, "The log never shows this ad, so it cannot support an estimate.")
    if check and check.users_keep_their_ads():
        warnings |= {name: _STICKY for name, own in candidates.items() if own.learns}
    # Ads differ in how often they render, so a log of rendered ads need not match its propensities.
    flaws = check.flaws() if check and not log.settings.get("renders") else []
    return _Doubts(log.flaws + flaws, warnings, unsupported)


class _Comparison:
    """The sums for comparing the candidates with the baseline, on the whole log or in each of its segments."""

    def __init__(self, log: Log, measures: list[Measure], names: list[str], strata: Strata, groups: int) -> None:
        self._log, self._names = log, names
        buckets = (_USER_BUCKETS if groups == 1 else _USER_BUCKETS_IN_SEGMENTS) if log.clustered else 0
        self.totals = [Totals(measure, 1 + len(names), groups, buckets) for measure in measures]
        self._imbalance = Imbalance(strata, 1 + len(names), groups)

    def add(
        self,
        step: Step,
        members: Membership,
        weighted: list[WeightedRows],
        payoffs: Mapping[Measure, Payoff],
        group: Array | None = None,
    ) -> None:
        for totals in self.totals:
            totals.add(weighted, payoffs[totals.measure], group, step.user)
        self._imbalance.add(members, weighted, payoffs[self.totals[0].measure], group)

    def findings(self, group: int, z: float, doubts: _Doubts) -> list[Finding]:
        """Return a finding for each candidate."""
        estimators = [Estimator(totals, group) for totals in self.totals]
        main, reading, findings = estimators[0], self._log.reading, []
        lowest, highest = self._imbalance.bounds(group)
        for at, name in enumerate(self._names, 1):
            finding = Finding(name, {own.measure: no_estimates(own.measure) for own in estimators}, flaws=doubts.flaws)
            findings.append(finding)
            if not main.rows:
                continue
            if name in doubts.unsupported or not main.ess(at):
                cause = doubts.warnings.get(name, "No row matches its choices, so the log cannot support an estimate.")
                finding.own_warnings = [cause]
                continue
            finding.ess, finding.own_warnings = main.ess(at), warnings_for(main, at, name)
            if name in doubts.warnings:
                finding.own_warnings.append(doubts.warnings[name])
            if not main.snips(BASELINE).value and not doubts.flaws:
                finding.own_warnings.append(_NOTHING_EARNED)
            finding.ms_per_row = ((reading.end or 0) - (reading.start or 0)) / main.rows
            for own in estimators:
                finding.estimates[own.measure].update(
                    ips=own.ips(at), snips=own.snips(at), dr=own.dr(at), difference=own.difference(at, BASELINE)
                )
            judge(finding, main, at, z, (float(lowest[at]), float(highest[at])))
        return findings


def _segments(comparison: _Comparison, segmenter: Segmenter, z: float, doubts: _Doubts) -> list[Segment]:
    segmenter.refuse_unknown_names()
    segments = []
    for number, keys in enumerate(segmenter.keys):
        estimator = Estimator(comparison.totals[0], number)
        findings = comparison.findings(number, z, doubts)
        for finding in findings:
            finding.ms_per_row = 0  # A segment such as a past day never gains rows.
        winners = [finding.policy for finding in winners_among(findings, estimator, z)]
        segments.append(Segment(keys, estimator.rows, estimator.snips(BASELINE), findings, winners))
    return sorted(segments, key=lambda segment: [(value is None, value or "") for value in segment.keys.values()])


def evaluate(
    log: Log, policies: Contenders, options: Options, by: Sequence[str] = (), progress: Progress = no_progress
) -> Result:
    """Estimate what each policy would have earned on the log, and in each segment of it that `by` gives.

    Each policy starts knowing nothing. Its estimates depend on the log and the seed, and not on the other policies.
    """
    options = options.model_copy(update=log.settings)
    # The first measure is the one that policies maximise, so the verdict is about it.
    measures: list[Measure] = [REVENUE, CLICK_RATE] if log.priced else [CLICK_RATE]
    names = list(policies)
    candidates = [
        ColumnCandidate(own, options.seed or 0) if isinstance(own, str) else Candidate(own, log, options)
        for own in policies.values()
    ]
    samplers = [ReplayEstimator(candidate.rng.spawn(1)[0]) for candidate in candidates]
    strata, checked_ads = Strata(log), most_shown(log)
    eligibility, check = Eligibility(log, options, checked_ads), PropensityCheck(log, strata, checked_ads)
    whole, segmenter = _Comparison(log, measures, names, strata, 1), Segmenter(log, by, options.timezone)
    parts = _Comparison(log, measures, names, strata, limits.MAX_SEGMENTS) if by else None
    curves, model = Curves(log, measures, 1 + len(candidates)), RewardModel(len(log.catalog.ad_ids))
    done = ineligible = 0
    for step in steps_of(log):
        members = strata.of(step)
        if not log.all_outcomes:
            eligible = eligibility.of(step)
            ineligible += len(step) - int(np.count_nonzero(eligible.has_logged))
            if log.uniform:
                step = replace(step, propensity=1 / np.maximum(eligible.size, 1))
            check.add(step, members, eligible)
        rates, payoffs = model.predict(), {measure: measure.of_rows(step.records) for measure in measures}
        weighted = [baseline_rows(step, payoffs), *(own.weigh(step, payoffs, *rates) for own in candidates)]
        model.add(step.ad, step.clicked, step.sample_weight)
        whole.add(step, members, weighted, payoffs)
        if parts:
            parts.add(step, members, weighted, payoffs, segmenter.of(step))
        curves.add(step, weighted, payoffs)
        for sampler, rows in zip(samplers, weighted[1:], strict=True):
            sampler.add(rows)
        done += len(step)
        progress("Replaying", done, log.rows)

    is_checked = bool(log.rows) and not log.all_outcomes
    doubts = _doubts(log, dict(zip(names, candidates, strict=True)), check if is_checked else None)
    flaws = doubts.flaws
    z, segment_z = critical_values(len(names), len(segmenter.keys))
    findings = whole.findings(0, z, doubts)
    for finding, sampler in zip(findings, samplers, strict=True):
        finding.largest_weight = sampler.largest if finding.ess else 0.0
        finding.estimates[CLICK_RATE]["replay"] = sampler.estimate() if finding.ess else None
    estimator = Estimator(whole.totals[0])
    baseline = "even rotation" if log.all_outcomes else "the logging policy"
    winners = winners_among(findings, estimator, z)
    segments = _segments(parts, segmenter, segment_z, doubts) if parts else []
    sentences = [verdict(findings, winners, estimator, baseline)]
    sentences += [segments_verdict(segments, baseline)] if segments and not flaws else []

    notes = list(log.notes)
    if ineligible:
        notes.append(f"Rows whose ad was not among the eligible ones, and so has no weight: {ineligible:,}.")
    notes += [_LIMITS_NOTE] * log.catalog.has_limits
    notes += [_COLUMN_NOTE] * any(isinstance(candidate, ColumnCandidate) for candidate in candidates)
    notes += [_IGNORED_NOTE] * bool(winners and is_checked and log.reading.ignored)
    earned = {own.measure: Estimator(own).snips(BASELINE) if log.rows else None for own in whole.totals}
    reading = replace(log.reading, shares=check.shares() if is_checked else [])
    named = [finding.policy for finding in winners]
    return Result(log, baseline, earned, findings, " ".join(sentences), named, flaws, notes, reading, segments, curves)

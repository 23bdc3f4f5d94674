"""Turns estimates into findings and a verdict. It names a difference only where the log supports one."""

from collections.abc import Sequence
from math import ceil, log10
from statistics import NormalDist

from stream_bandit.backtest.checks.propensities import TOLERANCE
from stream_bandit.backtest.estimators import BASELINE, Estimate, Estimator
from stream_bandit.backtest.log import COLUMN
from stream_bandit.backtest.report.finding import SAME_WITHIN, Finding, Segment

_LEVEL = 0.05
_POWER_Z = NormalDist().inv_cdf(0.8)
_LEAST_ESS = 100
_LEAST_USERS = 20
_LEAST_LIFT = 0.001  # Rounded propensities and the edges of inferred flights can cause a smaller one.


def critical_values(policies: int, segments: int) -> tuple[float, float]:
    """Return the z for a comparison on the whole log, and for one in a segment.

    Trying many policies or segments must not make a lucky winner more likely (Bonferroni). Where there are segments,
    they share half of the level, so that their number does not blunt the verdict on the whole log.
    """
    level = _LEVEL / policies / (2 if segments else 1)
    return -NormalDist().inv_cdf(level / 2), -NormalDist().inv_cdf(level / 2 / max(1, segments))


def warnings_for(estimator: Estimator, policy: int, name: str) -> list[str]:
    """Return a sentence for each reason not to trust a policy's estimates, with what would fix it."""
    warnings = []
    if (ess := estimator.ess(policy)) < _LEAST_ESS:
        warnings.append(
            f"The effective sample size is only {ess:,.0f}: too few rows match its choices to trust the estimates. "
            f"It needs {_LEAST_ESS}, from a longer log or one that explores more."
        )
    elif (users := estimator.users(policy)) < _LEAST_USERS:
        warnings.append(
            f"A few users have most of its rows, so the log is worth only about {users:.0f} of them. Leave out bots, "
            "and leave user_id empty where one id stands for all anonymous visitors."
        )
    weight = estimator.mean_weight(policy)
    if weight.high < 1 - TOLERANCE or weight.low > 1 + TOLERANCE:
        if name.startswith(COLUMN):
            cause = "the column must be its probability of showing the logged ad, among ads that the log could show."
        elif weight.value < 1:
            cause = (
                "the log rarely or never shows some of the ads it chooses, and the estimates say nothing of those. "
                "If they were not eligible, add a candidates column or pass --ads."
            )
        else:
            cause = "the log's propensities are probably wrong."
        warnings.append(f"Its weights average {weight.value:.2f}, not 1: {cause}")
    return warnings


def judge(finding: Finding, estimator: Estimator, policy: int, z: float, bias: tuple[float, float]) -> None:
    """Give a finding its lift and its outcome. `bias` has the lowest and highest share that the lift may be off by."""
    if not finding.ess or not estimator.snips(BASELINE).value:
        return
    found = estimator.lift(policy, z)
    finding.lift = lift = Estimate(found.value, max(-1.0, found.low - bias[1]), found.high - bias[0])
    if finding.warnings:
        return
    if lift.low > _LEAST_LIFT or lift.high < -_LEAST_LIFT:
        finding.outcome = "better" if lift.value > 0 else "worse"
    elif max(-lift.low, lift.high) < SAME_WITHIN:
        finding.outcome = "same"
    else:
        # The interval shrinks with the root of the rows. This many would find a true lift of the estimated size
        # four times in five.
        margin = lift.value - lift.low if lift.value > 0 else lift.high - lift.value
        growth = (margin * (1 + _POWER_Z / z) / max(abs(lift.value), SAME_WITHIN)) ** 2
        rows = estimator.rows * max(growth - 1, 0.5)
        unit = 10 ** max(0, int(log10(rows)) - 1)
        finding.outcome, finding.rows_needed = "open", ceil(rows / unit) * unit


def winners_among(findings: Sequence[Finding], estimator: Estimator, z: float) -> list[Finding]:
    """Return the best of the policies that beat the baseline, with any that the log cannot tell from it."""
    better = {at: finding for at, finding in enumerate(findings, 1) if finding.outcome == "better"}
    if not better:
        return []
    best = max(better, key=lambda at: estimator.snips(at).value)
    least = _LEAST_LIFT * estimator.snips(BASELINE).value
    return [finding for at, finding in better.items() if at == best or estimator.difference(best, at, z).low <= least]


def verdict(findings: Sequence[Finding], winners: Sequence[Finding], estimator: Estimator, baseline: str) -> str:
    """Return a sentence that says which policy, if any, the log shows to be better than the baseline."""
    measure = estimator.measure
    if not any(finding.trusted for finding in findings):
        return f"The log cannot support a comparison with {baseline}."
    if not winners:
        if all(finding.outcome == "worse" for finding in findings):
            who = findings[0].policy if len(findings) == 1 else "Every policy tried"
            return f"{who} would have earned {measure.less} than {baseline}."
        who = findings[0].policy if len(findings) == 1 else "any policy tried"
        return f"The log does not show that {who} would have earned {measure.more} than {baseline}."
    if len(winners) > 1:
        names = f"{', '.join(finding.policy for finding in winners[:-1])} and {winners[-1].policy}"
        return f"{names} would each have earned {measure.more} than {baseline}, and the log cannot say which is best."
    [best] = winners
    lift, interval = best.formatted_lift()
    own, theirs = (measure.format(estimator.snips(at).value) for at in (findings.index(best) + 1, BASELINE))
    return (
        f"{best.policy} would have earned {measure.more} than {baseline}: a lift of {lift} ({interval}), "
        f"with a {measure.title} of about {own} against {theirs}."
    )


def segments_verdict(segments: Sequence[Segment], baseline: str) -> str:
    """Return a sentence that says in how many segments some policy is better than the baseline."""
    won = sum(bool(segment.winners) for segment in segments)
    counted = f"the {len(segments):,} segment{'s' * (len(segments) != 1)}, after allowing for their number"
    if not won:
        return f"There is no clear gain over {baseline} in any of {counted}."
    return f"There is a clear gain over {baseline} in {won:,} of {counted}."

"""Decides what the estimates can be trusted to say."""

from statistics import NormalDist

from stream_bandit.backtest.estimators import Moments
from stream_bandit.backtest.result import Finding

LEAST_ESS = 100
_WEIGHT_TOLERANCE = 0.02
_ROUNDING = 1e-7  # A policy must not beat itself by the last digits of the logged propensities.
BASELINE = 0  # its place in the moments; the candidates follow


def warnings_for(moments: Moments, policy: int) -> list[str]:
    warnings = []
    if (ess := moments.ess(policy)) < LEAST_ESS:
        warnings.append(
            f"The effective sample size is only {ess:,.0f}: too few rows match its choices to trust the estimates."
        )
    weight = moments.mean_weight(policy)
    if weight.high < 1 - _WEIGHT_TOLERANCE:
        warnings.append(
            f"Its weights average {weight.value:.2f}, not 1: the log rarely or never shows some of the ads it "
            "chooses, and the estimates say nothing of those."
        )
    elif weight.low > 1 + _WEIGHT_TOLERANCE:
        warnings.append(f"Its weights average {weight.value:.2f}, not 1: the log's propensities are probably wrong.")
    return warnings


def _listed(names: list[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}"


def verdict(moments: Moments, findings: list[Finding], baseline: str) -> str:
    trusted = {at: finding for at, finding in enumerate(findings, 1) if finding.ess and not finding.warnings}
    measure = moments.measure
    if not trusted:
        return f"The log cannot support a comparison with {baseline}."
    # Trying many policies must not make a lucky winner more likely (Bonferroni).
    z = NormalDist().inv_cdf(1 - 0.025 / len(findings))
    gains = {at: moments.difference(at, BASELINE, z) for at in trusted}
    rounding = _ROUNDING * max(1.0, moments.snips(BASELINE).value)
    better = [at for at, gain in gains.items() if gain.low > rounding]
    if not better:
        if len(trusted) == len(findings) and all(gain.high < -rounding for gain in gains.values()):
            who = findings[0].policy if len(findings) == 1 else "Every policy tried"
            return f"{who} would have earned {measure.less} than {baseline}."
        who = findings[0].policy if len(findings) == 1 else "any policy tried"
        return f"The log does not show that {who} would have earned {measure.more} than {baseline}."
    best = max(better, key=lambda at: gains[at].value)
    level = [at for at in better if at == best or moments.difference(best, at, z).low <= rounding]
    if len(level) > 1:
        names = _listed([trusted[at].policy for at in level])
        return f"{names} would each have earned {measure.more} than {baseline}, and the log cannot say which is best."
    values = " against ".join(measure.spell(moments.snips(at).value) for at in (best, BASELINE))
    return (
        f"{trusted[best].policy} would have earned {measure.more} than {baseline}: a {measure.title} of about {values}."
    )

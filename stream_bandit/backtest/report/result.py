"""What a backtest found: each policy's estimates and warnings, and the verdict that they support."""

from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any, TypeAlias

from stream_bandit.backtest.estimators import Estimate, Moments
from stream_bandit.backtest.log import Log
from stream_bandit.backtest.measures import CLICK_RATE, REVENUE, Measure
from stream_bandit.backtest.report.curves import Curves

TITLES = {
    "ips": "IPS",
    "snips": "Self-normalised",
    "dr": "Doubly robust",
    "replay": "Replay",
    "difference": "Difference",  # The self-normalised estimate less what the baseline earned.
}
_LEAST_ESS = 100
_WEIGHT_TOLERANCE = 0.02
_ROUNDING = 1e-7  # A policy must not beat itself by the last digits of the logged propensities.
BASELINE = 0  # The baseline's index in Moments. The candidates follow it.
Estimates: TypeAlias = dict[str, Estimate | None]


def no_estimates(measure: Measure) -> Estimates:
    """Return None for each estimator of a measure. Replay counts only clicks, so revenue does not have it."""
    return {name: None for name in TITLES if name != "replay" or measure is CLICK_RATE}


def format_estimate(measure: Measure, estimate: Estimate | None, signed: bool = False) -> tuple[str, str]:
    """Return an estimate's value and its interval, as text."""
    if estimate is None:
        return "no estimate", ""
    value, low, high = (measure.format(number, "+" * signed) for number in estimate)
    return value, f"{low} to {high}"


def _as_json(estimates: Estimates) -> dict[str, dict[str, float] | None]:
    return {name: estimate._asdict() if estimate else None for name, estimate in estimates.items()}


@dataclass
class Finding:
    """One policy's estimates, and any reasons not to trust them."""

    policy: str
    estimates: dict[Measure, Estimates]
    ess: float = 0.0  # The effective sample size, or 0 if there are no estimates.
    largest_weight: float = 0.0
    warnings: list[str] = field(default_factory=list)  # A warning keeps the policy out of the verdict.

    def formatted(self, measure: Measure) -> dict[str, tuple[str, str]]:
        """Return each estimate's value and interval as text, by the estimator's title."""
        estimates = self.estimates[measure]
        return {
            TITLES[name]: format_estimate(measure, found, name == "difference") for name, found in estimates.items()
        }

    def as_json(self) -> dict[str, Any]:
        return {
            "policy": self.policy,
            "ess": self.ess,
            **_as_json(self.estimates[CLICK_RATE]),
            "revenue": _as_json(self.estimates[REVENUE]) if REVENUE in self.estimates else None,
            "largest_weight": self.largest_weight,
            "warnings": self.warnings,
        }


@dataclass
class Result:
    """All that a backtest reports."""

    log: Log
    baseline: str
    earned: dict[Measure, Estimate | None]  # What the baseline earned, in each measure that the log has.
    findings: list[Finding]
    verdict: str
    notes: list[str]
    curves: Curves

    def as_json(self) -> dict[str, Any]:
        earned = _as_json({"rate": self.earned[CLICK_RATE], "revenue": self.earned.get(REVENUE)})
        return {
            "rows": self.log.rows,
            **({"totals": self.log.totals} if self.log.totals else {}),
            "baseline": {"policy": self.baseline, **earned},
            "policies": [finding.as_json() for finding in self.findings],
            "verdict": self.verdict,
            "notes": self.notes,
        }

    @property
    def summary(self) -> str:
        parts = [
            "the {} was {} ({})".format(m.title, *format_estimate(m, found))
            for m, found in self.earned.items()
            if found
        ]
        earned = f" Under {self.baseline} {' and '.join(parts)}." if parts else ""
        return f"{self.log.name}: {self.log.rows:,} impressions.{earned}"

    @property
    def cautions(self) -> list[str]:
        return [f"{finding.policy}: {text}" for finding in self.findings for text in finding.warnings] + self.notes


def warnings_for(moments: Moments, policy: int) -> list[str]:
    """Return a sentence for each reason not to trust a policy's estimates."""
    warnings = []
    if (ess := moments.ess(policy)) < _LEAST_ESS:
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
    """Return one sentence that says which policy, if any, the log shows to be better than the baseline."""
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
    tied = [at for at in better if at == best or moments.difference(best, at, z).low <= rounding]
    if len(tied) > 1:
        names = _listed([trusted[at].policy for at in tied])
        return f"{names} would each have earned {measure.more} than {baseline}, and the log cannot say which is best."
    values = " against ".join(measure.format(moments.snips(at).value) for at in (best, BASELINE))
    return (
        f"{trusted[best].policy} would have earned {measure.more} than {baseline}: a {measure.title} of about {values}."
    )

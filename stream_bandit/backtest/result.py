"""What a backtest found, and how its figures are written."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from stream_bandit.backtest.curves import Curves
from stream_bandit.backtest.estimators import Estimate
from stream_bandit.backtest.log import Log
from stream_bandit.backtest.measures import CLICK_RATE, REVENUE, Measure

TITLES = {
    "ips": "IPS",
    "snips": "Self-normalised",
    "dr": "Doubly robust",
    "replay": "Replay",
    "difference": "Difference",  # the self-normalised estimate less what the baseline earned
}
Estimates: TypeAlias = dict[str, Estimate | None]


def no_estimates(measure: Measure) -> Estimates:
    """Replay keeps only a count of clicks, so it has nothing to say of revenue."""
    return {name: None for name in TITLES if name != "replay" or measure is CLICK_RATE}


def spell(measure: Measure, estimate: Estimate | None, signed: bool = False) -> tuple[str, str]:
    """The value and its interval."""
    if estimate is None:
        return "no estimate", ""
    value, low, high = (measure.spell(number, "+" * signed) for number in estimate)
    return value, f"{low} to {high}"


def _as_json(estimates: Estimates) -> dict[str, dict[str, float] | None]:
    return {name: estimate._asdict() if estimate else None for name, estimate in estimates.items()}


@dataclass
class Finding:
    policy: str
    estimates: dict[Measure, Estimates]
    ess: float = 0.0  # 0 where there are no estimates
    largest_weight: float = 0.0
    warnings: list[str] = field(default_factory=list)  # Any of these keeps it out of the verdict.

    def spelled(self, measure: Measure) -> dict[str, tuple[str, str]]:
        """By title."""
        estimates = self.estimates[measure]
        return {TITLES[name]: spell(measure, found, name == "difference") for name, found in estimates.items()}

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
    log: Log
    baseline: str
    earned: dict[Measure, Estimate | None]  # by the baseline, in each measure that the log has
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
        parts = ["the {} was {} ({})".format(m.title, *spell(m, found)) for m, found in self.earned.items() if found]
        earned = f" Under {self.baseline} {' and '.join(parts)}." if parts else ""
        return f"{self.log.name}: {self.log.rows:,} impressions.{earned}"

    @property
    def cautions(self) -> list[str]:
        return [f"{finding.policy}: {text}" for finding in self.findings for text in finding.warnings] + self.notes

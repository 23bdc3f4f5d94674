"""What a backtest found, and how its figures are written."""

from dataclasses import dataclass, field
from typing import Any

from stream_bandit.backtest.curves import Curves
from stream_bandit.backtest.estimators import Estimate
from stream_bandit.backtest.log import Log

ESTIMATORS = {"ips": "IPS", "snips": "Self-normalised", "dr": "Doubly robust", "replay": "Replay"}


def percent(rate: float, sign: str = "") -> str:
    return f"{100 * rate:{sign}.{3 if 0 < abs(rate) < 0.001 else 2}f}%"


def spell(estimate: Estimate | None, sign: str = "") -> tuple[str, str]:
    """The value and its interval."""
    if estimate is None:
        return "no estimate", ""
    value, low, high = (percent(number, sign) for number in estimate)
    return value, f"{low} to {high}"


def _as_json(estimate: Estimate | None) -> dict[str, float] | None:
    return estimate._asdict() if estimate else None


@dataclass
class Finding:
    policy: str
    ess: float = 0.0
    largest_weight: float = 0.0
    estimates: dict[str, Estimate | None] = field(default_factory=lambda: dict.fromkeys(ESTIMATORS))
    difference: Estimate | None = None  # its self-normalised estimate less the baseline's click rate
    warnings: list[str] = field(default_factory=list)  # Any of these keeps it out of the verdict.


@dataclass
class Result:
    log: Log
    baseline: str
    baseline_rate: Estimate | None
    findings: list[Finding]
    verdict: str
    notes: list[str]
    curves: Curves

    def as_json(self) -> dict[str, Any]:
        policies = [
            {
                "policy": finding.policy,
                "ess": finding.ess,
                **{name: _as_json(estimate) for name, estimate in finding.estimates.items()},
                "difference": _as_json(finding.difference),
                "largest_weight": finding.largest_weight,
                "warnings": finding.warnings,
            }
            for finding in self.findings
        ]
        return {
            "rows": self.log.rows,
            **({"totals": self.log.totals} if self.log.totals else {}),
            "baseline": {"policy": self.baseline, "rate": _as_json(self.baseline_rate)},
            "policies": policies,
            "verdict": self.verdict,
            "notes": self.notes,
        }

    @property
    def summary(self) -> str:
        rate, interval = spell(self.baseline_rate)
        earned = f" Under {self.baseline} the click rate was {rate} ({interval})." if self.baseline_rate else ""
        return f"{self.log.name}: {self.log.rows:,} impressions.{earned}"

    @property
    def cautions(self) -> list[str]:
        return [f"{finding.policy}: {text}" for finding in self.findings for text in finding.warnings] + self.notes

"""What a backtest found: about one policy, in one segment of the log, and in all."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from stream_bandit.backtest.estimators import Estimate
from stream_bandit.backtest.log import Log
from stream_bandit.backtest.measures import CLICK_RATE, REVENUE, Measure
from stream_bandit.backtest.reading import Reading
from stream_bandit.backtest.report.curves import Curves

TITLES = {
    "ips": "IPS",
    "snips": "Self-normalised",
    "dr": "Doubly robust",
    "replay": "Replay",
    "difference": "Difference",  # The self-normalised estimate less what the baseline earned.
}
SAME_WITHIN = 0.01  # A lift that is known to be smaller than this is not worth more traffic.
_UNITS_MS = {"year": 31_557_600_000, "day": 86_400_000, "hour": 3_600_000, "minute": 60_000}
Estimates: TypeAlias = dict[str, Estimate | None]
Outcome: TypeAlias = Literal["better", "worse", "same", "open", "untrusted"]


def no_estimates(measure: Measure) -> Estimates:
    """Return None for each estimator of a measure. Replay counts only clicks, so revenue does not have it."""
    return {name: None for name in TITLES if name != "replay" or measure is CLICK_RATE}


def format_estimate(measure: Measure, estimate: Estimate | None, signed: bool = False) -> tuple[str, str]:
    """Return an estimate's value and its interval, as text."""
    if estimate is None:
        return "no estimate", ""
    value, low, high = (measure.format(number, "+" * signed) for number in estimate)
    return value, f"{low} to {high}"


def estimates_as_dict(estimates: Estimates) -> dict[str, dict[str, float] | None]:
    return {name: estimate._asdict() if estimate else None for name, estimate in estimates.items()}


def _duration(milliseconds: float) -> str:
    unit = next((unit for unit, length in _UNITS_MS.items() if milliseconds >= 2 * length), "minute")
    count = max(1, round(milliseconds / _UNITS_MS[unit]))
    return f"{count:,} {unit}{'s' * (count != 1)}"


@dataclass
class Finding:
    """One policy's estimates, how it compares with the baseline, and any reasons not to trust that."""

    policy: str
    estimates: dict[Measure, Estimates]
    ess: float = 0.0  # The effective sample size, or 0 if there are no estimates.
    largest_weight: float | None = None
    own_warnings: list[str] = field(default_factory=list)
    flaws: list[str] = field(default_factory=list)  # These are the whole log's.
    # The gain as a share of what the baseline earned. The interval is widened for the number of comparisons.
    lift: Estimate | None = None
    outcome: Outcome = "untrusted"
    rows_needed: int | None = None  # About how many more rows would settle an open outcome.
    ms_per_row: float = 0.0  # How quickly the log gained rows, or 0 if it has no times.

    @property
    def warnings(self) -> list[str]:
        """Every reason why the policy is kept out of the verdict."""
        return self.own_warnings + self.flaws

    @property
    def trusted(self) -> bool:
        return self.outcome != "untrusted"

    @property
    def answer(self) -> str:
        """The outcome as a phrase for people."""
        if self.rows_needed:
            wait = f" ({_duration(self.rows_needed * self.ms_per_row)})" if self.ms_per_row else ""
            return f"too close to call: about {self.rows_needed:,} more rows{wait} would settle it"
        phrases = {"same": f"the same, to within {SAME_WITHIN:.0%}", "untrusted": "not to be trusted"}
        return phrases.get(self.outcome, self.outcome)

    def formatted_lift(self) -> tuple[str, str]:
        """Return the lift and its interval, as text."""
        if self.lift is None:
            return "no estimate", ""
        value, low, high = (f"{number:+z,.1%}" for number in self.lift)
        return value, f"{low} to {high}"

    def formatted(self, measure: Measure) -> dict[str, tuple[str, str]]:
        """Return each estimate's value and interval as text, by the estimator's title."""
        estimates = self.estimates[measure]
        return {
            TITLES[name]: format_estimate(measure, found, name == "difference") for name, found in estimates.items()
        }

    def to_dict(self) -> dict[str, Any]:
        return {
            "policy": self.policy,
            "outcome": self.outcome,
            "trusted": self.trusted,
            **estimates_as_dict({"lift": self.lift}),
            "rows_needed": self.rows_needed,
            "ess": self.ess,
            **estimates_as_dict(self.estimates[CLICK_RATE]),
            "revenue": estimates_as_dict(self.estimates[REVENUE]) if REVENUE in self.estimates else None,
            "largest_weight": self.largest_weight,
            "warnings": self.warnings,
        }


@dataclass
class Segment:
    """The findings on the rows that share their values of the `by` columns."""

    keys: dict[str, str | None]
    rows: int
    earned: Estimate  # What the baseline earned here, in the verdict's measure.
    findings: list[Finding]
    winners: list[str]

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={'(none)' if value is None else value}" for name, value in self.keys.items())

    def to_dict(self) -> dict[str, Any]:
        return {
            "segment": self.keys,
            "rows": self.rows,
            "baseline": self.earned._asdict(),
            "policies": [finding.to_dict() for finding in self.findings],
            "winners": self.winners,
        }


@dataclass(repr=False)
class Evaluation:
    """All that a backtest reports."""

    log: Log
    baseline: str
    earned: dict[Measure, Estimate | None]  # What the baseline earned. The verdict's measure comes first.
    findings: list[Finding]
    verdict: str
    winners: list[str]  # The policies that the verdict names as better than the baseline.
    flaws: list[str]  # Why no policy can be trusted on this log, and what would fix that.
    notes: list[str]
    reading: Reading
    segments: list[Segment]
    curves: Curves

    @property
    def measure(self) -> Measure:
        """What the verdict and the lifts are about: revenue if the log has bids, and otherwise the click rate."""
        return next(iter(self.earned))

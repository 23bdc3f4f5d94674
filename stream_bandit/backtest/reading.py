"""What a run read from its log, so that the user can see a misreading at a glance."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stream_bandit.times import iso_time

_MOST_LISTED = 8


class Share(NamedTuple):
    """An ad's share of the impressions, and the share that the log's propensities imply."""

    ad_id: str
    observed: float
    expected: float


class Flight(NamedTuple):
    """When an ad ran, as inferred from the log. The ends are epoch milliseconds, or row numbers if it has no times."""

    ad_id: str
    first: int
    last: int
    pauses: int


def listed(items: list[str], most: int = _MOST_LISTED) -> str:
    """Join the first few items with commas, and count the rest."""
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


@dataclass
class Reading:
    """The source of a log fills this in. The shares are added by the replay."""

    rows: int = 0
    clicks: int = 0
    ads: int = 0
    files: int = 0
    start: int | None = None  # The first and last rows' times, in epoch milliseconds.
    end: int | None = None
    window_s: float | None = None  # This is None if the log does not say when clicks arrived.
    columns: dict[str, str] = field(default_factory=dict)  # From what each is used as to its name in the file.
    features: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    repeats: int | None = None  # Rows that were merged into an earlier one. This is None with no request ids.
    flights: list[Flight] = field(default_factory=list)
    shares: list[Share] = field(default_factory=list)  # The most shown ads come first.

    def to_dict(self) -> dict[str, Any]:
        def moment(time: int | None) -> str | int | None:
            return time if self.start is None or time is None else iso_time(time)

        return vars(self) | {
            "start": moment(self.start),
            "end": moment(self.end),
            "flights": [own._asdict() | {"first": moment(own.first), "last": moment(own.last)} for own in self.flights],
            "shares": [share._asdict() for share in self.shares],
        }

    def lines(self) -> list[tuple[str, str]]:
        """Return a label and a text for each thing that there is to say."""
        counts = {"impression": self.rows, "click": self.clicks, "ad": self.ads}
        counts |= {"file": self.files} if self.files > 1 else {}
        columns = [role if role == name else f"{role}={name}" for role, name in self.columns.items()]
        shares = [f"{own.ad_id} {own.observed:.1%} ({own.expected:.1%})" for own in self.shares]
        repeats = f"{self.repeats:,} rows, each counted with the first of its request" if self.repeats else "none"
        lines = {
            "Read": ", ".join(f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items()),
            "Dates": self._dates() if self.rows else "",
            "Columns": ", ".join(columns),
            "Features": listed(self.features, 30) or "none",
            "Ignored": listed(self.ignored, 30),
            "Repeats": "not checked, as there is no request_id" if self.repeats is None else repeats,
            "Flights": listed([self._flight(flight) for flight in self.flights], 4),
            "Shares": f"observed (expected): {listed(shares, 5)}" if shares else "",
        }
        return [(label, text) for label, text in lines.items() if text]

    def _moment(self, time: int) -> str:
        return f"row {time:,}" if self.start is None else iso_time(time)[:19].replace("T", " ")

    def _dates(self) -> str:
        if self.start is None or self.end is None:
            return "none, so rows are taken in order, and each click as known at once"
        window = f", with a click window of {self.window_s:,.10g} s" if self.window_s else ", with no click times"
        return f"{self._moment(self.start)} to {self._moment(self.end)} UTC{window}"

    def _flight(self, flight: Flight) -> str:
        pauses = f" with {flight.pauses:,} pause{'s' * (flight.pauses != 1)}" if flight.pauses else ""
        return f"{flight.ad_id} from {self._moment(flight.first)} to {self._moment(flight.last)}{pauses}"

"""The result of a backtest, in the forms that users take it in."""

from typing import Any

import pyarrow as pa

from stream_bandit.backtest.measures import CLICK_RATE, REVENUE
from stream_bandit.backtest.report.finding import Evaluation, estimates_as_dict, format_estimate
from stream_bandit.backtest.report.html import html_report, notebook_view

_FIGURES = ("lift", "lift_low", "lift_high", "estimate", "estimate_low", "estimate_high", "baseline", "ess")
_TABLE = {
    "policy": pa.string(),
    "outcome": pa.string(),
    "winner": pa.bool_(),
    **dict.fromkeys(_FIGURES, pa.float64()),
    "rows": pa.int64(),
    "rows_needed": pa.int64(),
    "warnings": pa.string(),
}


class Result(Evaluation):
    """What `run_backtest` returns: all that the backtest found, with its forms as JSON, a table, HTML and text."""

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        earned = estimates_as_dict({"rate": self.earned[CLICK_RATE], "revenue": self.earned.get(REVENUE)})
        return {
            "verdict": self.verdict,
            "winners": self.winners,
            "flaws": self.flaws,
            "rows": self.log.rows,
            **({"totals": self.log.totals} if self.log.totals else {}),
            "read": self.reading.to_dict(),
            "baseline": {"policy": self.baseline, **earned},
            "policies": [finding.to_dict() for finding in self.findings],
            "segments": [segment.to_dict() for segment in self.segments],
            "notes": self.notes,
        }

    def to_arrow(self) -> pa.Table:
        """Return a row for each policy, and then one for each segment and policy, in the verdict's measure.

        With segments, `segment` has each one's label and is null for the whole log, and each key has a column.
        """
        parts = [(self.findings, self.winners, self.earned[self.measure], self.log.rows, dict[str, str | None]())]
        parts += [
            (own.findings, own.winners, own.earned, own.rows, {**own.keys, "segment": own.label})
            for own in self.segments
        ]
        rows = []
        for findings, winners, earned, count, keys in parts:
            for finding in findings:
                estimates = (finding.lift, finding.estimates[self.measure]["snips"])
                numbers = [number for estimate in estimates for number in estimate or (None,) * 3]
                figures = (*numbers, earned and earned.value, finding.ess)
                values = (finding.policy, finding.outcome, finding.policy in winners, *figures, count)
                cells = (*values, finding.rows_needed, " ".join(finding.warnings) or None)
                rows.append(keys | dict(zip(_TABLE, cells, strict=True)))
        names = ["segment", *self.segments[0].keys] if self.segments else []
        return pa.Table.from_pylist(rows, pa.schema(dict.fromkeys(names, pa.string()) | _TABLE))

    def to_pandas(self) -> Any:
        """Return the table of `to_arrow` as a pandas DataFrame. This needs pandas."""
        return self.to_arrow().to_pandas()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Let any Arrow library take the table, as in `polars.DataFrame(result)`."""
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def to_html(self) -> str:
        """Return the page that `--report` writes."""
        return html_report(self)

    def _repr_html_(self) -> str:
        return notebook_view(self)

    def __repr__(self) -> str:
        answers = []
        for finding in self.findings:
            value, interval = finding.formatted_lift()
            answers.append(f"{finding.policy}: {value}{f' ({interval})' if interval else ''}, {finding.answer}")
        read = [f"{label}: {text}" for label, text in self.reading.lines()]
        return "\n".join([self.verdict, *answers, *self.cautions, *read])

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
        """The log's flaws, each policy's own warnings, and the notes."""
        warnings = [f"{finding.policy}: {text}" for finding in self.findings for text in finding.own_warnings]
        return self.flaws + warnings + self.notes

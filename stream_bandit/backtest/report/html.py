"""A backtest as HTML: a whole page, or a shorter view for a notebook. Both lead with the answer."""

from collections.abc import Iterator, Sequence
from itertools import cycle

import numpy as np

from stream_bandit.backtest.estimators import BASELINE
from stream_bandit.backtest.measures import Measure
from stream_bandit.backtest.report.curves import DELAY_EDGES_MS
from stream_bandit.backtest.report.finding import (
    TITLES,
    Evaluation,
    Finding,
    Outcome,
    Segment,
    format_estimate,
    no_estimates,
)
from stream_bandit.pages.charts import COLOURS, GREY, PERCENT, Axis, Plot, Series, interval_bar, legend, panels
from stream_bandit.pages.markup import (
    Column,
    Content,
    Row,
    Tone,
    badge,
    bullets,
    callout,
    facts,
    folded,
    fragment,
    note,
    page,
    section,
    table,
    with_detail,
)

_TONES: dict[Outcome, Tone] = {
    "better": "good",
    "worse": "bad",
    "same": "neutral",
    "open": "neutral",
    "untrusted": "caution",
}
_MOST_SEGMENT_ROWS = 30
_DELAY_TICKS = {1: "1 ms", 10: "10 ms", 100: "0.1 s", 1000: "1 s", 10_000: "10 s", 60_000: "1 min", 600_000: "10 min"}
_DELAY_TICKS |= {3_600_000: "1 h", 21_600_000: "6 h", 86_400_000: "1 day", 604_800_000: "1 week", 2**32: "50 days"}


def html_report(result: Evaluation) -> str:
    """Return the whole page as text."""
    body = [_answer(result), _reading(result), _segments(result, lists_all=True)]
    if result.log.rows:
        body += [(_estimates(result, measure), _cumulative(result, measure)) for measure in result.earned]
        body += [_shares(result), _delays(result)]
    return page(f"Backtest of {result.log.name}", body)


def notebook_view(result: Evaluation) -> str:
    """Return the answer, what was read and the leading segments, to show under a notebook's cell."""
    return fragment(_answer(result), _reading(result), _segments(result, lists_all=False))


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def _lift_axis(findings: Sequence[Finding]) -> Axis | None:
    """Return an axis for the trusted lifts, if there are any. Among many, the few widest intervals run off it."""
    lifts = np.array([finding.lift for finding in findings if finding.trusted and finding.lift])
    if not len(lifts):
        return None
    low, high = np.quantile(lifts[:, 1], 0.1, method="lower"), np.quantile(lifts[:, 2], 0.9, method="higher")
    low, high = min(low, lifts[:, 0].min()), max(high, lifts[:, 0].max())
    return Axis.covering(low, high, _lift_label, least_step=0.005)


def _lift_label(lift: float) -> str:
    # A large gain needs large steps, and the first of them may be a loss of more than everything.
    return "" if lift < -1 else f"{100 * lift:+,.10g}%" if lift else "0"


def _lift_columns(axis: Axis | None) -> list[Column]:
    chart = [Column("Interval", "chart", axis.ruler())] if axis else []
    return [Column("Lift", "key number"), *chart, Column("Answer", "text")]


def _lift_cells(finding: Finding, axis: Axis | None, reasons: Content) -> Iterator[Content]:
    tone = _TONES[finding.outcome]
    yield with_detail(*finding.formatted_lift())
    if axis:
        yield interval_bar(axis, finding.lift, tone) if finding.lift else None
    outcome, _, detail = finding.answer.partition(": ")
    yield with_detail(badge(tone, _capitalised(outcome)), f"{_capitalised(detail)}." if detail else reasons)


def _answer(result: Evaluation) -> Content:
    """Return the verdict, and each policy's lift with whether to trust it. The best trusted policy comes first."""
    trusted = [finding for finding in result.findings if finding.trusted]
    tone: Tone = "good" if result.winners else "neutral" if trusted else "caution"
    verdict = callout(tone, result.verdict, bullets(result.flaws))
    if not result.log.rows:
        return verdict
    ranked = sorted(trusted, key=lambda finding: -finding.lift.value if finding.lift else 0)
    axis, rows = _lift_axis(trusted), []
    for finding in ranked + [finding for finding in result.findings if not finding.trusted]:
        reasons = " ".join(finding.own_warnings) or "The log has a flaw, as above."
        if finding.trusted:
            reasons = f"It can be trusted: the effective sample is {finding.ess:,.0f}."
        rows.append(Row([finding.policy, *_lift_cells(finding, axis, reasons)], not finding.trusted))
    value, interval = format_estimate(result.measure, result.earned[result.measure])
    comparisons = len(result.findings) * (1 + len(result.segments))
    widened = f", widened because {comparisons:,} comparisons were made" if comparisons > 1 else ""
    meaning = note(
        f"A lift is the change in {result.measure.title} against {result.baseline}, which earned {value} ({interval}). "
        f"Each lift has a 95% interval{widened}."
    )
    return verdict, table([Column("Policy", "name"), *_lift_columns(axis)], rows), meaning


def _reading(result: Evaluation) -> Content:
    return section("What was read", facts(result.reading.lines()), bullets(result.notes))


def _segments(result: Evaluation, lists_all: bool) -> Content:
    """Return the segments. Of many, only those with a winner and then the largest are shown at first."""
    if not result.segments:
        return None
    ranked = sorted(result.segments, key=lambda segment: (not segment.winners, -segment.rows))
    leading = set(map(id, ranked[: max(1, _MOST_SEGMENT_ROWS // len(result.findings))]))
    shown = [segment for segment in result.segments if id(segment) in leading]
    if not (others := [segment for segment in result.segments if id(segment) not in leading]):
        return section("Segments", _segment_table(result, shown))
    choice = note(f"These are {len(shown):,} of {len(result.segments):,}: those with a winner first, then the largest.")
    rest = note("to_pandas() and to_arrow() give them all.")
    if lists_all:
        rest = folded(f"The other {len(others):,}", _segment_table(result, others))
    return section("Segments", choice, _segment_table(result, shown), rest)


def _segment_table(result: Evaluation, segments: Sequence[Segment]) -> Content:
    axis, rows = _lift_axis([finding for segment in segments for finding in segment.findings]), []
    is_one_policy = len(result.findings) == 1
    for segment in segments:
        size = f"{segment.rows:,} rows; {result.measure.title}: {result.measure.format(segment.earned.value)}"
        name = with_detail(segment.label, size)
        rows += [] if is_one_policy else [Row([name])]
        for finding in segment.findings:
            reasons = folded("Why", " ".join(finding.own_warnings)) if finding.own_warnings else None
            cells = [name if is_one_policy else finding.policy, *_lift_cells(finding, axis, reasons)]
            rows.append(Row(cells, not finding.trusted))
    return table([Column("Segment" if is_one_policy else "Policy", "name"), *_lift_columns(axis)], rows)


def _estimates(result: Evaluation, measure: Measure) -> Content:
    columns = [Column("Policy", "name"), *(Column(TITLES[name]) for name in no_estimates(measure))]
    rows = []
    for finding in result.findings:
        name = with_detail(finding.policy, None if finding.trusted else finding.answer)
        figures = [with_detail(*figure) for figure in finding.formatted(measure).values()]
        rows.append(Row([name, *figures, f"{finding.ess:,.0f}"], not finding.trusted))
    value, interval = format_estimate(measure, result.earned[measure])
    meaning = note(
        "Each estimate has its own 95% interval. The lift and the difference compare the self-normalised one with "
        f"what {result.baseline} earned, {value} ({interval})."
    )
    return section(f"Estimates of {measure.title}", meaning, table([*columns, Column("Effective sample")], rows))


def _series(result: Evaluation) -> dict[int, Series]:
    """Return how to draw the baseline and each policy that has an estimate, by its index in the curves."""
    drawn = {BASELINE: Series(_capitalised(result.baseline), GREY)}
    for (at, finding), colour in zip(enumerate(result.findings, 1), cycle(COLOURS)):
        if finding.ess:
            name = finding.policy if finding.trusted else f"{finding.policy} ({finding.answer})"
            drawn[at] = Series(name, colour, not finding.trusted)
    return drawn


def _traffic_axis(result: Evaluation) -> Axis:
    curves, rows = result.curves, np.unique(np.linspace(0, result.log.rows, 5).round())
    if not result.log.timed:
        return Axis(rows.tolist(), [f"{row:,.0f}" for row in rows])
    times = np.interp(rows, np.append(0, curves.rows_so_far), np.append(curves.start, curves.ends))
    hours = (times[-1] - times[0]) / 3_600_000
    part = slice(11, 19) if hours < 6 else slice(5, 16) if hours < 14 * 24 else slice(0, 10)
    labels = np.datetime_as_string(times.astype("datetime64[ms]"), "s")
    return Axis(rows.tolist(), [label[part].replace("T", " ") for label in labels])


def _traffic_note(result: Evaluation) -> str:
    return "The log's rows run from left to right" + (", labelled with UTC times." if result.log.timed else ".")


def _cumulative(result: Evaluation, measure: Measure) -> Content:
    series, curves = _series(result), result.curves
    totals = {at: np.append(0, curves.earned_so_far(measure, at)) for at in series}
    top = max(totals[at][-1] for at in series if not series[at].is_muted)
    # A little headroom keeps the highest line's end inside the chart.
    levels = Axis.covering(0, 1.01 * top, "{:,.12g}".format, least_step=1 if measure.unit == 1 else 0.0001)
    plot, title = Plot(_traffic_axis(result), levels), f"Cumulative {measure.total}"
    for at in series:
        plot.line(np.append(0, curves.rows_so_far), totals[at], series[at])
    meaning = note(f"Each line ends at its self-normalised estimate. {_traffic_note(result)}")
    return section(title, meaning, legend(series.values()), plot.figure(title))


def _shares(result: Evaluation) -> Content:
    series, curves = _series(result), result.curves
    totals = curves.shown[list(series)].sum(axis=(0, 1))
    top = np.argsort(-totals[:-1], kind="stable")[: len(COLOURS)]
    bands = [Series(curves.ad_ids[column], colour) for column, colour in zip(top, COLOURS, strict=False)]
    if np.delete(totals, top).any():
        bands.append(Series("Other ads, or none", GREY))
    edges, figures = np.repeat(np.append(0, curves.rows_so_far), 2)[1:-1], []
    for at, (name, _, is_muted) in series.items():
        shares = curves.shown[at][:, top] / np.maximum(curves.shown[at].sum(axis=1, keepdims=True), 1e-300)
        levels = np.pad(shares.cumsum(axis=1), ((0, 0), (1, 1)), constant_values=(0, 1)).repeat(2, axis=0)
        plot = Plot(_traffic_axis(result), PERCENT)
        for place, band in enumerate(bands):
            plot.band(edges, levels[:, place], levels[:, place + 1], band)
        figures.append(plot.figure(f"Traffic share under {name}", name, is_muted))
    return section("Traffic share by ad", note(_traffic_note(result)), legend(bands), panels(figures))


def _delays(result: Evaluation) -> Content:
    counts = result.curves.delays
    if not result.log.delayed or not counts.any():
        return None
    arrived = counts.cumsum() / counts.sum()
    quickest, slowest = DELAY_EDGES_MS[np.searchsorted(arrived, [0.005, 1])]
    marks = list(_DELAY_TICKS)
    first, last = max(0, int(np.searchsorted(marks, quickest)) - 1), max(1, int(np.searchsorted(marks, slowest)))
    marks = marks[first : last + 1]
    plot = Plot(Axis(np.log(marks).tolist(), [_DELAY_TICKS[mark] for mark in marks]), PERCENT)
    plot.line(np.log(DELAY_EDGES_MS), arrived, Series("Clicks that had arrived", COLOURS[0]))
    meaning = note(f"The share of the {counts.sum():,} clicks that had arrived so long after their impression.")
    return section("Click delay", meaning, plot.figure("Click delay"))

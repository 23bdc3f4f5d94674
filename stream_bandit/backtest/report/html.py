"""A backtest as one HTML page. It runs no script and loads nothing."""

from collections.abc import Iterator
from html import escape
from importlib.resources import files
from itertools import cycle

import numpy as np

from stream_bandit.backtest.measures import Measure
from stream_bandit.backtest.report.charts import COLOURS, GREY, NARROW, Plot, Ticks, intervals, legend, round_ticks
from stream_bandit.backtest.report.curves import DELAY_EDGES_MS
from stream_bandit.backtest.report.finding import TITLES, no_estimates
from stream_bandit.backtest.report.result import Result

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Backtest of {name}</title>
<style>
{style}</style>
<h1>Backtest</h1>
{body}
</html>
"""
_DELAY_TICKS = {1: "1 ms", 10: "10 ms", 100: "0.1 s", 1000: "1 s", 10_000: "10 s", 60_000: "1 min", 600_000: "10 min"}
_DELAY_TICKS |= {3_600_000: "1 h", 21_600_000: "6 h", 86_400_000: "1 day", 604_800_000: "1 week", 2**32: "50 days"}
_SHARE_TICKS = [(share / 4, f"{25 * share}%") for share in range(5)]


def _policies(result: Result) -> list[tuple[int, str, str]]:
    """Return the index in the curves, the name and the colour of each policy that has an estimate."""
    found = zip(enumerate(result.findings, 1), cycle(COLOURS))
    return [(0, result.baseline, GREY), *((at, own.policy, colour) for (at, own), colour in found if own.ess)]


def _traffic_ticks(result: Result, count: int) -> Ticks:
    curves = result.curves
    rows = np.linspace(0, result.log.rows, count)
    if not result.log.timed:
        return [(row, f"{row:,.0f}") for row in rows]
    times = np.interp(rows, np.append(0, curves.rows_so_far), np.append(curves.start, curves.ends))
    shown = slice(11, 19) if times[-1] - times[0] < 6 * 3_600_000 else slice(5, 16)
    labels = np.datetime_as_string(times.astype("datetime64[ms]"), "s")
    return [(row, label[shown].replace("T", " ")) for row, label in zip(rows, labels, strict=True)]


def _table(result: Result, measure: Measure) -> Iterator[str]:
    titles = ("Policy", *map(TITLES.get, no_estimates(measure)), "Effective sample")
    yield f"<h2>{measure.title.capitalize()}</h2><p>Each with its 95% interval. The difference is the self-normalised "
    yield f"estimate less what {result.baseline} earned on the same impressions.</p>"
    yield f'<div class="scroll"><table><tr>{"".join(f"<th>{title}</th>" for title in titles)}</tr>'
    for finding in result.findings:
        yield f"<tr><th>{escape(finding.policy)}</th>"
        yield from (
            f"<td>{value}<small>{interval}</small></td>" for value, interval in finding.formatted(measure).values()
        )
        yield f"<td>{finding.ess:,.0f}</td></tr>"
    yield "</table></div>"
    if earned := result.earned[measure]:
        groups = [(result.baseline, GREY, {"Observed": earned})]
        for at, name, colour in _policies(result)[1:]:
            estimates = result.findings[at - 1].estimates[measure].items()
            groups.append((name, colour, {TITLES[key]: own for key, own in estimates if own and key != "difference"}))
        yield f'<div class="scroll">{intervals(measure, groups, earned.value)}</div>'


def _axis_note(result: Result) -> str:
    return "Left to right are the impressions in order" + (", labelled with UTC times." if result.log.timed else ".")


def _cumulative(result: Result, measure: Measure) -> Iterator[str]:
    policies, curves = _policies(result), result.curves
    top = max(curves.earned_so_far(measure, at).max() for at, _, _ in policies)
    plot = Plot(_traffic_ticks(result, 5), round_ticks(top, "{:,.0f}".format, least_step=1))
    for at, name, colour in policies:
        plot.line(np.append(0, curves.rows_so_far), np.append(0, curves.earned_so_far(measure, at)), colour, name)
    yield f"<h2>Cumulative {measure.total}</h2><p>By the self-normalised estimate. {_axis_note(result)}</p>"
    yield legend((name, colour) for _, name, colour in policies)
    yield f'<div class="scroll">{plot.svg(f"Cumulative {measure.total}")}</div>'


def _shares(result: Result) -> Iterator[str]:
    policies, curves = _policies(result), result.curves
    totals = curves.shown[[at for at, _, _ in policies]].sum(axis=(0, 1))
    top = np.argsort(-totals[:-1], kind="stable")[: len(COLOURS)]
    bands = [(curves.ad_ids[column], colour) for column, colour in zip(top, COLOURS, strict=False)]
    if totals[top].sum() < totals.sum():
        bands.append(("other ads", GREY))
    yield f"<h2>Traffic share by ad</h2><p>{_axis_note(result)}</p>{legend(bands)}<div class='panels'>"
    edges = np.repeat(np.append(0, curves.rows_so_far), 2)[1:-1]
    for at, name, _ in policies:
        shares = curves.shown[at][:, top] / curves.shown[at].sum(axis=1, keepdims=True)
        levels = np.pad(shares.cumsum(axis=1), ((0, 0), (1, 1)), constant_values=(0, 1)).repeat(2, axis=0)
        plot = Plot(_traffic_ticks(result, 3), _SHARE_TICKS, NARROW, 200)
        for band, (ad_id, colour) in enumerate(bands):
            plot.band(edges, levels[:, band], levels[:, band + 1], colour, ad_id)
        yield f"<figure><figcaption>{escape(name)}</figcaption>{plot.svg(f'Traffic share under {name}')}</figure>"
    yield "</div>"


def _delays(result: Result) -> Iterator[str]:
    yield "<h2>Click delay</h2>"
    counts = result.curves.delays
    if not result.log.delayed or not counts.any():
        yield "<p>The log does not say when clicks arrived.</p>"
        return
    arrived = counts.cumsum() / counts.sum()
    quickest, slowest = DELAY_EDGES_MS[np.searchsorted(arrived, [0.005, 1])]
    marks = list(_DELAY_TICKS)
    first, last = max(0, int(np.searchsorted(marks, quickest)) - 1), max(1, int(np.searchsorted(marks, slowest)))
    plot = Plot([(np.log(mark), _DELAY_TICKS[mark]) for mark in marks[first : last + 1]], _SHARE_TICKS, height=220)
    plot.line(np.log(DELAY_EDGES_MS), arrived, COLOURS[0], "Clicks that had arrived")
    yield f"<p>The share of the {counts.sum():,} clicks that had arrived so long after their impression.</p>"
    yield f'<div class="scroll">{plot.svg("Click delay")}</div>'


def html_report(result: Result) -> str:
    """Return the whole page as text."""
    parts = [f"<p>{escape(result.summary)}</p>", f'<p class="verdict">{escape(result.verdict)}</p>']
    if result.cautions:
        parts += ["<ul>", *(f"<li>{escape(caution)}</li>" for caution in result.cautions), "</ul>"]
    if result.log.rows:
        for measure in result.earned:
            parts += [*_table(result, measure), *_cumulative(result, measure)]
        parts += [*_shares(result), *_delays(result)]
    style = files(__package__).joinpath("report.css").read_text("utf-8")
    return _PAGE.format(name=escape(result.log.name), style=style, body="\n".join(parts))

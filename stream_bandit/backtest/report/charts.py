"""Charts as SVG markup. Every label passes through `escape`."""

from collections.abc import Callable, Iterable, Sequence
from html import escape
from math import floor, log10
from typing import TypeAlias

import numpy as np

from stream_bandit.backtest.estimators import Estimate
from stream_bandit.backtest.measures import Measure
from stream_bandit.backtest.report.finding import format_estimate
from stream_bandit.columns.kernel import Array

Ticks: TypeAlias = Sequence[tuple[float, str]]

GREY = "#8a9099"
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7b5fc0", "#b5a800", "#8c564b")
WIDE, NARROW = 880, 430
_LONGEST_LABEL = 26


def round_ticks(top: float, label: Callable[[float], str], least_step: float = 0) -> Ticks:
    """Return labelled round numbers from 0 to at least `top`."""
    top = top if top > 0 else max(least_step, 0.01)
    power = 10.0 ** floor(log10(top / 5))
    step = max(least_step, next(power * size for size in (1, 2, 5, 10) if power * size * 5 >= top))
    return [(step * at, label(step * at)) for at in range(int(np.ceil(top / step - 1e-9)) + 1)]


def _text(x: float, y: float, label: str, anchor: str, kind: str = "") -> str:
    short = label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…"
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" class="{kind}">{escape(short)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, attributes: str = 'class="grid"') -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" {attributes}/>'


def _svg(title: str, width: int, height: int, parts: Iterable[str]) -> str:
    return f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'


def legend(entries: Iterable[tuple[str, str]]) -> str:
    items = (f'<li><i style="background:{colour}"></i><bdi>{escape(name)}</bdi></li>' for name, colour in entries)
    return f'<ul class="legend">{"".join(items)}</ul>'


class Plot:
    """A chart of lines and bands, whose axes run from the first tick to the last."""

    def __init__(self, x_ticks: Ticks, y_ticks: Ticks, width: int = WIDE, height: int = 280) -> None:
        self._size = width, height
        self._x = (x_ticks[0][0], x_ticks[-1][0]), (64, width - 12)
        self._y = (y_ticks[0][0], y_ticks[-1][0]), (height - 26, 10)
        self._parts = []
        for value, label in y_ticks:
            y = float(np.interp(value, *self._y))
            self._parts += [_line(64, y, width - 12, y), _text(58, y + 4, label, "end")]
        for at, (value, label) in enumerate(x_ticks):
            x, anchor = float(np.interp(value, *self._x)), {0: "start", len(x_ticks) - 1: "end"}.get(at, "middle")
            self._parts += [_line(x, height - 26, x, height - 21), _text(x, height - 7, label, anchor)]

    def _points(self, xs: Array, ys: Array) -> str:
        return " ".join(
            f"{x:.1f},{y:.1f}" for x, y in zip(np.interp(xs, *self._x), np.interp(ys, *self._y), strict=True)
        )

    def line(self, xs: Array, ys: Array, colour: str, name: str) -> None:
        self._parts.append(
            f'<polyline points="{self._points(xs, ys)}" stroke="{colour}"><title>{escape(name)}</title></polyline>'
        )

    def band(self, xs: Array, lows: Array, highs: Array, colour: str, name: str) -> None:
        points = self._points(np.append(xs, xs[::-1]), np.append(highs, lows[::-1]))
        self._parts.append(f'<polygon points="{points}" fill="{colour}"><title>{escape(name)}</title></polygon>')

    def svg(self, title: str) -> str:
        return _svg(title, *self._size, self._parts)


def intervals(measure: Measure, groups: Sequence[tuple[str, str, dict[str, Estimate]]], reference: float) -> str:
    """Draw a bar for each estimate of each (name, colour, estimates) group, and a dashed line at `reference`."""
    # One very wide interval must not squash the rest. It runs off the edge, and ends in an arrow.
    top = max(float(np.median([estimate.high for estimate in estimates.values()])) for _, _, estimates in groups)
    top = max(1.1 * top, *(estimate.value for _, _, estimates in groups for estimate in estimates.values()))
    ticks = round_ticks(top, measure.tick)
    scale = (0, ticks[-1][0]), (330, WIDE - 24)
    parts, y = [], 4
    for name, colour, estimates in groups:
        parts.append(_text(0, y + 20, name, "start", "name"))
        for estimator, estimate in estimates.items():
            y += 16
            value, low, high = np.interp(estimate, *scale)
            parts += [
                _text(318, y + 4, estimator, "end"),
                f"<g><title>{escape(' '.join(format_estimate(measure, estimate)))}</title>",
                _line(low, y, high, y, f'stroke="{colour}" stroke-width="3"'),
                f'<path d="M{high:.1f} {y - 5}l9 5l-9 5z" fill="{colour}"/>' if estimate.high > scale[0][1] else "",
                f'<circle cx="{value:.1f}" cy="{y}" r="4.5" fill="{colour}"/></g>',
            ]
        y += 16
    axes = []
    for tick, label in ticks:
        x = float(np.interp(tick, *scale))
        axes += [_line(x, 6, x, y), _text(x, y + 16, label, "middle")]
    x = float(np.interp(reference, *scale))
    axes.append(_line(x, 6, x, y, f'stroke="{GREY}" stroke-dasharray="4 3"'))
    return _svg(f"Estimated {measure.title}, against {measure.format(reference)}", WIDE, y + 24, axes + parts)

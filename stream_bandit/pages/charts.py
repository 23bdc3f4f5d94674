"""Charts that fit any width. Shapes stretch with the page, while labels are ordinary text and keep their size."""

from collections.abc import Callable, Iterable, Sequence
from math import ceil, floor, log10
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from stream_bandit.columns.kernel import Array
from stream_bandit.pages.markup import Content, Tone, tag

GREY = "#8a9099"
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7b5fc0", "#b5a800", "#8c564b")


class Axis(NamedTuple):
    """Labelled values in rising order. The axis runs from the first to the last."""

    values: Sequence[float]
    labels: Sequence[str]

    @classmethod
    def covering(cls, low: float, high: float, label: Callable[[float], str], least_step: float) -> "Axis":
        """Return an axis of round numbers that takes in `low`, `high` and zero."""
        low, high = min(low, 0), max(high, 0)
        rough = max((high - low) / 4, least_step)
        power = 10.0 ** floor(log10(rough))
        sizes = (1, 2, 5, 10) if power <= least_step else (1, 2, 2.5, 5, 10)
        step = next(power * size for size in sizes if power * size >= rough * (1 - 1e-9))
        first, last = floor(low / step + 1e-9), ceil(high / step - 1e-9)
        values = [step * at for at in range(first, max(last, first + 1) + 1)]
        return cls(values, [label(value) for value in values])

    def place(self, values: Array | Sequence[float]) -> Array:
        """Return how far along the axis each value lies, from 0 to 100 if it is on the axis."""
        places: Array = 100 * (np.asarray(values, float) - self.values[0]) / (self.values[-1] - self.values[0])
        return places

    def ruler(self) -> Markup:
        """Return the labels of a horizontal axis. Where there is little room, only the ends and one more are shown."""
        places = self.place(self.values)
        central = np.abs(places - 50).argmin()
        labels = (
            tag("span", label, style=f"left:{place:.1f}%", class_="central" * bool(at == central and 30 < place < 70))
            for at, (place, label) in enumerate(zip(places, self.labels, strict=True))
        )
        return tag("div", labels, class_="ruler")


PERCENT = Axis([0, 0.25, 0.5, 0.75, 1], ["0%", "25%", "50%", "75%", "100%"])


class Series(NamedTuple):
    """How one line or band is drawn and named."""

    name: str
    colour: str
    is_muted: bool = False  # It is dashed, since it is not to be relied on.


def legend(entries: Iterable[Series]) -> Markup:
    items = (
        tag("li", tag("i", style=f"color:{colour}"), tag("bdi", name), class_="muted" * is_muted)
        for name, colour, is_muted in entries
    )
    return tag("ul", items, class_="legend")


class Plot:
    """A chart of lines and bands. What lies beyond an axis is cut off. The vertical axis must have even steps."""

    def __init__(self, x: Axis, y: Axis) -> None:
        self._x, self._y = x, y
        self._shapes = [tag("path", d=f"M0 {place:.1f}H100", class_="grid") for place in y.place(y.values)]

    def line(self, xs: Array, ys: Array, series: Series) -> None:
        points, title = self._points(xs, ys), tag("title", series.name)
        self._shapes.append(
            tag("polyline", title, points=points, stroke=series.colour, class_="muted" * series.is_muted)
        )

    def band(self, xs: Array, lows: Array, highs: Array, series: Series) -> None:
        points = self._points(np.append(xs, xs[::-1]), np.append(highs, lows[::-1]))
        self._shapes.append(tag("polygon", tag("title", series.name), points=points, fill=series.colour))

    def figure(self, description: str, caption: Content = None, is_muted: bool = False) -> Markup:
        """Return the chart. `description` is for those who cannot see it."""
        area = tag(
            "svg", self._shapes, viewBox="0 0 100 100", preserveAspectRatio="none", role="img", aria_label=description
        )
        levels = tag("div", (tag("span", label) for label in self._y.labels), class_="levels")
        chart = tag("div", levels, area, self._x.ruler(), class_="plot")
        return tag("figure", tag("figcaption", caption) if caption else None, chart, class_="muted" * is_muted)

    def _points(self, xs: Array, ys: Array) -> str:
        return " ".join(f"{x:.2f},{100 - y:.2f}" for x, y in zip(self._x.place(xs), self._y.place(ys), strict=True))


def panels(figures: Iterable[Markup]) -> Markup:
    """Return small charts side by side, as far as there is room."""
    return tag("div", figures, class_="panels")


def interval_bar(axis: Axis, estimate: Sequence[float], tone: Tone) -> Markup:
    """Draw a value, low and high for a table's cell, with a line at zero. An arrow marks what runs off the axis."""
    value, low, high, zero = axis.place([*estimate, 0])
    start, end = np.clip([low, high], 0, 100)
    marks = [
        tag("i", class_="zero", style=f"left:{zero:.1f}%"),
        tag("i", class_="range", style=f"left:{start:.1f}%;width:{end - start:.1f}%"),
        tag("i", class_="point", style=f"left:{value:.1f}%") if 0 <= value <= 100 else None,
        tag("i", class_="below") if low < -1e-6 else None,
        tag("i", class_="above") if high > 100 + 1e-6 else None,
    ]
    return tag("div", marks, class_=f"interval {tone}", aria_hidden="true")

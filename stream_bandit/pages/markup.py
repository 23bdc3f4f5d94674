"""The page and its blocks. A page runs no script and loads nothing, and no part of it is wider than a phone.

Markup is made only by `tag`, which escapes every plain string. So users' text can be passed anywhere.
"""

import re
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import Literal, NamedTuple, TypeAlias

from markupsafe import Markup, escape

Content: TypeAlias = str | Iterable["Content"] | None
Tone: TypeAlias = Literal["good", "bad", "neutral", "caution"]

_PAGE = Markup("""<!doctype html>
<html lang="en" style="color-scheme: light dark">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
{title}
<body style="margin: 2rem 1rem">{body}</body>
</html>
""")
# These reverse the text that follows them, or cannot be encoded, so they are written as escapes.
_UNPRINTABLE = re.compile("[\0\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def _joined(content: Content) -> Markup:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return escape(_UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], content))
    return Markup().join(map(_joined, content or ()))


def tag(name: str, *children: Content, **attributes: str | None) -> Markup:
    """Return an element. Write `class_` for class and `aria_label` for aria-label. An empty attribute is left out."""
    written = "".join(
        f' {key.strip("_").replace("_", "-")}="{_joined(value)}"' for key, value in attributes.items() if value
    )
    return Markup(f"<{name}{written}>{_joined(children)}</{name}>")


def fragment(*body: Content) -> str:
    """Return content to put in another page, such as a notebook. Its styles apply to nothing outside it."""
    style = Markup(files(__package__).joinpath("page.css").read_text("utf-8"))
    # The last two classes stop a notebook from typesetting users' text between dollar signs.
    return str(tag("div", tag("style", style), body, class_="stream-bandit tex2jax_ignore mathjax_ignore"))


def page(title: str, *body: Content) -> str:
    """Return a whole page, headed by its title."""
    return str(_PAGE.format(title=tag("title", title), body=Markup(fragment(tag("h1", title), body))))


def section(heading: str, *body: Content) -> Markup:
    return tag("section", tag("h2", heading), body)


def note(*text: Content) -> Markup:
    return tag("p", text, class_="note")


def bullets(items: Sequence[Content]) -> Markup | None:
    return tag("ul", (tag("li", item) for item in items)) if items else None


def callout(tone: Tone, headline: str, *body: Content) -> Markup:
    return tag("div", tag("p", headline, class_="headline"), body, class_=f"callout {tone}")


def badge(tone: Tone, text: str) -> Markup:
    return tag("span", text, class_=f"badge {tone}")


def folded(summary: str, *body: Content) -> Markup:
    """Return content that is hidden until the reader opens it."""
    return tag("details", tag("summary", summary), body)


def facts(pairs: Iterable[tuple[str, Content]]) -> Markup:
    """Return a list of labels, each with its text."""
    return tag("dl", ((tag("dt", label), tag("dd", text)) for label, text in pairs))


def with_detail(main: Content, detail: Content) -> Content:
    """Return a cell's content with a smaller line under it, such as a figure and its interval."""
    return main, tag("small", detail) if detail else None


class Column(NamedTuple):
    title: str
    # A name or text wraps. A number does not, and a key number is also large. A chart takes the spare width.
    kind: Literal["name", "text", "number", "key number", "chart"] = "number"
    header: Content = None  # This is shown in place of the title, as a chart's axis is.


class Row(NamedTuple):
    cells: Sequence[Content]  # A lone cell spans the table, as a heading for the rows that follow.
    is_muted: bool = False  # Its figures are not to be relied on.


def table(columns: Sequence[Column], rows: Iterable[Row]) -> Markup:
    """Return a table whose first column names its rows. On a narrow screen each row becomes a block."""

    def line(row: Row) -> Markup:
        if len(row.cells) < len(columns):
            return tag("tr", tag("th", row.cells, colspan=str(len(columns))), class_="heading")
        (_, name), *others = zip(columns, row.cells, strict=True)
        cells = (tag("td", cell, class_=column.kind, data_title=column.title) for column, cell in others)
        return tag("tr", tag("th", name, class_=columns[0].kind, scope="row"), cells, class_="muted" * row.is_muted)

    titles = (tag("th", column.header or column.title, class_=column.kind, scope="col") for column in columns)
    return tag("table", tag("thead", tag("tr", titles)), tag("tbody", map(line, rows)))
